"""Read CSV and TSV files as spreadsheets write them. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from launcher import Refusal
from launcher.text import read_lines

IsHeader = Callable[[list[str]], bool]
"""Whether the cells of a row are the names of the columns that are wanted."""

_LINES_ABOVE = 20  # the most that may come before the header, such as a title
_QUOTING = "Put a cell that has the delimiter or a quote in quotes, and double its own."


def begins_as_table(text: str, is_header: IsHeader) -> str | None:
    """The ending that a file with this text should have, if its first line is a header."""
    top = text.lstrip("\n").partition("\n")[0]
    for delimiter, ending in (("\t", ".tsv"), (",", ".csv"), (";", ".csv")):
        if len(names := top.split(delimiter)) > 1 and is_header(names) and len(top) < 200:
            return ending if all(re.fullmatch(r" ?\w+", name) for name in names) else None
    return None


def read_table(path: Path, is_header: IsHeader) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not empty, with its number in a spreadsheet. An empty cell is left out."""
    lines = (f"{line}\n" for _, line in read_lines(path))
    first = list(itertools.islice(lines, _LINES_ABOVE))
    if not "".join(first).strip():
        return
    above, delimiter = _find_header(path, first, is_header)
    csv.field_size_limit(1 << 30)
    rows = csv.reader(
        itertools.chain(first[above:], lines),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in first[above],  # otherwise such a space is text
        strict=True,
    )
    number = above
    try:
        header = [name.strip().lower() for name in next(rows)]
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise Refusal(f"{path} has two columns called {twice[0]}.\nRename one.")
        number += 1
        for row in rows:
            number += 1
            _check_row(f"{path}, row {number}", row, len(header), delimiter)
            if "".join(row).strip():
                yield number, {name: cell for name, cell in zip(header, row, strict=False) if cell}
    except csv.Error as error:
        raise Refusal(f"{path}, row {number + 1} cannot be read: {error}\n{_QUOTING}") from None


def _find_header(path: Path, lines: list[str], is_header: IsHeader) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter.

    The header is the first line with the wanted column names, or else the first with any text.
    """
    delimiters = "\t,;" if ".tsv" in path.name.lower() else ",;\t"
    if declared := re.fullmatch(r'"?sep=(.)"?\n', lines[0], re.IGNORECASE):
        delimiters, lines = declared[1], ["\n", *lines[1:]]
    chosen = [max(delimiters, key=line.count) for line in lines]
    rows = list(map(_cells, lines, chosen))
    number = next((n for n, cells in enumerate(rows) if is_header(cells)), None)
    if number is None:
        number = next((n for n, line in enumerate(lines) if line.strip()), 0)
    elif _may_be_data(rows[number], rows[:number], is_header):
        raise Refusal(
            f"{path}, line {number + 1}: it has a column's name, but the lines above it look like "
            "rows of the table.\nIf it is the header, delete them. If the first line is, name its "
            "columns, as in recipe.columns.prompt=question recipe.columns.completion=answer."
        )
    return number, chosen[number]


def _cells(line: str, delimiter: str) -> list[str]:
    """A line's cells, without the empty ones that spreadsheets pad it with."""
    cells: list[str] = []
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _may_be_data(cells: list[str], above: list[list[str]], is_header: IsHeader) -> bool:
    """Whether a line that looks like the header may be a row with a cell such as "text"."""
    if not any(is_header([cell]) for cell in cells):  # two names do not meet by accident
        return False
    if all(row[0].startswith("#") for row in above if row):  # an exporter's comments
        return False
    widest = max(map(len, above))
    is_under_title = widest == 1 and not above[-1]  # how one column is told from its title
    return widest >= len(cells) and not is_under_title


def _check_row(where: str, cells: list[str], columns: int, delimiter: str) -> None:
    if "".join(cells[columns:]).strip():
        raise Refusal(f"{where}: it has {len(cells)} cells, and {columns} have names.\n{_QUOTING}")
    if delimiter == "\t" and any(_has_whole_rows(cell, columns) for cell in cells):
        raise Refusal(
            f"{where}: a cell begins with a quote, and runs on over lines that look like rows.\n"
            f"{_QUOTING} If those lines do belong to it, save the file as CSV or JSON Lines."
        )


def _has_whole_rows(cell: str, columns: int) -> bool:
    """Many programs write TSV without any quoting, so that a quote in it is just text."""
    _, *later = cell.split("\n")
    inner = all(line.count("\t") == columns - 1 for line in later[:-1])
    return bool(later) and inner and cell.count("\t") == (columns - 1) * len(later) > 0
