"""Turns LoRA factors into the tensors and the config of a PEFT adapter."""

from typing import Any, NamedTuple

import numpy as np

from jaxckpt._errors import ConversionError
from jaxckpt._tree.dtypes import HostArray
from jaxckpt.convert._export.leaves import ExportedLeaves
from jaxckpt.convert._export.tensors import TensorMaker
from jaxckpt.convert._plan.plan import Plan
from jaxckpt.convert._transforms.parts import Part
from jaxckpt.convert._transforms.views import view, write


class _TorchFactors(NamedTuple):
    """An update `b @ a` to a layer's `(out, in)` matrix.

    Attributes:
        is_in_out: Whether the layer stores the transpose of that matrix, as GPT-2's layers do.
    """

    a: HostArray
    b: HostArray
    is_in_out: bool


def peft_adapter(
    plan: Plan, leaves: ExportedLeaves, maker: TensorMaker, base_model: str | None
) -> tuple[dict[str, HostArray], dict[str, Any]]:
    """Returns the adapter's tensors by name, and its config."""
    layers: dict[str, list[_TorchFactors]] = {}
    for tensor, parts in maker.parts.items():
        if any(name in leaves.lora for name, _ in parts):
            _check_is_adaptable(plan, tensor, parts)
            module = tensor.removesuffix(".weight")
            layers[module] = [
                _torch_factors(plan, leaves, tensor, name, part)
                for name, part in parts
                if name in leaves.lora
            ]
    if not layers:
        raise ConversionError(
            'lora="adapter" needs nnx.LoRALinear or nnx.LoRA layers, and the weights have none.'
        )
    # A layer that is fused in PyTorch gets the ranks of all its parts. Lower ranks are padded with
    # zeros, so that one `r` and one scale of 1 hold for every layer.
    rank = max(sum(len(each.a) for each in factors) for factors in layers.values())
    tensors = {}
    for module, factors in layers.items():
        a = np.concatenate([each.a for each in factors])
        b = np.concatenate([each.b for each in factors], axis=1)
        tensors[f"base_model.model.{module}.lora_A.weight"] = _padded(a, rank)
        tensors[f"base_model.model.{module}.lora_B.weight"] = _padded(b.T, rank).T.copy()
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base_model,
        "r": rank,
        "lora_alpha": rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": all(factors[0].is_in_out for factors in layers.values()),
        "target_modules": sorted(layers),
        "inference_mode": True,
    }
    return tensors, config


def _check_is_adaptable(plan: Plan, tensor: str, parts: list[tuple[str, Part]]) -> None:
    is_matrix = tensor.endswith(".weight") and len(plan.shape_of(tensor)) == 2
    is_used_twice = len({part.take for _, part in parts}) < len(parts)
    if not is_matrix or tensor in plan.folded or is_used_twice:
        raise _not_adaptable(tensor)


def _not_adaptable(tensor: str) -> ConversionError:
    return ConversionError(
        f"A PEFT adapter cannot hold the LoRA update to {tensor}, because that is not simply the "
        'weight of one named linear layer. Pass lora="merge".'
    )


def _torch_factors(
    plan: Plan, leaves: ExportedLeaves, tensor: str, kernel: str, part: Part
) -> _TorchFactors:
    """Rearranges a kernel's factors in the way that `part` rearranges its rows and columns."""
    a, b = (leaves.stored(name) for name in leaves.lora[kernel])
    shape, stack = plan.recipes[kernel].shape, a.shape[:-2]
    a, b = a.reshape(-1, *a.shape[-2:]), b.reshape(-1, *b.shape[-2:])

    def in_tensor(positions: HostArray) -> HostArray:
        """Says where each element of the tensor is along one axis of the kernel, or gives -1."""
        result = np.full(plan.shape_of(tensor), -1, np.int32)
        write(result, part.take, view(np.broadcast_to(positions, shape), part.into))
        return result

    layer = in_tensor(np.arange(len(a), dtype=np.int32).reshape(*stack, 1, 1))
    is_filled = layer >= 0
    block = np.ix_(is_filled.any(1), is_filled.any(0))
    inputs = in_tensor(np.arange(shape[-2], dtype=np.int32)[:, None])[block]
    outputs = in_tensor(np.arange(shape[-1], dtype=np.int32))[block]
    index = layer.max()
    for is_in_out in (False, True) if (layer[block] == index).all() else ():
        order = slice(None, None, -1 if is_in_out else 1)
        by_input, by_output = (inputs.T, outputs.T) if is_in_out else (inputs, outputs)
        if (by_input == by_input[:1]).all() and (by_output == by_output[:, :1]).all():
            (rows, columns), (height, width) = block[order], layer.shape[order]
            torch_a = np.zeros((a.shape[-1], width), a.dtype)
            torch_b = np.zeros((height, a.shape[-1]), b.dtype)
            torch_a[:, columns.ravel()] = a[index][by_input[0]].T
            torch_b[rows.ravel()] = b[index].T[by_output[:, 0]]
            return _TorchFactors(torch_a, torch_b, is_in_out)
    raise _not_adaptable(tensor)


def _padded(matrix: HostArray, rows: int) -> HostArray:
    return np.concatenate([matrix, np.zeros((rows - len(matrix), matrix.shape[1]), matrix.dtype)])
