"""Groups the target's leaves into layers."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Literal

from jaxckpt._models.layers import LayerConfig
from jaxckpt._models.model import Place, Shape
from jaxckpt._models.weights import WeightLeaf
from jaxckpt._tree.nodes import type_name
from jaxckpt.convert._layers.source import ROLES, layer_kind

# The children of each recurrent cell, and the role of each: input or hidden, then its gate.
_LSTM = {f"{side}{gate}": f"{side}{gate}" for side in "ih" for gate in "ifgo"}
_CELLS = (
    _LSTM,
    {"if_" if name == "if" else name: role for name, role in _LSTM.items()},
    {f"{side}{gate}": f"{side}{gate}" for side in "ih" for gate in "rzn"},
    {"i": "i", "h": "h"},
    {"dense_i": "i", "dense_h": "h"},
)
_HAIKU_RNN = {"linear": "i", "linear_1": "h"}
_HAIKU_GRU = {"w_i", "w_h", "b"}
_HAIKU_AVERAGES = {"mean_ema": "mean", "var_ema": "var"}


@dataclasses.dataclass(frozen=True, eq=False)
class TargetLayer:
    """Leaves that act together.

    Attributes:
        place: The path of the module that holds them.
        kind: A `"bare"` layer is any one leaf, in the role of a weight.
        leaves: The leaf in each role.
    """

    place: Place
    kind: Literal["kernel", "embedding", "norm", "recurrent", "bare"]
    leaves: dict[str, WeightLeaf]
    facts: LayerConfig

    @property
    def first(self) -> WeightLeaf:
        return self.leaves.get("weight") or next(iter(self.leaves.values()))

    @property
    def parts(self) -> Place:
        return self.first.parts if self.kind == "bare" else self.place

    @property
    def name(self) -> str:
        return ("/".join(self.parts) or "(root)") + "".join(f"[{i}]" for i in self.first.index)

    def shape(self, role: str = "weight") -> Shape:
        return self.leaves[role].shape

    def size(self, role: str = "weight") -> int:
        return math.prod(self.shape(role))

    def summary(self) -> str:
        return type_name(dataclasses.replace(self.first.node, shape=self.first.shape))

    def singles(self) -> list["TargetLayer"]:
        """Returns each of its leaves as a bare layer."""
        return [_bare(leaf) for leaf in dict.fromkeys([self.first, *self.leaves.values()])]


def _bare(leaf: WeightLeaf) -> TargetLayer:
    return TargetLayer(leaf.parts[:-1], "bare", {"weight": leaf}, LayerConfig())


def target_layers(
    leaves: Iterable[WeightLeaf], facts: Mapping[Place, LayerConfig], *, cells: bool
) -> list[TargetLayer]:
    """Returns the layers that `leaves` make up. Only with `cells` are recurrent ones looked for."""
    stacks: dict[tuple[int, ...], dict[Place, dict[str, WeightLeaf]]] = {}
    for leaf in leaves:
        modules = stacks.setdefault(leaf.index, {})
        group = modules.setdefault(leaf.parts[:-1], {})
        # Two collections may use one name.
        group[leaf.name if leaf.parts[-1] in group else leaf.parts[-1]] = leaf
    layers = []
    for modules in stacks.values():
        _gather_helpers(modules)
        if cells:
            layers += _take_cells(modules)
        for place, group in modules.items():
            own = facts.get(place, LayerConfig()).within(facts.get(place[:-1]) if place else None)
            layers += _take_standard(place, group, own)
            layers += map(_bare, group.values())
    return layers


def _gather_helpers(modules: dict[Place, dict[str, WeightLeaf]]) -> None:
    """Moves Haiku's moving averages, and the scale of a `WeightNorm`, to the layer they serve."""
    for place, group in list(modules.items()):
        if place and place[-1] in _HAIKU_AVERAGES and "average" in group:
            role, home = _HAIKU_AVERAGES[place[-1]], modules.setdefault(place[:-1], {})
            home[role] = group.pop("average")
            home.update({f"{role}:{name}": group.pop(name) for name in list(group)})
        for name, homes in _wrapped_layers(place).items():
            for wrapped in (modules.get(home, {}) for home in homes):
                if name in group and "kernel" in wrapped:
                    wrapped["weight:gain"] = group.pop(name)


def _wrapped_layers(place: Place) -> dict[str, list[Place]]:
    if place[-1:] == ("scales",):
        return {str(("kernel",)): [(*place[:-1], "layer_instance")]}
    # Linen's is `<wrapper>/<layer>/kernel/scale`, with the layer in the wrapper or beside it.
    if len(place) >= 2 and place[-1] == "kernel":
        return {"scale": [place[:-1], (*place[:-3], place[-2])]}
    return {}


def _take_cells(modules: dict[Place, dict[str, WeightLeaf]]) -> list[TargetLayer]:
    children: dict[Place, set[str]] = {}
    cells = []
    for place, group in modules.items():
        if place and group:
            children.setdefault(place[:-1], set()).add(place[-1])
        if group.keys() == _HAIKU_GRU:
            cells.append(TargetLayer(place, "recurrent", dict(group), LayerConfig()))
            group.clear()
    for place, names in children.items():
        is_rnn = bool(place) and "rnn" in place[-1].lower()
        for roles in (*_CELLS, *[_HAIKU_RNN] * is_rnn):
            if names == roles.keys():
                leaves = {
                    f"{role}:{ROLES[last]}": modules[*place, name].pop(last)
                    for name, role in roles.items()
                    for last in sorted(modules[*place, name], reverse=True)
                    if last in ROLES
                }
                cells += [TargetLayer(place, "recurrent", leaves, LayerConfig())] * bool(leaves)
    return cells


def _take_standard(
    place: Place, group: dict[str, WeightLeaf], facts: LayerConfig
) -> list[TargetLayer]:
    names: dict[str, str] = {}
    for name in sorted(group, key=lambda name: -len(group[name].shape)):
        if name in ROLES or ":" in name:
            names.setdefault(ROLES.get(name, name), name)
    found = layer_kind({role: group[name].shape for role, name in names.items()})
    if found is None:
        return []
    kinds: dict[str, Literal["kernel", "embedding", "norm"]] = {
        "embedding": "embedding",
        "embeddings": "embedding",
        "scale": "norm",
        "gamma": "norm",
    }
    kind = kinds.get(names.get("weight", ""), found)
    wanted = {"kernel": ("weight", "bias"), "embedding": ("weight",)}.get(kind)
    leaves = {
        role: group.pop(name)
        for role, name in names.items()
        if wanted is None or role.partition(":")[0] in wanted
    }
    return [TargetLayer(place, kind, leaves, facts)]
