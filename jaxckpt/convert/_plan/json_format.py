"""A plan as JSON text, and back."""

import dataclasses
import functools
import json
from typing import Any, get_args

from jaxckpt._errors import CheckpointError, CorruptError
from jaxckpt._formats.parsing import check_header_size, parsing
from jaxckpt._storage.checksums import digest
from jaxckpt._tree.constants import decode_constant, encode_constant
from jaxckpt._tree.dtypes import checked_shape, dtype_from_name
from jaxckpt._tree.nodes import path_name
from jaxckpt.convert._plan.plan import Plan, Recipe, TensorSpec
from jaxckpt.convert._sources.target import TARGET_FORMS
from jaxckpt.convert._transforms.parts import Part
from jaxckpt.convert._transforms.views import Slice, Transform, Transforms, size_after
from jaxckpt.convert._transforms.weight_norm import FoldedWeights, WeightNorm

_FORMAT, _VERSION = "jaxckpt-mapping", 1
_TRANSFORMS: dict[str, Any] = {cls.__name__.lower(): cls for cls in get_args(Transform)}


def plan_to_json(plan: Plan) -> str:
    """Returns JSON with a line for each leaf and each tensor."""
    leaves = [
        _fields(recipe) | {"path": [*map(encode_constant, recipe.path)]}
        for recipe in plan.recipes.values()
    ]
    body: dict[str, Any] = {
        "form": plan.form,
        "leaves": leaves,
        "tensors": [{"name": name, **_fields(spec)} for name, spec in plan.tensors.items()],
        "folded": plan.folded,
        "zeros": plan.zeros,
        "kept": plan.kept,
        "parameters": plan.parameters,
        "ordered": plan.ordered,
    }
    header: dict[str, Any] = {"format": _FORMAT, "version": _VERSION, "xxh3": _checksum(body)}
    dumps = functools.partial(json.dumps, default=_encode)
    lines = [
        f'"{key}": [\n  ' + ",\n  ".join(map(dumps, value)) + "\n]"
        if key in ("leaves", "tensors")
        else f'"{key}": {dumps(value)}'
        for key, value in (header | body).items()
    ]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _fields(value: Any) -> dict[str, Any]:
    """Returns the fields of a dataclass that differ from their defaults."""
    return {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if getattr(value, field.name) != field.default
    }


def _encode(value: Part | Transform) -> Any:
    """Returns the fields of a part, or the name and the arguments of a transform."""
    if isinstance(value, Part):
        return _fields(value)
    fields = dataclasses.astuple(value)
    return type(value).__name__.lower(), fields if isinstance(value, Slice) else fields[0]


def _checksum(body: dict[str, Any]) -> str:
    # It covers the parsed values, so that an editor may change line endings and indentation.
    return digest(json.dumps(body, sort_keys=True, default=_encode).encode())


def is_mapping(start: bytes) -> bool:
    """Whether a file that starts with these bytes is a mapping."""
    return _FORMAT.encode() in start


def plan_from_json(text: str | bytes, where: str) -> Plan:
    """Parses and checks a mapping. `where` names the text in errors."""
    check_header_size(where, len(text))
    with parsing(where, "mapping"):
        body = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        if not isinstance(body, dict) or body.pop("format", None) != _FORMAT:
            raise ValueError("Conversion.to_json did not write it")
        if body.pop("version") != _VERSION:
            raise CheckpointError(
                f"{where} is in a newer format than this version reads. Upgrade jaxckpt."
            )
        if body.pop("xxh3", None) not in (None, _checksum(body)):
            raise CorruptError(
                f'{where} fails its checksum. If you have edited it, remove its "xxh3" entry.'
            )
        recipes = [_recipe(**entry) for entry in body["leaves"]]
        plan = Plan(
            TARGET_FORMS[TARGET_FORMS.index(body["form"])],
            {path_name(recipe.path): recipe for recipe in recipes},
            dict(_spec(**entry) for entry in body["tensors"]),
            FoldedWeights((name, WeightNorm(*stored)) for name, stored in body["folded"].items()),
            tuple(_part(**entry) for entry in body["zeros"]),
            tuple(body["kept"]),
            tuple(body["parameters"]),
            bool(body["ordered"]),
        )
        _check(plan)
    return plan


def _recipe(path: Any, shape: Any, dtype: str, trainable: bool, parts: Any) -> Recipe:
    dtype_from_name(dtype)
    keys = tuple(map(decode_constant, path))
    return Recipe(keys, checked_shape(shape), dtype, trainable, tuple(_part(**p) for p in parts))


def _spec(name: str, shape: Any, dtype: str, **rest: Any) -> tuple[str, TensorSpec]:
    dtype_from_name(dtype)
    return name, TensorSpec(checked_shape(shape), dtype, **rest)


def _part(take: Any = (), into: Any = (), **rest: Any) -> Part:
    part = Part(take=_transforms(take), into=_transforms(into), **rest)
    if part.mode not in ("set", "add", "copy") or not isinstance(part.offset, int | float):
        raise ValueError(f"a part of {part.tensor} has a bad mode or offset")
    return part


def _transforms(steps: Any) -> Transforms:
    return tuple(_transform(name, arguments) for name, arguments in steps)


def _transform(name: str, arguments: Any) -> Transform:
    if name not in _TRANSFORMS:
        raise ValueError(f"unknown step {name!r}")
    return Slice(*arguments) if name == "slice" else _TRANSFORMS[name](tuple(arguments))


def _check(plan: Plan) -> None:
    """Raises `ValueError` if the parts of a parsed plan contradict each other."""
    tied = [spec.tied_to for spec in plan.tensors.values() if spec.tied_to]
    unknown = {*plan.used(), *plan.parameters, *tied} - plan.tensors.keys()
    if unknown:
        raise ValueError(f"it refers to {min(unknown)}, which is not among its tensors")
    for name, recipe in plan.recipes.items():
        for part in recipe.parts:
            size, tensor = size_after(recipe.shape, part.into), part.tensor
            if tensor is not None and size != size_after(plan.shape_of(tensor), part.take):
                raise ValueError(f"{tensor} does not fit its place in {name}")
        if not recipe.is_complete():
            raise ValueError(f"the parts of {name} do not fill it")
