"""Nodes as JSON data. docs/format.md describes the encoding."""

import typing
from typing import Any

from jaxckpt._tree.constants import decode_constant, encode_constant
from jaxckpt._tree.dtypes import dtype_from_name
from jaxckpt._tree.nodes import MAX_DEPTH, Array, ArrayKind, Branch, BranchKind, Constant, Node

_ARRAY_KINDS = frozenset(typing.get_args(ArrayKind))
_BRANCH_KINDS = frozenset(typing.get_args(BranchKind))


def encode(node: Node) -> dict[str, Any]:
    if isinstance(node, Constant):
        return {"kind": "constant", "value": encode_constant(node.value)}
    data: dict[str, Any] = {"kind": node.kind}
    if isinstance(node, Array):
        data.update(dtype=node.dtype, shape=node.shape)
        if node.weak:
            data["weak"] = True
        if node.kind == "key":
            data.update(impl=node.impl, words=node.words)
        return data
    data["items"] = [[encode_constant(key), encode(child)] for key, child in node.children.items()]
    if node.details is not None:
        data["details"] = node.details
    return data


def decode(data: Any, depth: int = 0) -> Node:
    """The inverse of `encode`. Raises `ValueError`, `TypeError` or `KeyError` on other data."""
    kind = data["kind"]
    if kind in _ARRAY_KINDS:
        shape, words = tuple(data["shape"]), data.get("words", 0)
        if not all(type(size) is int and size >= 0 for size in (*shape, words)):
            raise ValueError(f"bad shape {shape}")
        if kind != "key":
            dtype_from_name(data["dtype"])
        return Array(shape, data["dtype"], kind, "weak" in data, data.get("impl", ""), words)
    if kind == "constant":
        return Constant(decode_constant(data["value"]))
    if kind not in _BRANCH_KINDS or depth > MAX_DEPTH:
        raise ValueError(f"bad node {kind!r} at depth {depth}")
    children = {decode_constant(key): decode(child, depth + 1) for key, child in data["items"]}
    return Branch(kind, children, data.get("details"))
