"""Groups PyTorch's tensors into layers."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator
from typing import Literal

from jaxckpt._errors import CheckpointError
from jaxckpt._models.layers import LayerConfig
from jaxckpt._models.model import Shape
from jaxckpt._tree.nodes import Array, type_name
from jaxckpt.convert._layers.rules import ConversionRules
from jaxckpt.convert._sources.tensors import SourceTensors
from jaxckpt.convert._transforms.weight_norm import folded_weights

ROLES = {
    **dict.fromkeys(("weight", "kernel", "w", "embedding", "embeddings"), "weight"),
    **dict.fromkeys(("scale", "gamma"), "weight"),
    **dict.fromkeys(("bias", "b", "offset", "beta"), "bias"),
    **dict.fromkeys(("running_mean", "mean"), "mean"),
    **dict.fromkeys(("running_var", "var"), "var"),
}
"""What a tensor or a leaf is to its layer, by its last name."""

_RECURRENT = re.compile(r"((?:weight|bias)_(?:ih|hh|hr))(_l\d+)?(_reverse)?")
_ATTENTION = re.compile(r"(in_proj|[qkv]_proj)_(weight|bias)")


@dataclasses.dataclass(frozen=True, eq=False)
class SourceLayer:
    """Tensors that act together.

    Attributes:
        name: The name to match, after `rename`.
        origin: The name that PyTorch has for it.
        module: The name of the module that holds it.
        kind: A `"bare"` layer is any one tensor, in the role of a weight.
        tensors: The name of the tensor in each role.
        gain: Under `weight_norm`, the two tensors that its weight is folded from.
        rule: A regex for the start of its tensors' names, and what follows a new name for that.
        packed: Whether it is PyTorch's own stack of a query, a key and a value projection.
    """

    name: str
    origin: str
    module: str
    kind: Literal["kernel", "norm", "recurrent", "bare"]
    tensors: dict[str, str]
    nodes: dict[str, Array]
    facts: LayerConfig
    rule: tuple[str, str]
    gain: tuple[str, str] | None = None
    packed: bool = False

    def shape(self, role: str = "weight") -> Shape:
        return self.nodes[role].shape

    def size(self, role: str = "weight") -> int:
        return math.prod(self.shape(role))

    def stored(self) -> list[str]:
        """Returns the names of its tensors in the source."""
        names = [name for role, name in self.tensors.items() if role != "weight" or not self.gain]
        return [*(self.gain or ()), *names]

    def summary(self) -> str:
        return type_name(next(iter(self.nodes.values())))

    def singles(self) -> list["SourceLayer"]:
        """Returns each of its tensors as a bare layer."""
        if len(self.tensors) == 1:
            return [self]
        return [
            dataclasses.replace(
                self,
                kind="bare",
                tensors={"weight": name},
                nodes={"weight": self.nodes[role]},
                gain=self.gain if role == "weight" else None,
            )
            for role, name in self.tensors.items()
        ]


def source_layers(
    tensors: SourceTensors, names: Iterable[str], rules: ConversionRules, *, fold: bool
) -> list[SourceLayer]:
    """Returns the layers that the named tensors make up, in their order."""
    folded = folded_weights(tensors.nodes) if fold else {}
    whole = {half: name for name, halves in folded.items() for half in halves}
    groups: dict[tuple[str, str], dict[str, str]] = {}
    for name in dict.fromkeys(whole.get(name, name) for name in names):
        prefix, last = _split(rules.renamed(name))
        group = groups.setdefault((name.rpartition(".")[0], prefix), {})
        if group.setdefault(last, name) != name:
            raise CheckpointError(f"rename gives {group[last]} and {name} the same name.")
    return [
        layer
        for (module, prefix), group in groups.items()
        for layer in _Module(tensors, folded, module, prefix, group).layers()
    ]


def _split(name: str) -> tuple[str, str]:
    cut = max(name.rfind("."), name.rfind("/"))
    return name[: max(cut, 0)], name[cut + 1 :]


def _joined(*parts: str) -> str:
    return ".".join(part for part in parts if part)


@dataclasses.dataclass
class _Module:
    """The tensors directly within one module, by their last names after `rename`."""

    tensors: SourceTensors
    folded: dict[str, tuple[str, str]]
    module: str
    prefix: str
    group: dict[str, str]

    def layers(self) -> Iterator[SourceLayer]:
        yield from self._recurrent()
        yield from self._attention()
        yield from self._standard()
        for last, name in self.group.items():
            rule = (f"^{re.escape(_joined(self.prefix, last))}$", "")
            layer = self._layer(last, "bare", {"weight": name}, rule)
            yield dataclasses.replace(layer, origin=name)

    def _node(self, name: str) -> Array:
        return self.tensors.nodes[self.folded.get(name, (name,))[-1]]

    def _layer(
        self,
        inner: str,
        kind: Literal["kernel", "norm", "recurrent", "bare"],
        roles: dict[str, str],
        rule: tuple[str, str],
    ) -> SourceLayer:
        facts = self.tensors.facts.get(self.module, LayerConfig())
        parent = self.tensors.facts.get(self.module.rpartition(".")[0])
        return SourceLayer(
            _joined(self.prefix, inner),
            _joined(self.module, inner),
            self.module,
            kind,
            roles,
            {role: self._node(name) for role, name in roles.items()},
            facts if inner or not self.module else facts.within(parent),
            rule,
            self.folded.get(roles.get("weight", "")),
        )

    def _start(self) -> str:
        return "^" + re.escape(f"{self.prefix}." if self.prefix else "")

    def _recurrent(self) -> Iterator[SourceLayer]:
        cells: dict[tuple[str, str], dict[str, str]] = {}
        for last in self.group:
            if match := _RECURRENT.fullmatch(last):
                cells.setdefault((match[2] or "", match[3] or ""), {})[match[1]] = last
        levels, directions = ({cell[axis] for cell in cells} for axis in (0, 1))
        for (level, reverse), lasts in cells.items():
            weights = [lasts.get(role) for role in ("weight_ih", "weight_hh")]
            if not all(last and len(self._node(self.group[last]).shape) == 2 for last in weights):
                continue
            inner = _joined(
                level.removeprefix("_l") if len(levels) > 1 else "",
                ("backward" if reverse else "forward") if len(directions) > 1 else "",
            )
            roles = {role: self.group.pop(lasts[role]) for role in sorted(lasts, reverse=True)}
            rule = (rf"{self._start()}(?P<role>[a-z]+_[a-z]+){level}{reverse}$", r"/\g<role>")
            yield self._layer(inner, "recurrent", roles, rule)

    def _attention(self) -> Iterator[SourceLayer]:
        """`MultiheadAttention` holds its first projections itself, stacked or apart."""
        found = {m.groups(): last for last in self.group if (m := _ATTENTION.fullmatch(last))}
        names = {key: self.group[last] for key, last in found.items()}
        for (inner, role), name in names.items():
            if role == "weight" and len(self._node(name).shape) == 2:
                bias = {"bias": names["in_proj", "bias"]} if ("in_proj", "bias") in names else {}
                rule = (f"{self._start()}{inner}_", "/")
                layer = self._layer(inner, "kernel", {"weight": name, **bias}, rule)
                facts = LayerConfig("linear", layer.facts.attributes)
                yield dataclasses.replace(layer, facts=facts, packed=inner == "in_proj")
                self.group.pop(found[inner, role])
                self.group.pop(found.get(("in_proj", "bias"), ""), None)

    def _standard(self) -> Iterator[SourceLayer]:
        roles: dict[str, str] = {}
        for last in sorted(self.group, key=lambda last: -len(self._node(self.group[last]).shape)):
            if last in ROLES:
                roles.setdefault(ROLES[last], last)
        shapes = {role: self._node(self.group[last]).shape for role, last in roles.items()}
        kind = layer_kind(shapes)
        if self.tensors.facts.get(self.module, LayerConfig()).operation and "weight" in shapes:
            kind = "kernel"
        if kind is None:
            return
        wanted = ("weight", "bias") if kind == "kernel" else ("weight", "bias", "mean", "var")
        lasts = {role: roles[role] for role in wanted if role in roles}
        ends = "|".join(map(re.escape, lasts.values()))
        rule = (self._start(), "/") if self.prefix else (f"^(?=({ends})$)", "/")
        yield self._layer("", kind, {r: self.group.pop(last) for r, last in lasts.items()}, rule)


def layer_kind(shapes: dict[str, Shape]) -> Literal["kernel", "norm"] | None:
    """Tells from the shape in each role what they make up, if anything."""
    if {"mean", "var"} <= shapes.keys():
        return "norm"
    if "weight" not in shapes:
        return None
    return (
        "norm" if len(shapes["weight"]) < 2 or shapes.get("bias") == shapes["weight"] else "kernel"
    )
