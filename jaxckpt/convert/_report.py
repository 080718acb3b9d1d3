"""What became of each leaf and each tensor."""

import dataclasses

from jaxckpt._errors import columns

_OUTCOMES = ("loaded", "skipped", "missing", "unexpected", "mismatched", "unverified")


@dataclasses.dataclass(repr=False)
class Report:
    """Lists of `a/b/c` paths, and remarks in words. It prints as a table.

    Attributes:
        loaded: Leaves of the target that took their values from the source.
        missing: Leaves that the source has nothing for.
        unexpected: Tensors of the source that have no place in the target.
        mismatched: Leaves whose tensors do not fit them.
        skipped: Leaves and tensors that `skip` names, or that are no weights.
        unverified: Loaded leaves that a run on the sample did not prove.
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

    def __repr__(self) -> str:
        outcomes = {path: name for name in _OUTCOMES for path in getattr(self, name)}
        rows = [
            (f"{name:<10}  {path}", self.remarks.get(path, ""))
            for path, name in sorted(outcomes.items(), key=lambda item: _OUTCOMES.index(item[1]))
        ]
        totals = [f"{len(paths):,} {name}" for name in _OUTCOMES if (paths := getattr(self, name))]
        lines = [
            *columns(rows).splitlines(),
            ", ".join(totals) or "Nothing was loaded",
            *(f"Assumed: {text}" for text in self.assumptions),
            *(f"Differs: {text}" for text in self.differences),
        ]
        return "\n".join(line.rstrip() for line in lines)
