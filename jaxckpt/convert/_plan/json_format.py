"""A plan as JSON text, and back."""

import dataclasses
import json
import math
from typing import Any

from jaxckpt._errors import CheckpointError, CorruptError
from jaxckpt._formats.parsing import check_header_size, parsing
from jaxckpt._storage.checksums import digest
from jaxckpt._tree.constants import decode_constant, encode_constant
from jaxckpt._tree.dtypes import checked_shape, dtype_from_name
from jaxckpt._tree.nodes import path_name
from jaxckpt.convert._plan.plan import Plan, Recipe, TensorSpec
from jaxckpt.convert._transforms.parts import Part
from jaxckpt.convert._transforms.views import Transforms, shape_after

_FORMAT, _VERSION = "jaxckpt-mapping", 1
_FORMS = ("variables", "nnx", "pair", "tree")


def plan_to_json(plan: Plan) -> str:
    """Returns JSON with a line for each leaf and each tensor."""
    leaves = [
        _fields(recipe)
        | {"path": [*map(encode_constant, recipe.path)], "parts": [*map(_fields, recipe.parts)]}
        for recipe in plan.recipes.values()
    ]
    body = {
        "form": plan.form,
        "leaves": leaves,
        "tensors": [{"name": name, **_fields(spec)} for name, spec in plan.tensors.items()],
        "folded": plan.folded,
        "zeros": [*map(_fields, plan.zeros)],
        "kept": plan.kept,
        "parameters": plan.parameters,
        "ordered": plan.ordered,
    }
    record: dict[str, Any] = {
        "format": _FORMAT,
        "version": _VERSION,
        "xxh3": _checksum(body),
        **body,
    }
    lines = [
        f'"{key}": [\n  ' + ",\n  ".join(map(json.dumps, value)) + "\n]"
        if key in ("leaves", "tensors")
        else f'"{key}": {json.dumps(value)}'
        for key, value in record.items()
    ]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _fields(value: Any) -> dict[str, Any]:
    return {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if getattr(value, field.name) != field.default
    }


def _checksum(body: dict[str, Any]) -> str:
    # Of the values, so that an editor's line ends and indents do not count.
    return digest(json.dumps(body, sort_keys=True).encode())


def is_mapping(start: bytes) -> bool:
    return _FORMAT.encode() in start


def plan_from_json(text: str | bytes, where: str) -> Plan:
    check_header_size(where, len(text))
    with parsing(where, "mapping"):
        body = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        if not isinstance(body, dict) or body.pop("format", None) != _FORMAT:
            raise ValueError("Conversion.to_json did not write it")
        if body.pop("version") != _VERSION:
            raise CheckpointError(f"{where} is in a newer format than this. Upgrade jaxckpt.")
        if body.pop("xxh3", None) not in (None, _checksum(body)):
            raise CorruptError(
                f'{where} fails its checksum. If you have edited it, remove its "xxh3" entry.'
            )
        recipes = [_recipe(**entry) for entry in body["leaves"]]
        plan = Plan(
            _FORMS[_FORMS.index(body["form"])],
            {path_name(recipe.path): recipe for recipe in recipes},
            dict(_spec(**entry) for entry in body["tensors"]),
            {name: (gain, direction) for name, (gain, direction) in body["folded"].items()},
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
    part = Part(take=_steps(take), into=_steps(into), **rest)
    if part.mode not in ("set", "add", "copy") or not isinstance(part.offset, int | float):
        raise ValueError(f"a part of {part.tensor} has a bad mode or offset")
    return part


def _steps(steps: Any) -> Transforms:
    return tuple((name, tuple(arguments)) for name, arguments in steps)


def _check(plan: Plan) -> None:
    others = [spec.tied_to for spec in plan.tensors.values() if spec.tied_to]
    if unknown := {*plan.used(), *plan.parameters, *others} - plan.tensors.keys():
        raise ValueError(f"it refers to {min(unknown)}, which is not among its tensors")
    for name, recipe in plan.recipes.items():
        filled = 0
        for part in recipe.parts:
            size = math.prod(shape_after(recipe.shape, part.into))
            filled += 0 if part.mode == "add" else size
            if part.tensor is None:
                continue
            if size != math.prod(shape_after(plan.shape_of(part.tensor), part.take)):
                raise ValueError(f"{part.tensor} does not fit its place in {name}")
        if filled != math.prod(recipe.shape):
            raise ValueError(f"the parts of {name} do not fill it")
