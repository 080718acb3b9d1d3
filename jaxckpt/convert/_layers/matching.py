"""What matching has found so far."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from jaxckpt._models.weights import ModelWeights, WeightLeaf
from jaxckpt.convert._layers.layout import LayerMatch
from jaxckpt.convert._layers.rules import ConversionRules
from jaxckpt.convert._layers.source import SourceLayer, source_layers
from jaxckpt.convert._layers.target import TargetLayer
from jaxckpt.convert._sources.constants import recognise_constant
from jaxckpt.convert._sources.tensors import SourceTensors


@dataclasses.dataclass
class Matching:
    """The two sides, and the links between their layers.

    Attributes:
        misfits: Layers that belong together, but whose shapes or kinds do not fit.
        constants: Tensors that are no weights: what each is, and how to make it again.
        advice: What might settle the leftovers.
    """

    tensors: SourceTensors
    target: ModelWeights
    rules: ConversionRules
    matches: list[LayerMatch] = dataclasses.field(default_factory=list)
    misfits: dict[TargetLayer, SourceLayer] = dataclasses.field(default_factory=dict)
    constants: dict[str, tuple[str, dict[str, Any]]] = dataclasses.field(default_factory=dict)
    assumptions: list[str] = dataclasses.field(default_factory=list)
    advice: list[str] = dataclasses.field(default_factory=list)

    def leaves(self) -> list[WeightLeaf]:
        return [leaf for leaf in self.target.leaves.values() if leaf.purpose != "random"]

    def source_layers(self, names: Iterable[str]) -> list[SourceLayer]:
        # A target that spells out weight_norm for itself takes the two tensors as they are.
        fold = not any(leaf.parts[-1] in ("weight_g", "kernel_g", "g") for leaf in self.leaves())
        return source_layers(self.tensors, names, self.rules, fold=fold)

    def set_constants_aside(self) -> list[str]:
        """Returns the tensors to match. A mask or a counter is one only if a leaf has its name."""
        named = {leaf.parts[-1] for leaf in self.leaves() if leaf.purpose == "other"}
        for name in self.tensors.nodes:
            is_wanted = name.rpartition(".")[2] in named
            if not is_wanted and (found := recognise_constant(self.tensors, name)):
                self.constants[name] = found
        return [name for name in self.tensors.nodes if name not in self.constants]
