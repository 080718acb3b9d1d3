"""The layers of the PyTorch model."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxckpt._errors import CheckpointError
from jaxckpt._loading.rules import NameRules
from jaxckpt._models.layers import LayerConfig
from jaxckpt._tree.nodes import Array, type_name
from jaxckpt._tree.shards import Shape
from jaxckpt.convert._layers.roles import ROLES, kind_from_shapes
from jaxckpt.convert._sources.tensors import SourceTensors
from jaxckpt.convert._transforms.weight_norm import FoldedWeights


class RenameRule(NamedTuple):
    """How to rename one layer, for the `rename=` entry that an error suggests.

    Attributes:
        pattern: A regex that matches the layer's part of its tensors' names.
        suffix: What must follow the layer's new name in the replacement.
    """

    pattern: str
    suffix: str


@dataclasses.dataclass(frozen=True, eq=False)
class SourceLayer:
    """The tensors of one PyTorch layer.

    Attributes:
        name: The name to match, after `rename`.
        torch_name: The name before `rename`.
        module: The name of the module that holds the tensors.
        kind: "kernel", "norm", the name of another `LayerKind`, or "bare" for a single tensor that
            belongs to no known layer. A bare tensor has the role "weight".
        tensors: The name of the tensor in each role.
        nodes: The shape and dtype of the tensor in each role.
        folded: The source's weights that are computed from several stored tensors.
        is_packed_qkv: Whether this is the stacked input projection of a `MultiheadAttention`.
    """

    name: str
    torch_name: str
    module: str
    kind: str
    tensors: dict[str, str]
    nodes: dict[str, Array]
    config: LayerConfig
    rename_rule: RenameRule
    folded: FoldedWeights
    is_packed_qkv: bool = False

    def shape(self, role: str = "weight") -> Shape:
        return self.nodes[role].shape

    def size(self, role: str = "weight") -> int:
        return math.prod(self.shape(role))

    def stored(self) -> list[str]:
        """Returns the names under which the source stores this layer's tensors."""
        return [name for tensor in self.tensors.values() for name in self.folded.stored(tensor)]

    def summary(self) -> str:
        return type_name(next(iter(self.nodes.values())))

    def as_bare_layers(self) -> list["SourceLayer"]:
        """Returns a bare layer for each tensor."""
        if len(self.tensors) == 1:
            return [self]
        bare = functools.partial(dataclasses.replace, self, kind="bare")
        return [
            bare(tensors={"weight": name}, nodes={"weight": self.nodes[role]})
            for role, name in self.tensors.items()
        ]


@dataclasses.dataclass
class SourceModule:
    """The tensors directly within one PyTorch module, while they are being grouped into layers.

    Attributes:
        torch_name: The module's name before `rename`.
        name: The module's name after `rename`.
        ungrouped: The full name of each tensor that no layer has taken, by its last name.
    """

    tensors: SourceTensors
    torch_name: str
    name: str
    ungrouped: dict[str, str]

    def shape(self, last_name: str) -> Shape:
        return self.tensors.node(self.ungrouped[last_name]).shape

    def name_pattern(self) -> str:
        """Returns a regex for the module's part of a tensor's name."""
        return "^" + re.escape(f"{self.name}." if self.name else "")

    def layer(self, inner: str, kind: str, roles: dict[str, str], rule: RenameRule) -> SourceLayer:
        """Returns a layer of these tensors. `inner` is empty if the layer is the whole module."""
        config = self.tensors.layer_configs.get(self.torch_name, LayerConfig())
        if self.torch_name and not inner:
            parent = self.torch_name.rpartition(".")[0]
            config = config.within(self.tensors.layer_configs.get(parent))
        return SourceLayer(
            dotted(self.name, inner),
            dotted(self.torch_name, inner),
            self.torch_name,
            kind,
            roles,
            {role: self.tensors.node(name) for role, name in roles.items()},
            config,
            rule,
            self.tensors.folded,
        )

    def take_standard_layers(self) -> Iterator[SourceLayer]:
        """Yields the kernel or norm that the names show, and a bare layer for each other tensor."""
        roles: dict[str, str] = {}
        for last in sorted(self.ungrouped, key=lambda last: -len(self.shape(last))):
            if last in ROLES:
                roles.setdefault(ROLES[last], last)
        kind = kind_from_shapes({role: self.shape(last) for role, last in roles.items()})
        config = self.tensors.layer_configs.get(self.torch_name, LayerConfig())
        if config.operation and "weight" in roles:
            kind = "kernel"
        if kind is not None:
            wanted = ("weight", "bias") if kind == "kernel" else ("weight", "bias", "mean", "var")
            lasts = {role: roles[role] for role in wanted if role in roles}
            ends = "|".join(map(re.escape, lasts.values()))
            rule = RenameRule(self.name_pattern() if self.name else f"^(?=({ends})$)", "/")
            taken = {role: self.ungrouped.pop(last) for role, last in lasts.items()}
            yield self.layer("", kind, taken, rule)
        for last, name in self.ungrouped.items():
            rule = RenameRule(f"^{re.escape(dotted(self.name, last))}$", "")
            layer = self.layer(last, "bare", {"weight": name}, rule)
            yield dataclasses.replace(layer, torch_name=name)


def source_modules(
    tensors: SourceTensors, names: Iterable[str], rules: NameRules
) -> list[SourceModule]:
    """Groups the named tensors by module, in their order."""
    weight_of = {stored: name for name, norm in tensors.folded.items() for stored in norm}
    groups: dict[tuple[str, str], dict[str, str]] = {}
    for name in dict.fromkeys(weight_of.get(name, name) for name in names):
        renamed = rules.renamed(name)
        cut = max(renamed.rfind("."), renamed.rfind("/"))
        module, last = renamed[: max(cut, 0)], renamed[cut + 1 :]
        group = groups.setdefault((name.rpartition(".")[0], module), {})
        if group.setdefault(last, name) != name:
            raise CheckpointError(f"rename gives {group[last]} and {name} the same name.")
    return [SourceModule(tensors, *both, group) for both, group in groups.items()]


def dotted(*parts: str) -> str:
    return ".".join(part for part in parts if part)
