"""Flax Linen, whose weights are a dict of collections such as `params` and `batch_stats`."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax

from jaxckpt._models.layers import (
    CellLayout,
    KernelOrder,
    LayerConfig,
    LayerConventions,
    LeavesByModule,
    Operation,
    move_gain,
)
from jaxckpt._models.model import (
    COLLECTIONS,
    CallHook,
    Model,
    ModelInputs,
    Place,
    Purpose,
    is_instance,
)
from jaxckpt._tree.nodes import Branch, Path


def is_module(value: Any) -> bool:
    return is_instance(value, "flax.linen", "Module")


def is_box(node: Branch) -> bool:
    """Whether `node` is metadata around one array, such as `nn.Partitioned`."""
    return len(node.children) == 1 and hasattr(type(node.origin), "replace_boxed")


def recognise(value: Any) -> Model | None:
    if isinstance(value, Mapping) and any(isinstance(value.get(c), Mapping) for c in COLLECTIONS):
        return Model("variables", value)
    return None


def purpose(path: Path, box: Any) -> Purpose:
    return COLLECTIONS.get(path[0], "other")


def rebuild(tree: Any, graph: Any) -> Any:
    return tree


def split_for_training(weights: Any, trainable: Collection[Path]) -> tuple[Any, Any]:
    return weights.get("params", {}), {k: tree for k, tree in weights.items() if k != "params"}


def _regroup_weight_norms(modules: LeavesByModule) -> None:
    """`WeightNorm` stores its gain as `<wrapper>/<layer>/kernel/scale`."""
    for place, leaves in modules.items():
        if len(place) >= 2 and place[-1] == "kernel":
            inside_wrapper, beside_wrapper = place[:-1], (*place[:-3], place[-2])
            for layer in (inside_wrapper, beside_wrapper):
                move_gain(leaves, "scale", modules.get(layer, {}))


CONVENTIONS = LayerConventions(
    weight_kinds={"kernel": "kernel", "embedding": "embedding", "scale": "norm"},
    other_roles={"bias": "bias", "mean": "mean", "var": "var"},
    cells=(
        CellLayout.per_gate("ifgo"),
        CellLayout.per_gate("rzn"),
        CellLayout({"i": "i", "h": "h"}),
    ),
    regroup=_regroup_weight_norms,
    has_collections=True,
)

CONV_KERNELS = (
    KernelOrder(),
    KernelOrder(in_first=True, flip=True),
    KernelOrder(in_first=True, out_first=True),
)
"""The kernels of a convolution, a transposed one, and one with `transpose_kernel=True`."""

PRELU_SLOPE = "negative_slope"
"""The name of the one slope that a `PReLU` holds, in Linen and in NNX."""


def init(module: Any, inputs: ModelInputs) -> Any:
    """Returns a module's initial variables."""
    kwargs = {key: value for key, value in inputs.kwargs.items() if key not in ("rngs", "mutable")}
    return module.init(jax.random.key(0), *inputs.args, **kwargs)


@contextlib.contextmanager
def recording_layer_configs() -> Iterator[dict[Place, LayerConfig]]:
    """Yields a dict that receives the settings of every submodule that runs in the block."""
    from flax import linen

    standard: dict[Any, Operation] = {
        (linen.Dense, linen.DenseGeneral): "linear",
        linen.Embed: "embedding",
        linen.Conv: "conv",
        linen.ConvTranspose: "conv_transpose",
    }
    configs: dict[Place, LayerConfig] = {}

    def record(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        result = method(*args, **kwargs)
        if context.module.scope is not None:
            config = LayerConfig.of(context.module, standard, [*args, *kwargs.values()])
            # `setup` runs first, and does not see an equation that is passed with the call.
            if configs.setdefault(context.module.path, config).equation is None and config.equation:
                configs[context.module.path] = config
        return result

    with linen.intercept_methods(record):
        yield configs


def call(model: Any, weights: Any, inputs: ModelInputs, hook: CallHook | None) -> Any:
    with _hooked(hook) if hook else contextlib.nullcontext():
        outputs = model.apply(weights, *inputs.args, **inputs.kwargs)
    return outputs[0] if inputs.kwargs.get("mutable") else outputs


def _hooked(hook: CallHook) -> Any:
    from flax import linen

    running = set()

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        place: Any = context.module.path if context.module.scope is not None else None
        if context.method_name != "__call__" or place not in hook.places or place in running:
            return method(*args, **kwargs)
        running.add(place)
        try:
            return hook.wrap(place, method, args, kwargs)
        finally:
            running.remove(place)

    return linen.intercept_methods(intercept)
