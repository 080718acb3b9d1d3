"""Converts PyTorch weights, and writes a run that Checkpoint.restore opens.

The target's shape comes from --model, --like or --mapping. With --model, --torch_model and
--sample, both models are run and their outputs compared.
"""

import ast
import dataclasses
import importlib
import inspect
import os
import re
import runpy
import sys
from collections.abc import Mapping
from typing import Any

from absl import flags

from jaxckpt._checkpoint.checkpoint import Checkpoint
from jaxckpt._checkpoint.functions import load
from jaxckpt._checkpoint.state import State
from jaxckpt._cli.export import empty_folder
from jaxckpt._cli.output import UsageError, print_json, say, working
from jaxckpt._errors import CheckpointError, ConversionError
from jaxckpt._formats.files import ReadOptions
from jaxckpt._run.opening import with_source
from jaxckpt._storage.locating import locate
from jaxckpt.convert import Conversion, fill_module, from_torch, training_fields

USAGE = "convert SOURCE TARGET"

_OPTIONS = {
    "model": "FILE.py:NAME or MODULE:NAME of a from_torch target, or of a function that makes one.",
    "like": "A checkpoint of the Flax model, in place of --model.",
    "mapping": "A mapping from --save_mapping, in place of matching anew.",
    "torch_model": "The PyTorch module, named as for --model. SOURCE is loaded into it.",
    "sample": "A file with the model's input: an .npy, or an .npz of several.",
    "torch_sample": "The same for the PyTorch module, if it differs.",
    "call_kwargs": "More arguments for the Flax model: \"{'train': False}\".",
    "key": "Where in SOURCE the weights are.",
    "save_mapping": "A file to write the mapping to.",
}
# Each rule, what separates its two sides, and its help.
_RULES = {
    "rename": ("=(?!.*=)", "REGEX=NEW, or the list that an error printed."),
    "skip": (None, "A regex for layers to leave out."),
    "layouts": (r"=(?=[a-z_]+(?:[: ]|$))", "REGEX=LAYOUT, or the dict that an error printed."),
    "tied": ("=", "ABSENT=PRESENT: two names of one tensor."),
}


def define_flags(values: flags.FlagValues) -> None:
    for name, text in _OPTIONS.items():
        flags.DEFINE_string(name, None, text, flag_values=values)
    for name, (_, text) in _RULES.items():
        flags.DEFINE_multi_string(name, [], f"{text} Repeatable.", flag_values=values)
    flags.DEFINE_bool("strict", True, "--nostrict allows leftovers.", flag_values=values)
    flags.DEFINE_float("tolerance", None, "The largest error to accept.", flag_values=values)
    flags.DEFINE_enum("format", "pickle", ["pickle", "orbax"], "The backend.", flag_values=values)


def run(values: flags.FlagValues, source_path: str, target_path: str) -> int:
    _check_flags(values)
    folder = empty_folder(locate(target_path))
    target = _named(values.model) if values.model else values.like and _like(values)
    with working("Converting"):
        if values.mapping:
            conversion = Conversion.load(values.mapping, target, **_inputs(values))
            weights = conversion.apply(source_path, key=values.key)
        else:
            conversion = _convert(source_path, target, values)
            weights = conversion.weights
    if values.save_mapping:
        conversion.save(values.save_mapping)
    fields = training_fields(conversion, weights)
    with working("Writing"):
        Checkpoint(folder.path, backend=values.format).save(State(*fields, epoch=0))
    if values.json:
        report = dataclasses.asdict(conversion.report)
        print_json({"path": folder.path, "error": conversion.error, **report})
        return 0
    for line in str(conversion.report).splitlines():
        say(line)
    error = conversion.error
    check = "were not compared" if error is None else f"have a relative error of {error:.2g}"
    say(f"Wrote {folder}. The outputs {check}.")
    return 0


def _check_flags(values: flags.FlagValues) -> None:
    if (values.model and values.like) or not (values.model or values.like or values.mapping):
        raise UsageError("Describe the Flax model with one of --model and --like, or --mapping.")
    if values.torch_model and not (values.model and values.sample):
        raise UsageError("--torch_model needs --model and --sample, to compare the outputs.")
    matching = [name for name in ("torch_model", *_RULES) if values[name].value]
    if values.mapping and matching:
        raise UsageError(f"--mapping is applied as it is, so --{matching[0]} would do nothing.")


def _convert(path: str, target: Any, values: flags.FlagValues) -> Conversion:
    module = values.torch_model and fill_module(_named(values.torch_model), path, values.key)
    return from_torch(
        module if values.torch_model else path,
        target,
        **_inputs(values),
        torch_sample=_sample(values.torch_sample),
        key=None if values.torch_model else values.key,
        rename=_pairs(values, "rename"),
        skip=values.skip,
        layouts=dict(_pairs(values, "layouts")),
        tied=dict(_pairs(values, "tied")),
        strict=values.strict,
        tolerance=values.tolerance,
    )


def _inputs(values: flags.FlagValues) -> dict[str, Any]:
    call_kwargs = _literal(values.call_kwargs or "{}")
    if not isinstance(call_kwargs, dict):
        raise UsageError("--call_kwargs takes a Python dict, such as \"{'train': False}\".")
    return {"sample": _sample(values.sample), "call_kwargs": call_kwargs}


def _sample(path: str | None) -> Any:
    """`numpy.savez` names the arrays that it is given by position `arr_0`, `arr_1` and so on."""
    found = None if path is None else load(path)
    if isinstance(found, Mapping) and all(str(name).startswith("arr_") for name in found):
        return tuple(found.values())
    return found


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return None


def _pairs(values: flags.FlagValues, name: str) -> list[Any]:
    pairs: list[Any] = []
    for text in values[name].value:
        if isinstance(given := _literal(text), list | dict):
            pairs += given.items() if isinstance(given, dict) else given
        elif len(pair := re.split(str(_RULES[name][0]), text, maxsplit=1)) == 2:
            pairs.append(pair)
        else:
            raise UsageError(f"--{name} takes {_RULES[name][1]} It got {text!r}.")
    return pairs


def _named(reference: str) -> Any:
    """Runs the caller's own code for the object that `reference` names."""
    place, _, name = reference.rpartition(":")
    if not place or not name.isidentifier():
        raise UsageError(f"{reference!r} is not of the form FILE.py:NAME or MODULE:NAME.")
    is_file = place.endswith(".py")
    sys.path.insert(0, folder := locate(place).parent.path if is_file else os.getcwd())
    try:
        path = locate(place).path
        found = (runpy.run_path(path) if is_file else vars(importlib.import_module(place)))[name]
        return found() if inspect.isroutine(found) or inspect.isclass(found) else found
    except Exception as error:
        raise CheckpointError(f"{reference} gave {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)


def _like(values: flags.FlagValues) -> Any:
    options = ReadOptions(values.trusted)
    tree, is_state = with_source(values.like, lambda found: (found.load(), found.is_state), options)
    if not is_state:
        return tree
    params, rest = tree["params"], tree["model_state"]
    if not isinstance(params, Mapping):
        raise ConversionError(f"{values.like} has no dict of params to take the shapes from.")
    if isinstance(rest, Mapping) and "batch_stats" in rest:
        return {"params": params, **rest}
    return params, rest if isinstance(rest, Mapping) else {}
