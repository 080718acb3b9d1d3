"""The input projections that `torch.nn.MultiheadAttention` holds as its own tensors."""

import dataclasses
import re
from collections.abc import Iterator

from jaxckpt._models.layers import LayerConfig
from jaxckpt.convert._layers.layer_kind import LayerKind
from jaxckpt.convert._layers.source import RenameRule, SourceLayer, SourceModule
from jaxckpt.convert._transforms.views import Slice

_TENSOR_NAME = re.compile(r"(in_proj|[qkv]_proj)_(weight|bias)")


class Attention(LayerKind):
    """Finds the projections, stacked or separate. Each is then converted as a kernel."""

    def take_source_layers(self, module: SourceModule) -> Iterator[SourceLayer]:
        stacked_bias = module.ungrouped.get("in_proj_bias")
        for last in list(module.ungrouped):
            found = _TENSOR_NAME.fullmatch(last)
            if not found or found[2] != "weight" or len(module.shape(last)) != 2:
                continue
            projection, roles = found[1], {"weight": module.ungrouped.pop(last)}
            if stacked_bias is not None:
                roles["bias"] = stacked_bias
                module.ungrouped.pop("in_proj_bias", None)
            rule = RenameRule(f"{module.name_pattern()}{projection}_", "/")
            layer = module.layer(projection, "kernel", roles, rule)
            config = LayerConfig("linear", layer.config.attributes)
            yield dataclasses.replace(layer, config=config, is_packed_qkv=projection == "in_proj")


def slice_of_stacked_bias(source: SourceLayer, outputs: int) -> Slice | None:
    """Selects a projection's bias. The three biases are stacked even if the weights are not."""
    letter = source.tensors["weight"].rpartition(".")[2].removesuffix("_proj_weight")
    if letter not in ("q", "k", "v") or source.size("bias") != 3 * outputs:
        return None
    start = "qkv".index(letter) * outputs
    return Slice(0, start, start + outputs)
