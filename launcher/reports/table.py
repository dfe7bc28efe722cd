"""Tables as text or CSV, and the summary: one row for each run, with its settings and results."""

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import Any

from launcher.records.record import Record

Row = dict[str, Any]
_OWN_COLUMNS = ("run", "state", "step", "loss", "n", "note", "skipped", "incidents", "job")


def varied(overrides: list[list[str]]) -> list[dict[str, str]]:
    """For each run, its values of the keys that differ between the runs."""
    settings = [dict(map(_setting, each)) for each in overrides]
    keys = dict.fromkeys(key for setting in settings for key in setting)
    keys = {key: None for key in keys if len({setting.get(key) for setting in settings}) > 1}
    return [{key: setting.get(key, "") for key in keys} for setting in settings]


def _setting(override: str) -> tuple[str, str]:
    key, _, value = override.partition("=")
    quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return key.lstrip("+"), value[1:-1].replace("\\" + value[0], value[0]) if quoted else value


def label(values: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def as_typed(value: Any) -> str:
    """A config value as one would write it in an override."""
    if isinstance(value, list):
        return f"[{','.join(map(as_typed, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_typed(item)}" for key, item in value.items()) + "}"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def setting_cells(values: dict[str, str]) -> Row:
    """A user's own top-level key must not take the place of one of the table's columns."""
    return {
        f"{key} (setting)" if key in _OWN_COLUMNS or key.startswith("eval_") else key: value
        for key, value in values.items()
    }


def summary(
    names: list[str], settings: list[dict[str, str]], records: Sequence[Record]
) -> list[Row]:
    rows = []
    for name, values, record in zip(names, settings, records, strict=True):
        memory = record.peak_memory or record.metrics.get("peak_memory")
        rows.append(
            {
                "run": name,
                **setting_cells(values),
                "state": record.state,
                "step": record.step,
                **record.outcome,
                "exported_step": record.exported_step if record.exports_earlier_step else None,
                "skipped": record.skipped,
                "samples_per_s": record.samples_per_s,
                "peak_memory_mb": memory and round(memory / 1e6),
                "incidents": len(record.incidents) or None,
                "note": note(record),
            }
        )
    return rows


def incident_rows(record: Record) -> list[Row]:
    names = ("step", "during", "cause", "node", "action", "lost_steps", "lost_seconds", "time")
    return [{name: each.get(name) for name in names} for each in record.incidents]


def health(record: Record) -> list[str]:
    """Sentences on how the run has used its hardware."""
    lines = [
        f"rank {each['rank']} on {each['node']} is steadily slower than the others, by "
        f"{each['seconds']:.3g} s in loading a batch and its forward passes"
        for each in record.slow_ranks
    ]
    if (goodput := record.goodput) is not None:
        share = f"{goodput:.0%} of the allocation's {record.allocated_seconds:,.0f} s"
        lines.append(f"{share} went into steps that the run keeps")
    return lines


def note(record: Record) -> str:
    """Why a run waits, stopped or failed, in one line."""
    text = record.error or record.reason or ""
    return text.partition("\n")[0]


def columns(rows: list[Row]) -> list[str]:
    """List the columns that have a value in any row, keeping each row's order of keys."""
    order: list[str] = []
    for keys in dict.fromkeys(tuple(row) for row in rows):
        for position, key in enumerate(keys):
            if key not in order:
                order.insert(order.index(keys[position - 1]) + 1 if position else 0, key)
    return [key for key in order if any(row.get(key) not in (None, "") for row in rows)]


def cell(value: Any) -> str:
    if isinstance(value, float):
        if abs(value) >= 1000:
            return f"{value:.0f}" if abs(value) < 1e9 else f"{value:.2e}"
        return f"{value:#.4g}"
    return "" if value is None else str(value)


def with_spread(mean: float | None, std: float | None) -> str:
    """As in `2.123 ± 0.004`, with as many decimals in the second as in the first."""
    text = cell(mean)
    if mean is None or std is None:
        return text
    decimals = len(text.partition(".")[2])
    return (
        f"{text} ± {std:.1e}"
        if "e" in text or 0 < std < 10**-decimals / 2
        else f"{text} ± {std:.{decimals}f}"
    )


def as_text(rows: list[Row]) -> str:
    names = columns(rows)
    lines = [
        list(map(one_line, names)),
        *([one_line(cell(row.get(name))) for name in names] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def printable(text: str) -> str:
    """Escape the control characters that a terminal would interpret."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Like `printable`, for a table's cell, which line breaks and tabs would tear apart."""
    return text if text.isprintable() else printable(text).replace("\n", "\\n").replace("\t", "\\t")


def as_csv(rows: list[Row], *, keeps_empty: bool = False) -> str:
    """With `keeps_empty`, the columns are the first row's, whether they have any value or not."""
    names, output = list(rows[0]) if keeps_empty else columns(rows), io.StringIO()
    table: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(output).writerows([_escape_formula(value) for value in line] for line in table)
    return output.getvalue()


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would otherwise run as a formula."""
    if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value):
        is_number = re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", value)
        return value if is_number else f"'{value}"
    return value
