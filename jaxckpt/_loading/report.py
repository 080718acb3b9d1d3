"""What became of each leaf and each tensor."""

import dataclasses

from jaxckpt._display import html_table
from jaxckpt._errors import columns, count, some

_OUTCOMES = ("loaded", "skipped", "missing", "unexpected", "mismatched", "unverified")
_MOST_ROWS = 30


@dataclasses.dataclass(repr=False)
class Report:
    """Lists of `a/b/c` paths, and remarks in words. It prints as a table.

    Attributes:
        loaded: Leaves of the target that took their values from the source.
        missing: Leaves that the source has nothing for.
        unexpected: Tensors of the source that have no place in the target.
        mismatched: Leaves whose tensors do not fit them.
        skipped: Leaves and tensors that `skip` names, or that are no weights.
        unverified: Loaded leaves that a run on the sample did not prove, and unexpected tensors
            that took no part in it.
        assumptions: What was taken for granted.
        differences: Where the two models are not alike, however little that changes the outputs.
        remarks: For a path, where it came from or what is wrong with it.
    """

    loaded: list[str] = dataclasses.field(default_factory=list)
    missing: list[str] = dataclasses.field(default_factory=list)
    unexpected: list[str] = dataclasses.field(default_factory=list)
    mismatched: list[str] = dataclasses.field(default_factory=list)
    skipped: list[str] = dataclasses.field(default_factory=list)
    unverified: list[str] = dataclasses.field(default_factory=list)
    assumptions: list[str] = dataclasses.field(default_factory=list)
    differences: list[str] = dataclasses.field(default_factory=list)
    remarks: dict[str, str] = dataclasses.field(default_factory=dict)

    def _table(self) -> tuple[list[tuple[str, str, str]], str, list[str]]:
        """Returns the rows, the totals and the notes."""
        doubted, loaded = set(self.unverified), set(self.loaded)
        shown = {name: getattr(self, name) for name in _OUTCOMES}
        shown["loaded"] = [path for path in self.loaded if path not in doubted]
        shown["unverified"] = [path for path in self.unverified if path in loaded]
        rows = [(name, p, self.remarks.get(p, "")) for name, paths in shown.items() for p in paths]
        totals = [f"{len(paths):,} {name}" for name in _OUTCOMES if (paths := getattr(self, name))]
        notes = [f"Assumed: {text}" for text in self.assumptions]
        notes += [f"Differs: {text}" for text in self.differences]
        return rows, ", ".join(totals) or "Nothing was loaded", notes

    def __repr__(self) -> str:
        rows, totals, notes = self._table()
        table = columns([(f"{name:<10}  {path}", remark) for name, path, remark in rows], None)
        return "\n".join(line.rstrip() for line in [*table.splitlines(), totals, *notes])

    def _repr_html_(self) -> str:
        rows, totals, notes = self._table()
        # A notebook shows the top of a long table, and a terminal its end.
        rows.sort(key=lambda row: row[0] == "loaded")
        return html_table(totals, ["outcome", "path", ""], rows, notes)


def path_of(tensor: str) -> str:
    return tensor.replace(".", "/")


def add_path(report: Report, outcome: str, path: str, remark: str) -> None:
    """Lists `path` under `outcome`, with a remark after any that it has."""
    if path in report.remarks:
        if path in getattr(report, outcome):
            return
        remark = f"{report.remarks[path]}; {remark}"
    getattr(report, outcome).append(path)
    report.remarks[path] = remark


def note_narrowed(report: Report, paths: list[str]) -> None:
    if paths:
        report.assumptions.append(f"The target's narrower dtypes are meant: {some(paths)}.")


def leftovers_message(report: Report, label: str, strict: bool, advice: list[str]) -> str | None:
    """Returns the text of the error for what is left over, if that is one."""
    rows = [
        (path, f"{outcome}: {report.remarks[path]}")
        for outcome in ("mismatched", "missing", "unexpected")
        for path in getattr(report, outcome)
    ]
    if report.loaded and not (strict and rows):
        return None
    start = f"The target and {label} differ in {count(len(rows), 'place')}:"
    end = "Match names with rename=, leave layers out with skip=, or pass strict=False."
    if not report.loaded:
        start, end = f"Nothing was loaded from {label}.", "Match names with rename=."
    return "\n".join(filter(None, [start, columns(rows, _MOST_ROWS), *advice, end]))
