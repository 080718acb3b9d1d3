"""`from_torch`: match, transfer, check."""

from collections.abc import Mapping
from typing import Any

from jaxckpt._errors import CheckpointError, ConversionError, MismatchError, warn
from jaxckpt._loading.rules import NameRules, Renames, Skips
from jaxckpt.convert._by_name.match import match_by_name
from jaxckpt.convert._by_running import constant_sample
from jaxckpt.convert._by_running.match import RunResult, match_by_running
from jaxckpt.convert._by_running.torch_run import RejectedSampleError
from jaxckpt.convert._by_running.torch_sample import torch_calls
from jaxckpt.convert._by_running.validation import Validation, validate
from jaxckpt.convert._conversion import Conversion, ConversionContext
from jaxckpt.convert._layers.matching import Matching
from jaxckpt.convert._layers.rules import ConversionRules
from jaxckpt.convert._plan.applying import to_leaves
from jaxckpt.convert._plan.building import Outcome
from jaxckpt.convert._sources.target import open_with_sample
from jaxckpt.convert._sources.tensors import open_tensors


class LeftoverError(ConversionError, MismatchError):
    """The weights do not fit the target. `load_pretrained` raises it for PyTorch's as well."""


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
        skip: Regexes for whole components of names on either side. Such leaves keep their values.
        layouts: For a regex like `skip`'s, what shapes cannot tell. An error asks for it.
        strict: Whether anything left over is an error. If not, it is only in the report.
        tied: Names that the file leaves out, each with the name of the same tensor.
        tolerance: The largest relative error to accept. By default it follows dtype and device.

    Raises:
        ConversionError: If the match is open or incomplete, or the outputs disagree.
    """
    rules = ConversionRules.with_layouts(NameRules.of(rename, skip), layouts)
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance > 0):
        raise CheckpointError(f"tolerance must be a positive number, not {tolerance!r}.")
    if sample is None and torch_sample is not None:
        raise CheckpointError("torch_sample= needs sample=, the same input for the Flax model.")
    tensors = open_tensors(source, key)
    tensors.tie(tied or {})
    notes = []
    if tensors.module is not None and constant_sample.is_dummy(sample):
        if torch_sample is None and (noise := constant_sample.enlivened(sample)) is not None:
            sample, notes = noise, ["The sample was one value throughout, so noise took its place."]
        else:
            warn(constant_sample.DOUBT)
    opened, call = open_with_sample(target, sample, call_kwargs)
    rules.check_layouts(tensors.nodes, opened.leaves.values())
    if call is None or tensors.module is None:
        matching = Matching(tensors, opened, rules)
        match_by_name(matching, matching.set_constants_aside(), matching.leaves())
        return _finish(matching, None, strict, tolerance)
    if opened.model is None:
        raise CheckpointError(
            "To compare outputs on sample=, the target must be a Linen or NNX module. For "
            "variables alone, leave it out."
        )
    failures: list[ConversionError] = []
    for torch_call in torch_calls(tensors, sample, torch_sample):
        matching = Matching(tensors, opened, rules, assumptions=[*notes])
        try:
            evidence = match_by_running(matching, call, torch_call, tolerance)
            return _finish(matching, evidence, strict, tolerance)
        except ConversionError as error:
            failures.append(error)
    # A form of the sample that torch rejects says less than one that it runs.
    raise min(failures, key=lambda error: isinstance(error, RejectedSampleError))


def _finish(
    matching: Matching, evidence: RunResult | None, strict: bool, tolerance: float | None
) -> Conversion:
    tensors, target = matching.tensors, matching.target
    outcome = Outcome(matching, evidence.agreement() if evidence else {})
    plan, report, validation = outcome.plan, outcome.report, Validation()
    origin = ConversionContext(target, parameters=tensors.parameters)
    if evidence is None and (complaint := outcome.complaint(strict)):
        raise LeftoverError(complaint, Conversion(plan, origin, report))
    templates = {name: target.leaves[name].node for name in plan.recipes}
    origin.values = to_leaves(plan, tensors.read, templates, borrowed=tensors.borrowed)
    _check_gains(matching, origin.values)
    if evidence is not None:
        is_given = tolerance is not None
        validation = validate(
            matching, evidence, outcome, origin.values, by_tolerance_alone=is_given
        )
    conversion = Conversion(plan, origin, report, target.build(origin.values), validation.error)
    if complaints := [text for text in (outcome.complaint(strict), validation.refusal) if text]:
        raise ConversionError("\n".join(complaints), conversion)
    if outcome.differing:
        warn(f"The two models are not set up alike. {' '.join(outcome.differing[:3])}")
    for doubt in validation.doubts:
        warn(doubt)
    return conversion


def _check_gains(matching: Matching, values: Mapping[str, Any]) -> None:
    for match in matching.matches if matching.target.form == "nnx" else ():
        gain = match.target.leaves.get("weight:gain")
        if gain is not None and gain.name in values and (values[gain.name] < 0).any():
            raise ConversionError(
                f"{match.source.origin} has a negative weight_norm gain. NNX's WeightNorm "
                "overwrites its kernel, so each call would flip the sign. Use a plain "
                "layer: it is folded."
            )
