"""Lists the kinds of layer, and passes each question about a layer to its kind."""

import re
from collections.abc import Iterable, Mapping

from jaxckpt._models.layers import LayerConfig
from jaxckpt._models.model import Place
from jaxckpt._models.weights import WeightLeaf
from jaxckpt.convert._layers.attention import Attention
from jaxckpt.convert._layers.elementwise import Elementwise
from jaxckpt.convert._layers.kernel import Kernel
from jaxckpt.convert._layers.layer_kind import LayerKind, LayerMatch
from jaxckpt.convert._layers.recurrent import Recurrent
from jaxckpt.convert._layers.source import SourceLayer, SourceModule
from jaxckpt.convert._layers.target import TargetLayer, take_standard_layers, target_modules
from jaxckpt.convert._transforms.layout import Layout

# The first kind that handles a pair of layers decides. `Elementwise` handles every pair.
_KINDS = (Recurrent(), Attention(), Kernel(), Elementwise())

_DEFAULT_LAYOUT = Layout()
_REPARAMETRISED = re.compile(r"\bweight_orig$|\bparametrizations\.\w+\.original$")


def source_layers(modules: Iterable[SourceModule]) -> list[SourceLayer]:
    """Returns the layers that the tensors of `modules` make up, in the modules' order."""
    layers: list[SourceLayer] = []
    for module in modules:
        for kind in _KINDS:
            layers += kind.take_source_layers(module)
        layers += module.take_standard_layers()
    return layers


def target_layers(
    leaves: Iterable[WeightLeaf],
    configs: Mapping[Place, LayerConfig],
    sources: Iterable[SourceLayer],
) -> list[TargetLayer]:
    """Returns the layers that `leaves` make up, in a model that `sources` are to fill."""
    source_kinds = {source.kind for source in sources}
    layers: list[TargetLayer] = []
    for modules in target_modules(leaves):
        for kind in _KINDS:
            layers += kind.take_target_layers(modules, source_kinds)
        for place, ungrouped in modules.items():
            parent = configs.get(place[:-1]) if place else None
            config = configs.get(place, LayerConfig()).within(parent)
            layers += take_standard_layers(place, ungrouped, config)
    return layers


def layer_matches(
    source: SourceLayer,
    target: TargetLayer,
    given: Layout = _DEFAULT_LAYOUT,
    *,
    loose: bool = False,
) -> list[LayerMatch]:
    """Returns every way to fill `target` from `source` that the shapes allow, the most usual first.

    Args:
        given: The parts of the layout that shapes cannot show: fused slices and flattening.
        loose: Whether to include matches that only a run can confirm, such as a convolution over
            patches that fills a dense layer over the patches' pixels.
    """
    if next(iter(source.nodes.values())).is_inexact != target.main_leaf.node.is_inexact:
        return []
    if _REPARAMETRISED.search(source.name):
        return []
    return list(_kind_for(source, target).matches(source, target, given, loose))


def refusal(source: SourceLayer, target: TargetLayer) -> str | None:
    """Returns why no layer like `target` can hold `source`, or None if there is no such reason."""
    has_weights = "weight" in source.tensors and "weight" in target.leaves
    if has_weights and _REPARAMETRISED.search(source.name) and source.size() == target.size():
        return (
            "the input of spectral_norm, pruning or another parametrization, and not the weight "
            "that the layer uses. Remove the wrapper in PyTorch first"
        )
    return _kind_for(source, target).refusal(source, target)


def _kind_for(source: SourceLayer, target: TargetLayer) -> LayerKind:
    return next(kind for kind in _KINDS if kind.handles(source, target))
