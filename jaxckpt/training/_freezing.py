"""Optimizers that train only some of the weights: a fixed selection, or more layers over time."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax

from jaxckpt._compat import flax_versions
from jaxckpt._errors import CheckpointError, choices
from jaxckpt._plain_data import whole_number
from jaxckpt._tracing.graph import order_of_use
from jaxckpt._tracing.jaxprs import graph_of
from jaxckpt._typing import PyTree
from jaxckpt.training._leaves import (
    LeafSelection,
    layer_of,
    map_named,
    named_leaves,
    select_names,
    trained_names,
)

_FROZEN = "frozen"


def freeze(
    tx: optax.GradientTransformation, trainable: LeafSelection
) -> optax.GradientTransformationExtraArgs:
    """Restricts an optimizer to some of the weights.

    The other weights have no optimizer state, and stay the same bit for bit, even with decay.

    Args:
        tx: The optimizer for the weights that train.
        trainable: A regex, or several, that match whole components of a leaf's path. Or the report
            from `load_pretrained`, to train the leaves that were not loaded.

    Returns:
        An optimizer. Its `init` raises `CheckpointError` if `trainable` selects nothing.

    Example:
        >>> params = grads = {"body": jnp.ones(1), "head": jnp.ones(1)}
        >>> tx = jaxckpt.training.freeze(optax.sgd(0.5), trainable="head")
        >>> updates, _ = tx.update(grads, tx.init(params))
        >>> optax.apply_updates(params, updates)
        {'body': Array([1.], dtype=float32), 'head': Array([0.5], dtype=float32)}
    """

    def labels_for(names: list[str]) -> dict[str, str]:
        return dict.fromkeys(select_names(names, trainable, "trainable"), "trainable")

    return _partition({"trainable": tx}, labels_for)


def layer_order(forward: Callable[..., PyTree], params: PyTree, *sample: PyTree) -> list[str]:
    """Finds the order in which a model uses its layers, by tracing it. Nothing is computed.

    The tree of weights cannot show that order, because JAX sorts the keys of a dict.

    Args:
        forward: The model, called as `forward(params, *sample)`.
        params: The weights.
        *sample: Inputs for the model.

    Returns:
        The path of each layer that is used, from the input to the output, as `unfreeze_gradually`
        takes them. A scanned stack is not split into its layers. In an NNX module, only layers
        with an `nnx.Param` are listed.

    Example:
        >>> params = {"stem": {"kernel": jnp.ones((4, 3))}, "head": {"kernel": jnp.ones((3, 2))}}
        >>> def forward(params, x):
        ...     return x @ params["stem"]["kernel"] @ params["head"]["kernel"]
        >>> jaxckpt.training.layer_order(forward, params, jnp.ones(4))
        ['stem', 'head']
    """
    leaves, trained = named_leaves(params), trained_names(params)

    def flat_forward(values: list[jax.Array], inputs: PyTree) -> list[jax.Array]:
        given = dict(zip(leaves, values, strict=True))
        return jax.tree.leaves(forward(map_named(lambda name, _: given[name], params), *inputs))

    jaxpr = jax.make_jaxpr(flat_forward)(list(leaves.values()), sample)
    graph, values = graph_of(jaxpr, [], len(leaves))
    layers: dict[str, list[int]] = {}
    for name, value in zip(leaves, values, strict=True):
        if name in trained:
            layers.setdefault(layer_of(name), []).append(value)
    return order_of_use(graph, layers)


def unfreeze_gradually(
    tx: optax.GradientTransformation,
    layers: Sequence[str],
    *,
    steps_per_epoch: int,
    initial: int = 1,
    first_epoch: int = 1,
    every: int = 1,
    per_step: int = 1,
    maximum: int | None = None,
    only: LeafSelection | None = None,
    clip_norm: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Trains the last layers first, and unfreezes earlier layers as the epochs pass.

    The layers that are unfrozen together form a group, with its own copy of the state of `tx`.
    Adam's moments and bias correction start from zero when a group is unfrozen, but learning-rate
    schedules count from the start of the run.

    Args:
        tx: The optimizer for each group.
        layers: The layers' paths from the input to the output, as `layer_order` returns them.
            Layers that are not listed never train.
        steps_per_epoch: The number of updates in an epoch.
        initial: How many layers train from the start.
        first_epoch: The epoch, counting from 0, at which the next layers start to train.
        every: The number of epochs from one unfreezing to the next.
        per_step: How many layers are unfrozen each time.
        maximum: The most layers that ever train. The others have no optimizer state.
        only: A regex, or several. Layers that do not match never train, and are not counted.
        clip_norm: Clips the global norm of the gradients of all layers that are training. Clipping
            inside `tx` would clip each group separately.

    Returns:
        An optimizer. It counts its own updates, and its state always has the same structure, so
        nothing recompiles and a run can resume at any step.

    Example:
        >>> params = grads = {"stem": jnp.ones(()), "head": jnp.ones(())}
        >>> layers = ["stem", "head"]
        >>> tx = jaxckpt.training.unfreeze_gradually(optax.sgd(1.0), layers, steps_per_epoch=1)
        >>> state = tx.init(params)
        >>> for epoch in range(2):
        ...     updates, state = tx.update(grads, state, params)
        ...     print(epoch, [layer for layer in layers if updates[layer] != 0])
        0 ['head']
        1 ['stem', 'head']
    """
    for name, value, least in (
        ("steps_per_epoch", steps_per_epoch, 1),
        ("every", every, 1),
        ("per_step", per_step, 1),
        ("maximum", 1 if maximum is None else maximum, 1),
        ("initial", initial, 0),
        ("first_epoch", first_epoch, 0),
    ):
        number = whole_number(value)
        if number is None or number < least:
            raise CheckpointError(f"{name} must be an integer from {least} up, not {value!r}.")
    if not layers or isinstance(layers, str) or not (initial or first_epoch == 0):
        raise CheckpointError(
            "Nothing is trainable at the first step: give a list of layers, and initial >= 1."
        )
    eligible = set(layers) if only is None else select_names(layers, only, "only")
    from_output = [layer for layer in reversed(layers) if layer in eligible][:maximum]
    start_steps = {}
    for rank, layer in enumerate(from_output):
        epoch = first_epoch + (rank - initial) // per_step * every
        start_steps[layer] = steps_per_epoch * epoch * (rank >= initial)

    def labels_for(names: list[str]) -> dict[str, str]:
        known = set(map(layer_of, names))
        for layer in start_steps:
            if layer not in known:
                raise CheckpointError(
                    f"The weights have no layer {layer!r}. {choices(layer, known)}"
                )
        return {n: str(start_steps[layer_of(n)]) for n in names if layer_of(n) in start_steps}

    def by_group(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        starts = sorted(set(start_steps.values()))
        return _partition({str(start): _starting_at(start, inner) for start in starts}, labels_for)

    if clip_norm is None:
        return by_group(tx)
    # The first stage zeroes the gradients of frozen layers, so that they do not add to the norm.
    return optax.chain(
        by_group(optax.identity()), optax.clip_by_global_norm(clip_norm), by_group(tx)
    )


def _partition(
    optimizers: dict[str, optax.GradientTransformation],
    labels_for: Callable[[list[str]], dict[str, str]],
) -> optax.GradientTransformationExtraArgs:
    """Gives each weight to the optimizer of its label, and leaves the other weights unchanged.

    Args:
        labels_for: Takes the names of all weights, and returns the labels of those that train.
    """

    def labels(params: PyTree) -> PyTree:
        by_name = labels_for(list(named_leaves(params)))
        tree = map_named(lambda name, _: by_name.get(name, _FROZEN), params)
        return flax_versions.partition_labels(tree)

    frozen = optax.stateless(lambda updates, _: jax.tree.map(_no_update, updates))
    return optax.partition({**optimizers, _FROZEN: frozen}, labels)


def _no_update(update: jax.Array) -> jax.Array:
    # Adding -0.0 changes no bit of any weight. Adding +0.0 would turn a weight of -0.0 into +0.0.
    return jnp.full_like(update, -0.0)


def _starting_at(
    start: int, tx: optax.GradientTransformation
) -> optax.GradientTransformationExtraArgs:
    """Delays `tx` until the update numbered `start`. Until then, only its schedules advance."""
    inner = optax.with_extra_args_support(tx)

    def init(params: PyTree) -> PyTree:
        return {"count": jnp.zeros((), jnp.int32), "inner": inner.init(params)}

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, PyTree]:
        has_started = state["count"] >= start

        def zero_until_start(tree: PyTree) -> PyTree:
            return jax.tree.map(lambda x: jnp.where(has_started, x, _no_update(x)), tree)

        def hold_until_start(new: PyTree, old: PyTree) -> PyTree:
            if not _has_bias_correction(new):
                return new
            return jax.tree.map(lambda n, o: jnp.where(has_started, n, o), new, old)

        # With zero gradients, and zero weights to decay, no momentum builds up before the start.
        updates, after = inner.update(
            zero_until_start(updates), state["inner"], zero_until_start(params), **extra
        )
        after = jax.tree.map(hold_until_start, after, state["inner"], is_leaf=_has_bias_correction)
        count = optax.safe_increment(state["count"])
        return zero_until_start(updates), {"count": count, "inner": after}

    return optax.GradientTransformationExtraArgs(init, update)


def _has_bias_correction(state: object) -> bool:
    """Whether this is a state like Adam's, whose `count` corrects its moments.

    A schedule's state has a `count` too, but either has no other field or has `hyperparams`.
    """
    fields = getattr(state, "_fields", ())
    return "count" in fields and len(fields) > 1 and "hyperparams" not in fields
