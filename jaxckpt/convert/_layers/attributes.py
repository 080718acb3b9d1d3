"""Where two matched layers are set up differently, and what to change in the Flax one."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from jaxckpt.convert._layers.layout import LayerMatch

_PADDING_MODES = {"circular": "'CIRCULAR'", "reflect": "'REFLECT'"}


@dataclasses.dataclass(frozen=True)
class AttributeMismatch:
    """One attribute, in words, with its fix.

    Attributes:
        in_training: Whether it leaves the outputs in evaluation mode as they are.
    """

    attribute: str
    text: str
    in_training: bool = False


def differences(match: LayerMatch, agrees: bool | None = None) -> Iterator[AttributeMismatch]:
    """`agrees` is whether the layer gave PyTorch's output on the sample, if that is known."""
    theirs, ours = match.source.facts.attributes, match.target.facts.attributes

    def differs(name: str, title: str, wanted: Any) -> AttributeMismatch:
        text = f"{title} is {ours[name]!r} in Flax and {theirs[name]!r} in PyTorch."
        return AttributeMismatch(name, f"{text} Pass {name}={wanted!r}.", name == "momentum")

    def has(name: str, kind: Any) -> bool:
        return isinstance(ours.get(name), kind) and isinstance(theirs.get(name), kind)

    # `RMSNorm` takes None for the precision of float32, which it computes in.
    epsilon = 2**-23 if theirs.get("epsilon", 0) is None else theirs.get("epsilon")
    is_known = isinstance(ours.get("epsilon"), float) and isinstance(epsilon, int | float)
    if is_known and not math.isclose(ours["epsilon"], epsilon or 0, rel_tol=1e-2):
        yield differs("epsilon", "epsilon", epsilon)
    for name, title in (("num_heads", "the head count"), ("num_groups", "the group count")):
        if has(name, int) and ours[name] != theirs[name]:
            yield differs(name, title, theirs[name])
    if has("momentum", float) and not math.isclose(ours["momentum"], 1 - theirs["momentum"]):
        yield differs(
            "momentum", "momentum, which counts the other way,", round(1 - theirs["momentum"], 12)
        )
    operation = match.source.facts.operation
    if operation not in ("conv", "conv_transpose") or operation != match.target.facts.operation:
        return
    rank = len(theirs["kernel_size"])
    for name, title in (("strides", "the stride"), ("kernel_dilation", "the dilation")):
        if not agrees and _each(ours.get(name), rank) != _each(theirs[name], rank):
            yield differs(name, title, theirs[name])
    yield from _padding(theirs, ours, operation == "conv_transpose", agrees)


def _each(value: Any, rank: int) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value or 1,) * rank


def _padding(
    theirs: Any, ours: Any, transposed: bool, agrees: bool | None
) -> Iterator[AttributeMismatch]:
    rank, given = len(theirs["kernel_size"]), ours.get("padding")
    reaches = [
        d * (k - 1) for k, d in zip(theirs["kernel_size"], theirs["kernel_dilation"], strict=True)
    ]
    centred, none = tuple((reach // 2, reach - reach // 2) for reach in reaches), ((0, 0),) * rank
    if isinstance(theirs["padding"], str):
        wanted = centred if theirs["padding"] == "same" else none
    elif transposed:
        sides = zip(reaches, theirs["padding"], theirs["output_padding"], strict=True)
        wanted = tuple((reach - pad, reach - pad + extra) for reach, pad, extra in sides)
    else:
        wanted = tuple((pad, pad) for pad in theirs["padding"])
    start = f"padding is {given!r} in Flax and {theirs['padding']!r} in PyTorch"
    if theirs["padding_mode"] != "zeros":
        mode = _PADDING_MODES.get(theirs["padding_mode"])
        if agrees is False and repr(given) != mode:
            fix = f"Pass padding={mode}, or pad" if mode else "Pad"
            text = f"{start}, in {theirs['padding_mode']} mode. {fix} the input with jnp.pad."
            yield AttributeMismatch("padding", text)
        return
    has: Any = None
    if isinstance(given, str):
        # With a stride, what 'SAME' pads depends on the size of the input.
        is_same, is_strided = given.upper() == "SAME", set(theirs["strides"]) != {1}
        if not transposed:
            has = (
                none
                if given.upper() == "VALID"
                else centred
                if is_same and not is_strided
                else None
            )
        is_latent = not transposed and is_same and wanted != none
    else:
        pads = given if isinstance(given, tuple | list) else (given,) * rank
        has = tuple(tuple(pad) if isinstance(pad, tuple | list) else (pad, pad) for pad in pads)
        is_latent = agrees is None and has != none
    if has != wanted and (agrees is False or is_latent):
        luck = ", which agree only at some sizes of input" if agrees else ""
        yield AttributeMismatch("padding", f"{start}{luck}. Pass padding={wanted}.")
