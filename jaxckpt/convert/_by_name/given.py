"""Lists the matches between two entries that the caller's `layouts` allow."""

import dataclasses
import math
from collections.abc import Sequence

from jaxckpt._tree.shards import Shape
from jaxckpt.convert._by_name.entries import SourceEntry, TargetEntry, pattern_chains
from jaxckpt.convert._layers.attention import slice_of_stacked_bias
from jaxckpt.convert._layers.elementwise import moving_average_parts, with_offset
from jaxckpt.convert._layers.kinds import layer_matches, refusal
from jaxckpt.convert._layers.layer_kind import LayerMatch, LeafParts
from jaxckpt.convert._layers.rules import OFFSETS, ROTARY, GivenLayout, GivenLayouts, by_kind
from jaxckpt.convert._layers.source import SourceLayer
from jaxckpt.convert._transforms.layout import Layout
from jaxckpt.convert._transforms.parts import Part
from jaxckpt.convert._transforms.patterns import (
    PatternError,
    inverted,
    keeps_order,
    pattern_transforms,
)
from jaxckpt.convert._transforms.rotary import RotaryOrder
from jaxckpt.convert._transforms.views import (
    Reshape,
    Transform,
    Transforms,
    Transpose,
    simplified,
    squeezed,
)

IS_IN_FIRST = {
    "linear": False,
    "conv": False,
    "in_out": True,
    "conv_transpose": True,
    "transpose_kernel": True,
}
"""The layouts that give an order of axes, and whether the tensor then has its inputs first."""


class UnfitLayoutError(Exception):
    """A layout does not fit a pair of layers. The text is a sentence that says why."""


def transposes(match: LayerMatch) -> bool:
    layout = match.layout
    return layout.axes == (1, 0) if layout.axes else layout.in_first == layout.out_first


def _has_layout(match: LayerMatch, kind: str) -> bool:
    """Whether `match` has the order of axes that the layout named `kind` stands for."""
    if kind == "transpose_kernel" and match.layout.flip:
        return False
    if match.target.kind == "kernel":
        return match.layout.in_first == IS_IN_FIRST[kind]
    # For a bare matrix, "linear" transposes and "in_out" does not.
    return len(match.layout.axes) != 2 or transposes(match) != IS_IN_FIRST[kind]


class GivenPair:
    """A source entry and a target entry, with the layouts that were given for either.

    Attributes:
        kinds: The argument of each kind of layout.
        chains: The patterns for the tensor in each role, if it has any.
        plain: The layout that has only the slices of fused layers.
    """

    def __init__(self, source: SourceEntry, target: TargetEntry) -> None:
        self.source, self.target = source, target
        self.given: GivenLayouts = tuple(sorted({*source.given, *target.given}))
        self.kinds = by_kind(self.given)
        ranks = {role: len(node.shape) for role, node in source.layer.nodes.items()}
        self.chains = pattern_chains(self.given, ranks)
        self.plain = Layout(source_slice=source.fused_slice, target_slice=target.fused_slice)

    def matches(self) -> list[LayerMatch]:
        """Returns the matches that shapes and layouts allow, or raises `UnfitLayoutError`."""
        source, target = self.source.layer, self.target.layer
        if source.kind == "recurrent" and (self.chains or self._last_entry(ROTARY)):
            raise UnfitLayoutError("A recurrent layer takes no pattern and has no rotary pairs.")
        sizes = {k: int(self.kinds[k]) for k in ("flatten", "unflatten") if k in self.kinds}
        if source.kind == "norm" and sizes:
            sizes = {"unflatten": max(sizes.values())}
        layout = dataclasses.replace(self.plain, **sizes)  # type: ignore[arg-type]
        if "weight" in self.chains or (self.chains and source.kind == "norm"):
            found = self._by_patterns(layout)
        else:
            found = self._by_shapes(layout)
        offsets = self._last_entry(OFFSETS)
        is_scale = "weight" in source.tensors and "weight" in target.leaves
        is_scale = is_scale and (source.kind == "norm" or len(squeezed(source.shape())) < 2)
        if found and offsets and not is_scale:
            raise UnfitLayoutError(f"{offsets[0]} is for the scale of a norm.")
        # `rename` may have made a layer of a norm's bias, which the norm's regex still matches.
        is_bias = source.tensors.get("weight", "").endswith("bias")
        offset = 0 if is_bias else sum(OFFSETS[given.kind] for given in offsets)
        return [with_offset(match, offset) for match in found] if offset else found

    def _last_entry(self, kinds: dict[str, int] | dict[str, bool]) -> list[GivenLayout]:
        """Returns the layouts of these kinds. A later entry of `layouts` replaces an earlier."""
        found = [given for given in self.given if given.kind in kinds]
        return [given for given in found if given.entry == found[-1].entry]

    def _by_shapes(self, layout: Layout) -> list[LayerMatch]:
        """Returns the usual matches. Only the bias can have a pattern here."""
        source, target = self.source.layer, self.target.layer
        has_own_bias = "bias" in self.chains and "bias" in target.leaves
        if has_own_bias:
            leaves = {role: leaf for role, leaf in target.leaves.items() if role != "bias"}
            target = dataclasses.replace(target, leaves=leaves)
        found = [
            match
            for match in layer_matches(source, target, layout)
            if all(_has_layout(match, kind) for kind in self.kinds if kind in IS_IN_FIRST)
            if self._has_outputs(match.layout)
        ]
        if found and self._last_entry(ROTARY):
            found = self._rotated(found)
        if has_own_bias:
            whole = self.target.layer
            return [
                LayerMatch(source, whole, m.layout, m.parts | self._parts("bias", m.layout))
                for m in found
            ]
        return found

    def _rotated(self, matches: list[LayerMatch]) -> list[LayerMatch]:
        """Adds the rotary layouts, which need to know which axis of a matrix has the outputs."""
        source, target = matches[0].source, matches[0].target
        if target.kind != "kernel" and "in_out" in self.kinds:
            raise UnfitLayoutError("Give this leaf a pattern too.")
        if target.kind == "kernel" and len(source.shape()) == 2:
            # A matrix that is transposed is a Linear's. One that is not may be stored either way.
            straight = [match for match in matches if not transposes(match)]
            matches = [match for match in matches if transposes(match)][:1] + straight
            if len(matches) == len(straight) > 1:
                raise UnfitLayoutError(
                    "Add 'linear' if the tensor is (out, in), or 'in_out' if it is (in, out)."
                )
        layouts = [self._with_rotary(match.layout) for match in matches]
        return [m for one in layouts for m in layer_matches(source, target, one) if m.layout == one]

    def _has_outputs(self, layout: Layout) -> bool:
        """Whether `layout` takes the outputs from the axis along which the source was split."""
        is_whole = self.source.fused_slice is None
        return is_whole or _outputs(self.source.layer, layout) == self.source.outputs

    def _with_rotary(self, layout: Layout) -> Layout:
        taken, filled = self.source.fused_slice, self.target.fused_slice
        own = len(taken) if taken else _outputs(self.source.layer, layout)
        orders = []
        for given in self._last_entry(ROTARY):
            # The count of a layer that joins several is of the heads of all its parts.
            outputs = self.target.outputs if filled and given in self.target.given else own
            size, remainder = divmod(outputs, int(given.argument))
            if remainder or size % 2 or not size or own % size:
                raise UnfitLayoutError(
                    f"Its {outputs} outputs do not make {given.argument} heads of an even size."
                )
            orders.append(RotaryOrder(size, ROTARY[given.kind]))
        return dataclasses.replace(layout, rotary=tuple(orders))

    def _by_patterns(self, layout: Layout) -> list[LayerMatch]:
        source, target = self.source.layer, self.target.layer
        roles = [role for role in target.leaves if role in source.tensors]
        is_same_type = (
            source.nodes[next(iter(source.nodes))].is_inexact == target.main_leaf.node.is_inexact
        )
        if not roles or not is_same_type or refusal(source, target):
            return []
        if source.kind != "norm" and len(source.shape()) > 1:
            layout = self._oriented(layout)
        layout = dataclasses.replace(self._with_rotary(layout), is_given=True)
        parts: LeafParts = {}
        for role in roles:
            parts |= self._parts(role, layout)
        if "mean" in roles:
            parts |= moving_average_parts(source, target, parts[target.leaves["mean"]][0].take)
        return [LayerMatch(source, target, layout, parts)]

    def _oriented(self, layout: Layout) -> Layout:
        """Says which axis of the tensor has the outputs: the first, unless something shows not."""
        source = self.source.layer
        said = [IS_IN_FIRST[kind] for kind in self.kinds if kind in IS_IN_FIRST]
        flip = "conv_transpose" in self.kinds and len(source.shape()) > 2
        for in_first in said[-1:] or (False, True):
            oriented = dataclasses.replace(layout, in_first=in_first, flip=flip)
            outputs = _outputs(source, oriented)
            has_bias = "bias" not in source.tensors or source.size("bias") == outputs
            if self._has_outputs(oriented) and (has_bias or slice_of_stacked_bias(source, outputs)):
                return oriented
        raise UnfitLayoutError("Its bias or its parts do not have the size of its outputs.")

    def _parts(self, role: str, layout: Layout) -> LeafParts:
        """Fills one leaf: first by the named layouts and any join, and then by the patterns."""
        leaf, filled = self.target.layer.leaves[role], self.target.fused_slice
        take, shape, axis = self._named_transforms(role, layout)
        if filled and len(filled) != shape[axis]:
            raise UnfitLayoutError(f"It has {shape[axis]} outputs, and its part {len(filled)}.")
        whole = self._joined(shape, axis)
        chain = self.chains.get(role, [])
        steps = self._pattern_transforms(chain, whole, leaf.shape)
        rotary = self._last_entry(ROTARY)
        # Rotary pairs are reordered first, which is the same unless a pattern moves the outputs.
        is_late = chain and rotary and rotary[-1].entry == chain[0].entry and rotary[-1] > chain[0]
        if is_late and not keeps_order(steps, whole, axis):
            raise UnfitLayoutError(f"Put {rotary[-1]} before the pattern that moves outputs.")
        if role == "bias" and not chain:
            self._check_bias_needs_no_pattern(layout)
        into: list[Transform] = []
        if filled:
            before, after = math.prod(whole[:axis]), whole[axis + 1 :]
            into = [*inverted(steps, whole), *filled.transforms(before, whole[axis], after)]
        else:
            take += [Reshape(shape), *steps] if take else steps
        return {leaf: [Part(self.source.layer.tensors[role], simplified(take), simplified(into))]}

    def _joined(self, shape: Shape, axis: int) -> Shape:
        outputs = self.target.outputs if self.target.fused_slice else None
        return (*shape[:axis], outputs, *shape[axis + 1 :]) if outputs else shape

    def _named_transforms(self, role: str, layout: Layout) -> tuple[list[Transform], Shape, int]:
        """Returns the transforms before the patterns, the shape after, and the axis of outputs."""
        source = self.source.layer
        shape, take = source.shape(role), list[Transform]()
        if not shape:
            return take, shape, 0
        is_kernel = role == "weight" and source.kind != "norm" and len(shape) > 1
        outputs, axis = _outputs(source, layout), int(is_kernel and layout.in_first)
        if role == "bias" and source.kind == "kernel" and shape != (outputs,):
            third = slice_of_stacked_bias(source, outputs)
            if third is None and math.prod(shape) != outputs:
                raise UnfitLayoutError("Its bias does not have the size of its outputs.")
            take, shape = [third or Reshape((outputs,))], (outputs,)
        used = len(layout.source_slice) if layout.source_slice else shape[axis]
        inputs = shape[1 - axis] if is_kernel else layout.flatten
        if used % (layout.unflatten or 1) or inputs % (layout.flatten or 1):
            raise UnfitLayoutError("Its features do not divide into these channels.")
        take += layout.feature_transforms(shape) if is_kernel else layout.output_transforms(shape)
        if axis:
            take.append(Transpose((1, 0, *range(2, len(shape)))))
        return take, (*shape[:axis], used, *shape[axis + 1 :]), axis

    def _pattern_transforms(
        self, chain: Sequence[GivenLayout], start: Shape, end: Shape
    ) -> Transforms:
        texts = [given.argument for given in chain]
        if not texts:
            if math.prod(start) != math.prod(end):
                raise UnfitLayoutError(f"A tensor of {list(start)} cannot fill {list(end)}.")
            return ()
        try:
            return pattern_transforms(texts, start, end)
        except PatternError as error:
            raise UnfitLayoutError(f"It must take {list(start)} to {list(end)}. {error}.") from None

    def _check_bias_needs_no_pattern(self, layout: Layout) -> None:
        """Raises if the weight's patterns may reorder the outputs, and leave the bias behind."""
        _, shape, axis = self._named_transforms("weight", layout)
        whole = self._joined(shape, axis)
        steps = self._pattern_transforms(self.chains["weight"], whole, self.target.layer.shape())
        if not keeps_order(steps, whole, axis):
            raise UnfitLayoutError(
                "It reorders the outputs, so add a pattern for the bias, as in "
                "['(h d) e -> d e h', '(h d) -> d h']."
            )


def _outputs(source: SourceLayer, layout: Layout) -> int:
    shape = source.shape(next(iter(source.tensors)))
    return shape[layout.in_first] if shape else 1
