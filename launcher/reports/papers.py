"""A table for a paper, in LaTeX and in Markdown. Users' names and values stay text in both."""

import re
from collections.abc import Callable

from launcher.reports.table import Row, cell, columns, one_line

_LATEX = str.maketrans(
    {
        **{character: f"\\{character}" for character in "#$%&_{}"},
        # A row that began with one of these would be read as an argument of the \\ before it.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
    }
)
_LONG_NUMBER = re.compile(r"-?\d+\.\d{11,}(e-?\d+)?")
# An underscore inside a word is no emphasis. The last three begin links of GitHub's own.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$!#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|@")


def as_latex(rows: list[Row], best: tuple[int, str] | None) -> str:
    """A `tabular` for the booktabs package. `best` is the row and the column to set in bold."""

    def text(value: str) -> str:
        return re.sub("-(?=-)", "-{}", value.translate(_LATEX))  # two would become a dash

    head, *body = (" & ".join(line) + r" \\" for line in _cells(rows, best, text, r"\textbf{%s}"))
    begin = rf"\begin{{tabular}}{{{'l' * len(columns(rows))}}}"
    lines = [begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "% It needs \\usepackage{booktabs}.\n" + "\n".join(lines) + "\n"


def as_markdown(rows: list[Row], best: tuple[int, str] | None) -> str:
    head, *body = _cells(rows, best, lambda value: _MARKDOWN.sub(r"\\\g<0>", value), "**%s**")
    return "".join(f"| {' | '.join(line)} |\n" for line in (head, ["---"] * len(head), *body))


def _cells(
    rows: list[Row], best: tuple[int, str] | None, escape: Callable[[str], str], bold: str
) -> list[list[str]]:
    names = columns(rows)
    rows = _with_short_numbers(rows, names)
    lines = [[escape(one_line(name)) for name in names]]
    for number, row in enumerate(rows):
        texts = {name: escape(one_line(cell(row.get(name)))) for name in names}
        lines.append([bold % t if (number, name) == best else t for name, t in texts.items()])
    return lines


def _with_short_numbers(rows: list[Row], names: list[str]) -> list[Row]:
    """Cut a search's values of 17 digits to 4, in each column that they still tell apart."""
    for name in names:
        texts = {row[name] for row in rows if isinstance(row.get(name), str)}
        short = {
            text: f"{float(text):.4g}" if _LONG_NUMBER.fullmatch(text) else text for text in texts
        }
        if len(set(short.values())) == len(texts):
            rows = [row | {name: short.get(row.get(name), row.get(name))} for row in rows]
    return rows
