"""`from_torch`: match, transfer, check."""

import re
from collections.abc import Mapping
from typing import Any

from jaxckpt._errors import CheckpointError, ConversionError, columns, count, some, warn
from jaxckpt.convert._conversion import Conversion, Origin
from jaxckpt.convert._flax_model import open_with_sample
from jaxckpt.convert._layers.attributes import differences
from jaxckpt.convert._layers.layout import Link
from jaxckpt.convert._matching import Matching
from jaxckpt.convert._names.match import match_by_name
from jaxckpt.convert._proof.prove import Proof, match_by_running
from jaxckpt.convert._proof.torch_run import torch_calls
from jaxckpt.convert._report import Report
from jaxckpt.convert._rules import Renames, Rules, Skips
from jaxckpt.convert._source import open_tensors
from jaxckpt.convert._transfer import to_leaves

_MOST_ROWS = 30


def from_torch(
    source: Any,
    target: Any,
    *,
    sample: Any = None,
    torch_sample: Any = None,
    call_kwargs: Mapping[str, Any] | None = None,
    key: str | None = None,
    rename: Renames = (),
    skip: Skips = (),
    layouts: Mapping[str, str] | None = None,
    strict: bool = True,
    tied: Mapping[str, str] | None = None,
    tolerance: float | None = None,
) -> Conversion:
    """Converts PyTorch weights for a Flax or Haiku model.

    Given a torch module and a sample, it matches the layers by running both models, and checks the
    outputs. Otherwise it matches names and shapes, needs no torch, and checks nothing.

    Args:
        source: What `read_torch` takes, a state dict or a `torch.nn.Module`. It is not changed.
        target: Linen variables (real or abstract), a Linen module with `sample`, an NNX module, or
            Haiku's `(params, state)`. It is not changed.
        sample: The Flax model's input, or a tuple of inputs. Random values prove the most.
        torch_sample: The torch module's. By default the same, channels first where needed.
        call_kwargs: More arguments for the Flax model, such as `{"train": False}`.
        key: Where in the source the weights are, as for `read_torch`.
        rename: Pairs of a regex and its replacement, applied in turn to the source's names.
        skip: Regexes for whole components of names on either side. Skipped leaves keep their values.
        layouts: For a regex like `skip`'s, what shapes cannot tell. An error says when one is needed.
        strict: Whether anything left over is an error. If not, it is only in the report.
        tied: Names that the file leaves out, each with the name of the same tensor.
        tolerance: The largest relative error to accept. By default it follows dtype and device.

    Raises:
        ConversionError: If the match is open or incomplete, or the outputs disagree.
    """
    rules = Rules.of(rename, skip, layouts)
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance > 0):
        raise CheckpointError(f"tolerance must be a positive number, not {tolerance!r}.")
    if sample is None and torch_sample is not None:
        raise CheckpointError("torch_sample= needs sample=, the same input for the Flax model.")
    tensors = open_tensors(source, key)
    tensors.tie(tied or {})
    opened, call = open_with_sample(target, sample, call_kwargs)
    names = [*tensors.nodes, *map(rules.renamed, tensors.nodes), *opened.leaves]
    names += ["/".join(leaf.parts) for leaf in opened.leaves.values()]
    if idle := rules.idle_layouts(
        [re.sub(r"_proj_(?=weight)", "_proj.", n) for n in names] + names
    ):
        raise CheckpointError(f"layouts has an entry for {idle[0]!r} that matches no layer.")
    if call is None or tensors.module is None:
        matching = Matching(tensors, opened, rules)
        match_by_name(matching, matching.weight_names(), matching.leaves())
        return _finish(matching, None, strict)
    if opened.model is None:
        raise CheckpointError(
            "To compare outputs on sample=, the target must be a Linen or NNX module. For variables "
            "alone, leave it out."
        )
    failures: list[ConversionError] = []
    for torch_call in torch_calls(tensors, sample, torch_sample):
        matching = Matching(tensors, opened, rules)
        try:
            return _finish(
                matching, match_by_running(matching, call, torch_call, tolerance), strict
            )
        except ConversionError as error:
            failures.append(error)
    raise min(failures, key=lambda error: "PyTorch module failed" in str(error))


def _finish(matching: Matching, proof: Proof | None, strict: bool) -> Conversion:
    tensors, target = matching.tensors, matching.target
    plan, report = matching.settle()
    differing = _note_differences(matching.links, proof.agreement() if proof else {}, report)
    leftovers = _leftovers(matching, report) if strict or not report.loaded else None
    origin = Origin(target, parameters=tensors.parameters)
    if leftovers and proof is None:
        raise ConversionError(leftovers, Conversion(plan, origin, report))
    templates = {name: target.leaves[name].node for name in plan.recipes}
    origin.values = to_leaves(plan, tensors.read, templates, borrowed=tensors.borrowed)
    _check_gains(matching, origin.values)
    verdict = proof.judge(origin.values, report, differing) if proof else None
    weights = target.build(origin.values)
    conversion = Conversion(plan, origin, report, weights, verdict and verdict.error)
    refusal = verdict and verdict.refusal
    if leftovers or refusal:
        # A wrong shape is often the sign of another fault, such as the head count.
        raise ConversionError("\n".join(filter(None, [leftovers, refusal])), conversion)
    if differing:
        warn(f"The two models are not set up alike. {' '.join(differing[:3])}")
    if verdict and verdict.doubt:
        warn(verdict.doubt)
    return conversion


def _check_gains(matching: Matching, values: Mapping[str, Any]) -> None:
    for link in matching.links if matching.target.form == "nnx" else ():
        gain = link.target.leaves.get("weight:gain")
        if gain is not None and gain.name in values and (values[gain.name] < 0).any():
            raise ConversionError(
                f"{link.source.origin} has a negative weight_norm gain. NNX's WeightNorm overwrites "
                "its kernel, so each call would flip the sign. Use a plain layer: it is folded."
            )


def _note_differences(
    links: list[Link], agreement: Mapping[Link, bool], report: Report
) -> list[str]:
    """Adds the differing attributes to the report, and returns those that can change outputs."""
    layers: dict[tuple[str, bool], dict[str, None]] = {}
    for link in links:
        for found in differences(link, agreement.get(link)):
            name = "/".join(link.target.place[:-1]) if found.attribute == "num_heads" else ""
            layers.setdefault((found.text, found.in_training), {})[name or link.target.name] = None
    texts = {
        f"In {some([*names], 3)}, {text}": training for (text, training), names in layers.items()
    }
    report.differences += texts
    return [text for text, in_training in texts.items() if not in_training]


def _leftovers(matching: Matching, report: Report) -> str | None:
    outcomes = {
        "mismatched": report.mismatched,
        "missing": report.missing,
        "unexpected": report.unexpected,
    }
    rows = [
        (path, f"{name}: {report.remarks[path]}")
        for name, paths in outcomes.items()
        for path in paths
    ]
    if not rows and report.loaded:
        return None
    label = (
        matching.tensors.label[:1].upper() + matching.tensors.label[1:]
        if matching.tensors.borrowed
        else matching.tensors.label
    )
    lines = [
        f"{label} does not fit the target in {count(len(rows), 'place')}:"
        if report.loaded
        else f"Nothing was loaded from {matching.tensors.label}.",
        *columns(rows[:_MOST_ROWS]).splitlines(),
        *([f"  and {len(rows) - _MOST_ROWS} more"] if len(rows) > _MOST_ROWS else []),
        *matching.advice,
    ]
    if report.loaded:
        lines.append("Match names with rename=, leave layers out with skip=, or pass strict=False.")
    return "\n".join(lines)
