"""What a live module says of itself, in the same terms for PyTorch and Flax."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

Operation: TypeAlias = Literal["linear", "conv", "conv_transpose", "embedding"]

_SPELLINGS = {
    "epsilon": ("epsilon", "eps", "variance_epsilon"),
    "strides": ("strides", "stride"),
    "padding": ("padding",),
    "padding_mode": ("padding_mode",),
    "output_padding": ("output_padding",),
    "kernel_size": ("kernel_size",),
    "kernel_dilation": ("kernel_dilation", "dilation"),
    "feature_group_count": ("feature_group_count", "groups"),
    "num_groups": ("num_groups",),
    "momentum": ("momentum",),
    "transpose_kernel": ("transpose_kernel",),
    "num_heads": ("num_heads", "n_heads", "n_head", "nhead", "heads", "num_attention_heads"),
}


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    """The stock operation that a module performs, if any, and its attributes by Flax's names."""

    operation: Operation | None = None
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(module: Any, stock: Mapping[Any, Operation]) -> "LayerConfig":
        own = vars(module)
        attributes = {
            name: own[spelling]
            for name, spellings in _SPELLINGS.items()
            for spelling in reversed(spellings)
            if spelling in own and _is_plain(own[spelling])
        }
        operations = [operation for cls, operation in stock.items() if isinstance(module, cls)]
        return LayerConfig(operations[0] if operations else None, attributes)

    def within(self, parent: "LayerConfig | None") -> "LayerConfig":
        """A projection's head count is an attribute of the attention module around it."""
        heads = parent.attributes.get("num_heads") if parent else None
        if not isinstance(heads, int):
            return self
        return LayerConfig(self.operation, {"num_heads": heads, **self.attributes})


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)
