"""Show how two runs differ: in their settings, code, data, versions and results."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.base.errors import Exit, Refusal
from launcher.clusters import liveness
from launcher.commands.arguments import parser_for
from launcher.records.code import copied_files, last_snapshot
from launcher.records.folder import RunFolder
from launcher.records.index import differing_keys, settings_of
from launcher.records.outputs import find, is_sweep
from launcher.records.packages import changed_versions, has_package_list, versions_of
from launcher.records.record import Observed
from launcher.records.roles import decides_training
from launcher.reports import table
from launcher.reports.display import shown_path

_ABSENT = "-"


@dataclass
class _Side:
    """One of the two runs."""

    letter: str
    run: RunFolder
    record: Observed

    @classmethod
    def of(cls, letter: str, name: str) -> "_Side":
        folder, runs = find(name)
        if is_sweep(folder):
            example = shown_path(runs[0].path)
            raise Refusal(f"{name} is a sweep.\nGive one of its jobs, such as {example}")
        return cls(letter, runs[0], liveness.observe(runs)[0])


def main(argv: list[str]) -> int:
    parser = parser_for("diff", __doc__)
    parser.add_argument("a", metavar="A", help="a run's folder")
    parser.add_argument("b", metavar="B", help="another run's")
    args = parser.parse_args(argv)
    a, b = _Side.of("A", args.a), _Side.of("B", args.b)
    training, execution = _settings(a, b)
    sections = {
        "Settings that decide the training": training + "".join(map(_resumes, (a, b))),
        "Settings that decide only the execution": execution,
        "Code": "\n".join(_code(a, b)),
        "Data files and starting weights": _data(a, b),
        "Versions": _versions(a, b),
        "Results": _results(a, b),
    }
    print("\n".join(f"{side.letter}: {shown_path(side.run.path)}" for side in (a, b)))
    for title, text in sections.items():
        print(table.printable(f"\n{title}:\n{text.strip()}" if text else f"\n{title}: the same"))
    return Exit.OK


def _table(heading: str, names: list[str], a: dict[str, Any], b: dict[str, Any]) -> str:
    rows = [{heading: n, "A": a.get(n, _ABSENT), "B": b.get(n, _ABSENT)} for n in names]
    return table.as_text(rows) if rows else ""


def _settings(a: _Side, b: _Side) -> tuple[str, str]:
    both = settings_of([a.run, b.run])
    keys = differing_keys(both)
    # An option's name stands for its class.
    keys = [k for k in keys if not (k.endswith("._target_") and k.rpartition(".")[0] in keys)]
    texts = [{key: table.as_typed(value) for key, value in each.items()} for each in both]
    training = [key for key in keys if decides_training(key, *both)]
    execution = [key for key in keys if key not in training]
    return _table("key", training, *texts), _table("key", execution, *texts)


def _resumes(side: _Side) -> str:
    """The config has only the last values, and the steps before a resume had others."""
    return "".join(
        f"\n{side.letter} has had {' '.join(changes)} only since step {step}."
        for step, changes in side.record.late_changes().items()
    )


def _code(a: _Side, b: _Side) -> Iterator[str]:
    snapshots = [last_snapshot(side.run) for side in (a, b)]
    for side, snapshot in zip((a, b), snapshots, strict=True):
        record = side.record
        if snapshot is None:
            commit = f"{record.git_commit}{', with changes' * bool(record.git_dirty)}"
            yield f"{side.letter} has no copy of its code." + f" Its commit was {commit}." * bool(
                record.git_commit
            )
        elif len(record.code) > 1:
            yield f"{side.letter} has had this code only since step {record.code[-1]['step']}."
    if snapshots[0] and snapshots[1]:
        before, after = copied_files(snapshots[0]), copied_files(snapshots[1])
        for name in sorted(before.keys() | after.keys(), key=lambda n: (not n.endswith(".py"), n)):
            yield from _file_diff(name, before.get(name), after.get(name))


def _file_diff(name: str, before: Path | None, after: Path | None) -> Iterator[str]:
    contents = [path.read_bytes() if path else b"" for path in (before, after)]
    if contents[0] == contents[1]:
        return
    if any(b"\0" in each for each in contents):
        yield f"{name} is a binary file, and differs."
        return
    old, new = (each.decode(errors="replace").splitlines() for each in contents)
    names = f"A/{name}" if before else "/dev/null", f"B/{name}" if after else "/dev/null"
    lines = list(difflib.unified_diff(old, new, *names, lineterm=""))
    yield from lines or [f"{name} differs only in the ends of its lines."]


def _data(a: _Side, b: _Side) -> str:
    """By the start of each digest. A run that has recorded none cannot be compared."""
    if unknown := [side.letter for side in (a, b) if side.record.data_files is None]:
        return f"{' and '.join(unknown)} recorded none."
    one, other = ({k: v[:12] for k, v in (s.record.data_files or {}).items()} for s in (a, b))
    return _table("files of", differing_keys([one, other]), one, other)


def _versions(a: _Side, b: _Side) -> str:
    if unknown := [side.letter for side in (a, b) if not side.record.versions]:
        return f"{' and '.join(unknown)} recorded none."
    one, other = (versions_of(side.run, side.record) for side in (a, b))
    are_whole = has_package_list(a.run) and has_package_list(b.run)
    return _table("package", changed_versions(one, other, are_whole=are_whole), one, other)


def _results(a: _Side, b: _Side) -> str:
    one, other = (
        {"state": s.record.state, "step": s.record.step, **s.record.outcome} for s in (a, b)
    )
    rows = []
    for name in {**one, **other}:
        first, second = one.get(name, _ABSENT), other.get(name, _ABSENT)
        has_both = isinstance(first, float) and isinstance(second, float)
        change = f"{second - first:+.3g}" if has_both else None
        rows.append({"metric": name, "A": first, "B": second, "B - A": change})
    return table.as_text(rows)
