"""Trains some of the weights: always the same ones, or more and more from the output end."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxckpt._compat import flax_versions
from jaxckpt._errors import CheckpointError, choices
from jaxckpt._plain_data import whole_number
from jaxckpt._tracing.graph import order_of_use
from jaxckpt._tracing.jaxprs import graph_of
from jaxckpt.training._leaves import LeafSelection, layer_of, map_named, named_leaves, selected

if TYPE_CHECKING:
    import optax


def _standing_still() -> Any:
    import optax

    # Adding +0.0 would turn a weight of -0.0 into +0.0. Adding -0.0 changes no bit of anything.
    return optax.stateless(
        lambda updates, _: jax.tree.map(lambda u: jnp.full_like(u, -0.0), updates)
    )


def _labelled(label_of: Callable[[str], str], params: Any) -> Any:
    """Returns the label of each weight, by its name, in the form that `optax.partition` takes."""
    return flax_versions.partition_labels(map_named(lambda name, _: label_of(name), params))


def freeze(tx: "optax.GradientTransformation", trainable: LeafSelection) -> Any:
    """Returns an optimizer that leaves the other leaves bit for bit, and holds no state for them.

    Args:
        trainable: Regexes for whole parts of a name, as `skip` takes them. Or a load report, for
            the leaves that it did not load. If that is none, `init` raises.
    """
    import optax

    def labels(params: Any) -> Any:
        names = selected(named_leaves(params), trainable, "trainable")
        return _labelled(lambda name: "trainable" if name in names else "frozen", params)

    return optax.partition({"trainable": tx, "frozen": _standing_still()}, labels)


def layer_order(forward: Callable[..., Any], params: Any, *sample: Any) -> list[str]:
    """Returns the layers that `forward(params, *sample)` uses, from the input end to the output.

    A tree's own order cannot tell, since JAX sorts keys. Nothing is computed.
    """
    names = list(named_leaves(params))
    # Whole variables have statistics too.
    trained = {name for name in names if name.startswith("params/")} or set(names)

    def function(values: list[Any], inputs: Any) -> Any:
        given = dict(zip(names, values, strict=True))
        return jax.tree.leaves(forward(map_named(lambda name, _: given[name], params), *inputs))

    closed = jax.make_jaxpr(function)(list(named_leaves(params).values()), sample)
    graph, values = graph_of(closed, [], len(names))
    layers: dict[str, list[int]] = {}
    for name, value in zip(names, values, strict=True):
        if name in trained:
            layers.setdefault(layer_of(name), []).append(value)
    return order_of_use(graph, layers)


def unfreeze_gradually(
    tx: "optax.GradientTransformation",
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
) -> Any:
    """Returns an optimizer that trains more and more layers, starting from the output end.

    It counts its own steps, so its state keeps one structure and resumes at any point. Each group
    of layers has its own copy of `tx`, in which Adam starts afresh and schedules go by the run.

    Args:
        layers: From the input end to the output, as `layer_order` gives them.
        initial: How many train from the start.
        first_epoch: When `per_step` more join them, counting from 0.
        every: The epochs from each such step to the next.
        maximum: How many ever train. The rest hold no optimizer state.
        only: A regex. Layers that it does not match never train, and do not count.
        clip_norm: Clips the norm over all that trains. Clipping within `tx` would go by group.
    """
    import optax

    counts = {"steps_per_epoch": steps_per_epoch, "every": every, "per_step": per_step}
    counts |= {"maximum": 1 if maximum is None else maximum}
    for name, value in {**counts, "initial": initial, "first_epoch": first_epoch}.items():
        if (number := whole_number(value)) is None or number < (name in counts):
            least = int(name in counts)
            raise CheckpointError(f"{name} must be an integer from {least} up, not {value!r}.")
    if not layers or isinstance(layers, str) or not (initial or first_epoch == 0):
        raise CheckpointError(
            "Nothing is trainable at first: give a list of layers, and initial >= 1."
        )
    eligible = set(layers) if only is None else selected(layers, only, "only")
    starts = {
        layer: steps_per_epoch
        * (first_epoch + (rank - initial) // per_step * every)
        * (rank >= initial)
        for rank, layer in enumerate([la for la in reversed(layers) if la in eligible][:maximum])
    }

    def labels(params: Any) -> Any:
        known = set(map(layer_of, named_leaves(params)))
        for layer in (layer for layer in starts if layer not in known):
            raise CheckpointError(f"The weights have no layer {layer!r}. {choices(layer, known)}")
        return _labelled(lambda name: str(starts.get(layer_of(name), "frozen")), params)

    def by_group(inner: Any) -> Any:
        groups = {str(start): _from_step(start, inner) for start in sorted(set(starts.values()))}
        return optax.partition({**groups, "frozen": _standing_still()}, labels)

    if clip_norm is None:
        return by_group(tx)
    return optax.chain(
        by_group(optax.identity()), optax.clip_by_global_norm(clip_norm), by_group(tx)
    )


def _from_step(start: int, tx: Any) -> Any:
    """Before step `start`, changes no weight and lets only the schedules of `tx` go on."""
    import optax

    inner = optax.with_extra_args_support(tx)

    def init(params: Any) -> Any:
        return {"count": jnp.zeros((), jnp.int32), "inner": inner.init(params)}

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        is_on = state["count"] >= start
        choose = functools.partial(jax.tree.map, lambda on, off: jnp.where(is_on, on, off))
        gate = functools.partial(
            jax.tree.map, lambda x: jnp.where(is_on, x, jnp.full_like(x, -0.0))
        )
        # With neither gradients nor weights to decay, no momentum builds up meanwhile.
        updates, after = inner.update(gate(updates), state["inner"], gate(params), **extra)
        after = jax.tree.map(
            lambda new, old: choose(new, old) if _counts_own_steps(new) else new,
            after,
            state["inner"],
            is_leaf=_counts_own_steps,
        )
        return gate(updates), {"count": optax.safe_increment(state["count"]), "inner": after}

    return optax.GradientTransformationExtraArgs(init, update)


def _counts_own_steps(state: Any) -> bool:
    """Whether this is a state like Adam's, whose count corrects its moments, and no schedule's."""
    fields = getattr(state, "_fields", ())
    return "count" in fields and len(fields) > 1 and "hyperparams" not in fields
