"""Rules for the containers in pickles: Python's, Flax's, Haiku's and optax's."""

import collections
import functools
from typing import Any

from jaxckpt._formats.pickle_arrays import only_as_a_part
from jaxckpt._formats.pickle_parser import PickleCall, PickleGlobal
from jaxckpt._formats.pickle_resolver import Resolver, Rule
from jaxckpt._tree import classes
from jaxckpt._tree.containers import stored_variable

HAIKU_MAPPINGS = tuple(
    PickleGlobal("haiku._src.data_structures", name)
    for name in ("FlatMapping", "FlatMap", "frozendict")
)
_RETIRED_EMPTY_STATES = (
    "AddDecayedWeightsState",
    "AdditiveWeightDecayState",
    "AdaptiveGradClipState",
    "CentralState",
    "ClipByGlobalNormState",
    "ClipState",
    "IdentityState",
    "NonNegativeParamsState",
    "ScaleByTrustRatioState",
    "ScaleState",
)
_RENAMED_STATES = {
    "MultiTransformState": "PartitionState",
    "MaybeUpdateState": "ConditionallyTransformState",
    **dict.fromkeys(_RETIRED_EMPTY_STATES, "EmptyState"),
}


def _dict(resolve: Resolver, call: PickleCall) -> dict[Any, Any]:
    result = dict(resolve(call.args[0])) if call.args else {}
    result.update(resolve.pairs(call))
    return result


def _ordered_dict(resolve: Resolver, call: PickleCall) -> Any:
    return collections.OrderedDict(_dict(resolve, call))


def _default_dict(resolve: Resolver, call: PickleCall) -> Any:
    factory = call.args[0] if call.args else None
    factories = {
        PickleGlobal("builtins", cls.__name__): cls for cls in (dict, list, set, int, float)
    }
    known = factories.get(factory) if isinstance(factory, PickleGlobal) else None
    return collections.defaultdict(known, resolve.pairs(call))


def _set(cls: type, resolve: Resolver, call: PickleCall) -> Any:
    # A range of a few bytes could stand for any number of items.
    if not isinstance(
        items := resolve.now(call.args[0] if call.args else call.appended), list | tuple
    ):
        raise ValueError("a set is made from something other than a list")
    return cls(items)


def _bytes(resolve: Resolver, call: PickleCall) -> bytes:
    """Before protocol 3, bytes are stored as Latin-1 text to be encoded."""
    match resolve(call.args):
        case ():
            return b""
        case (bytes(data),):
            return data
        case (str(text), "latin1" | "latin-1"):
            return text.encode("latin-1")
    return bytes(resolve.unknown(call))


def _plain(cls: type, resolve: Resolver, call: PickleCall) -> Any:
    return cls(*resolve.now(call.args))


def _frozen_dict(resolve: Resolver, call: PickleCall) -> Any:
    from flax.core import FrozenDict

    if call.args:
        return FrozenDict(resolve(call.args[0]))
    # Flax 0.3 stored its slots: (None, {"_dict": ...}).
    slots = call.state[1] if isinstance(call.state, tuple) else call.state
    return FrozenDict(resolve(resolve.fields(slots)["_dict"]))


def _nnx_state(resolve: Resolver, call: PickleCall) -> Any:
    from flax import nnx

    return nnx.State(resolve(resolve.fields(call.state)["_mapping"]))


def _nnx_variable(cls: Any, resolve: Resolver, call: PickleCall) -> Any:
    fields = resolve.fields(call.state)
    value = resolve(fields["_raw_value" if "_raw_value" in fields else "raw_value"])
    metadata = resolve.now(fields["_var_metadata"])
    return stored_variable(cls, value, {**metadata, "hijax": False, "ref": False})


def optax_state_class(name: PickleGlobal) -> Any:
    """Returns today's class for one of optax's namedtuples, wherever it lived then, or None."""
    if not classes.in_package(name.module, "optax"):
        return None
    states = classes.optax_states()
    return states.get(name.name) or states.get(_RENAMED_STATES.get(name.name, ""))


def _optax_state(cls: Any, resolve: Resolver, call: PickleCall) -> Any:
    values = resolve(call.args)
    added = cls._fields[len(values) :]
    if len(values) > len(cls._fields) or not set(added) <= set(cls._field_defaults):
        # The class has changed since. A template then says which values differ.
        return values
    return tuple.__new__(cls, (*values, *(cls._field_defaults[field] for field in added)))


def _reconstructor(resolve: Resolver, call: PickleCall) -> Any:
    """Protocols 0 and 1 make an object through `copyreg._reconstructor(cls, base, value)`."""
    cls, _, value = call.args
    args = () if value is None else value if isinstance(value, tuple) else (value,)
    return resolve(PickleCall(cls, args, call.state, call.appended, call.items))


RULES: dict[PickleGlobal, Rule] = {
    PickleGlobal("builtins", "dict"): _dict,
    PickleGlobal("builtins", "set"): functools.partial(_set, set),
    PickleGlobal("builtins", "frozenset"): functools.partial(_set, frozenset),
    PickleGlobal("builtins", "bytes"): _bytes,
    PickleGlobal("builtins", "bytearray"): _bytes,
    PickleGlobal("_codecs", "encode"): _bytes,
    **{
        PickleGlobal("builtins", c.__name__): functools.partial(_plain, c)
        for c in (complex, slice, range)
    },
    **{
        PickleGlobal("builtins", n): only_as_a_part
        for n in ("object", "tuple", "list", "int", "float")
    },
    PickleGlobal("builtins", "xrange"): functools.partial(_plain, range),
    PickleGlobal("copyreg", "_reconstructor"): _reconstructor,
    PickleGlobal("collections", "OrderedDict"): _ordered_dict,
    PickleGlobal("collections", "defaultdict"): _default_dict,
    PickleGlobal("flax.core", "FrozenDict"): _frozen_dict,
    PickleGlobal("flax.core.frozen_dict", "FrozenDict"): _frozen_dict,
    PickleGlobal("flax.nnx.statelib", "State"): _nnx_state,
    PickleGlobal("flax.nnx.tracers", "TraceState"): only_as_a_part,
    **dict.fromkeys(HAIKU_MAPPINGS, _dict),
}


def library_rule(name: PickleGlobal) -> Rule | None:
    """Returns the rule for one of the installed optax's states, or Flax's variable classes."""
    if (cls := optax_state_class(name)) is not None:
        return functools.partial(_optax_state, cls)
    if name.module.startswith("flax.nnx.") and name.name in classes.nnx_variables():
        return functools.partial(_nnx_variable, classes.nnx_variables()[name.name])
    return None
