"""Every way in which a source layer's shapes let it fill a target layer."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator

from jaxckpt._models.model import Shape
from jaxckpt.convert._layers import recurrent
from jaxckpt.convert._layers.layout import LayerMatch, Layout, LeafParts, channels_last
from jaxckpt.convert._layers.source import SourceLayer
from jaxckpt.convert._layers.target import TargetLayer
from jaxckpt.convert._transforms.parts import Part
from jaxckpt.convert._transforms.views import Transform, simplified, squeezed

# Haiku divides its averages by `1 - decay**counter`, which must be 1 for finished statistics.
_SETTLED_COUNTER = 10**8
_PLAIN = Layout()
_REPARAMETRISED = re.compile(r"\bweight_orig$|\bparametrizations\.\w+\.original$")


def layer_matches(
    source: SourceLayer, target: TargetLayer, given: Layout = _PLAIN, *, loose: bool = False
) -> list[LayerMatch]:
    """Returns the ways that fit, the most usual first.

    Args:
        given: The shares, and the order of flattened features, which shapes cannot tell.
        loose: Whether to allow fits that only a run can confirm, such as a convolution over
            patches for a dense layer over their pixels.
    """
    if next(iter(source.nodes.values())).is_inexact != target.first.node.is_inexact:
        return []
    if _REPARAMETRISED.search(source.name):
        return []
    if "recurrent" in (source.kind, target.kind):
        return recurrent.matches(source, target) if given == _PLAIN else []
    if target.kind == "kernel":
        if source.kind == "norm" or len(source.shape()) < 2:
            return []
        found = [_kernel(source, target, layout, loose) for layout in _forms(source, target, given)]
        return [match for match in found if match is not None]
    if given.taken is not None or given.filled is not None or given.flatten:
        return []
    return list(_elementwise(source, target, given))


def _forms(source: SourceLayer, target: TargetLayer, given: Layout) -> Iterator[Layout]:
    theirs, ours = source.facts.operation, target.facts.operation
    if len(source.shape()) == 2:
        forms = [(i, o, False) for o, i in itertools.product((False, True), repeat=2)]
    elif target.first.parts[-1] == "w":
        forms = [(False, False, False), (True, True, True)]
    else:
        forms = [(False, False, False), (True, False, True), (True, True, False)]
    for in_first, out_first, flip in forms:
        if theirs and in_first != (theirs == "conv_transpose"):
            continue
        if ours and out_first != bool(target.facts.attributes.get("transpose_kernel")):
            continue
        if ours != "conv_transpose" or in_first:
            yield dataclasses.replace(given, in_first=in_first, out_first=out_first, flip=flip)


def features(source: SourceLayer, layout: Layout) -> tuple[int, int]:
    """Returns how many outputs and inputs a kernel has."""
    first, second = source.shape()[:2]
    return (second, first) if layout.in_first else (first, second)


def _kernel(
    source: SourceLayer, target: TargetLayer, layout: Layout, loose: bool
) -> LayerMatch | None:
    (outputs, inputs), window = features(source, layout), source.shape()[2:]
    if not source.size() or target.size() % (inputs * math.prod(window)):
        return None
    wanted = target.size() // (inputs * math.prod(window))
    given = outputs if layout.taken is None else len(layout.taken)
    if (bias_steps := _bias_steps(source, outputs)) is None:
        return None
    fits = (
        given == (wanted if layout.filled is None else len(layout.filled))
        and ("bias" not in target.leaves or target.size("bias") == wanted)
        and _has_shape(target, window, inputs, wanted, layout.out_first, loose)
        and all(
            share is None or (size % share.groups == 0 and share.stop * share.groups <= size)
            for share, size in ((layout.taken, outputs), (layout.filled, wanted))
        )
        and inputs % (layout.flatten or 1) == given % (layout.unflatten or 1) == 0
    )
    if not fits:
        return None
    spatial = tuple(range(2, 2 + len(window)))
    take: list[Transform] = [("transpose", (1, 0, *spatial))] if layout.in_first else []
    take += [("flip", spatial)] if layout.flip else []
    steps, shape = layout.output_steps((outputs, inputs, *window))
    take += steps + (channels_last(shape, 1, layout.flatten) if layout.flatten else [])
    take.append(("transpose", (*spatial, 0, 1) if layout.out_first else (*spatial, 1, 0)))

    def part(tensor: str, take: list[Transform], before: int, after: int) -> list[Part]:
        into = [] if layout.filled is None else layout.filled.steps(before, wanted, (after,))
        return [Part(tensor, simplified(take), tuple(into))]

    after = inputs if layout.out_first else 1
    weight, rows = source.tensors["weight"], layout.output_steps((outputs,))[0]
    parts: LeafParts = {}
    if "weight:gain" in target.leaves:
        if source.gain is None or target.size("weight:gain") != wanted:
            return None
        parts[target.leaves["weight:gain"]] = part(
            source.gain[0], [("reshape", (-1,)), *rows], 1, 1
        )
        weight = source.gain[1]
    parts[target.first] = part(weight, take, target.size() // wanted // after, after)
    if "bias" in source.tensors and "bias" in target.leaves:
        parts[target.leaves["bias"]] = part(source.tensors["bias"], [*bias_steps, *rows], 1, 1)
    return LayerMatch(source, target, layout, parts)


def _bias_steps(source: SourceLayer, outputs: int) -> list[Transform] | None:
    """Returns the steps to a vector of `outputs` biases, or None if the layer has another size."""
    if "bias" not in source.tensors or source.shape("bias") == (outputs,):
        return []
    if source.size("bias") == outputs:
        return [("reshape", (outputs,))]
    # An attention whose keys have their own width keeps its weights apart, but not its biases.
    letter = source.tensors["weight"].rpartition(".")[2].removesuffix("_proj_weight")
    if letter not in ("q", "k", "v") or source.size("bias") != 3 * outputs:
        return None
    start = "qkv".index(letter) * outputs
    return [("slice", (0, start, start + outputs))]


def _has_shape(
    target: TargetLayer, window: Shape, inputs: int, outputs: int, out_first: bool, loose: bool
) -> bool:
    shape, ends = target.shape(), (outputs, inputs) if out_first else (inputs, outputs)
    if shape == (*window, *ends):
        return True
    if math.prod(window) == 1 and shape[-2:] == ends:
        return True
    # A kernel with several axes for its inputs or its outputs, such as heads.
    is_general = len(shape) == 3 or len(target.leaves.get("bias", target.first).shape) == 3
    if out_first or not (loose or (not window and is_general and target.facts.operation != "conv")):
        return False
    if window and len(shape) > 2:
        return False
    sizes = itertools.accumulate(shape[:-1], lambda a, b: a * b)
    return inputs * math.prod(window) in sizes


def _elementwise(source: SourceLayer, target: TargetLayer, given: Layout) -> Iterator[LayerMatch]:
    """Norms, embeddings and bare tensors, where each leaf is one tensor."""
    shared = [role for role in target.leaves if role in source.tensors]
    both_norms = source.kind == target.kind == "norm"
    if not shared or not (both_norms or len(source.tensors) == len(target.leaves) == 1):
        return
    if ("mean" in source.tensors) != ("mean" in target.leaves):
        return
    shape = source.shape(shared[0])
    if any(source.shape(role) != shape for role in shared):
        return
    if given.unflatten and (len(shape) != 1 or shape[0] % given.unflatten):
        return
    for axes in _axis_orders(len(shape)):
        turned = squeezed(tuple(shape[axis] for axis in axes))
        wanted = {squeezed(target.shape(role)) for role in shared}
        if wanted != {turned} and not (len(shared) == 1 and _merges(turned, *wanted)):
            continue
        take = simplified([*given.output_steps(shape)[0], ("transpose", axes)])
        parts = {target.leaves[role]: [Part(source.tensors[role], take)] for role in shared}
        for role, leaf in target.leaves.items():
            if role.endswith(":hidden"):
                parts[leaf] = [Part(source.tensors[role.partition(":")[0]], take, mode="copy")]
            elif role.endswith(":counter"):
                parts[leaf] = [Part(None, offset=_SETTLED_COUNTER)]
        yield LayerMatch(source, target, dataclasses.replace(given, axes=axes), parts)


def _merges(first: Shape, second: Shape) -> bool:
    """Whether the two differ only in that one has the other's leading axes as one: a grid."""
    ranks = sorted((len(first), len(second)))
    same = first[-1:] == second[-1:] and math.prod(first) == math.prod(second)
    return same and ranks[0] == 2 < ranks[1]


def _axis_orders(rank: int) -> list[tuple[int, ...]]:
    """As it is; channels last, with and without a batch axis; and as a convolution's kernel."""
    axes = tuple(range(rank))
    orders = [axes, (*axes[1:], *axes[:1])]
    if rank > 2:
        orders[1:] = [(0, *axes[2:], 1), orders[1], (*axes[2:], 1, 0)]
    return list(dict.fromkeys(orders))


def refusal(source: SourceLayer, target: TargetLayer) -> str | None:
    """Says why a layer of this kind can never fill the other, if that is so."""
    if "recurrent" in (source.kind, target.kind):
        return recurrent.refusal(source, target)
    if "weight" not in source.tensors or "weight" not in target.leaves:
        return None
    if _REPARAMETRISED.search(source.name) and source.size() == target.size():
        return (
            "not the weight that runs, but what spectral_norm, pruning or a parametrization makes "
            "that from. Remove the wrapper in PyTorch first"
        )
    if target.first.parts[-1] == "negative_slope" and source.kind == "norm":
        if len(source.tensors) == 1 and source.size() > 1 == target.size():
            return f"a PReLU with {source.size()} slopes, and Flax's PReLU holds only one"
    elif source.kind == target.kind == "kernel" and len(source.shape()) > 2:
        groups = source.facts.attributes.get("feature_group_count", 1)
        if source.facts.operation is None and "bias" in source.tensors:
            is_plain = source.size("bias") in source.shape()[:2]
            groups = 1 if is_plain else source.size("bias") // (source.shape()[1] or 1)
        if source.facts.operation in (None, "conv_transpose") and groups > 1:
            return f"a ConvTranspose with {groups} groups, and Flax's ConvTranspose has none"
    return None
