"""Names the leaves of any tree of weights, and picks some by a regex or a load report."""

from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from jaxckpt._compat import jax_versions
from jaxckpt._errors import CheckpointError, some
from jaxckpt._loading.report import Report
from jaxckpt._loading.rules import Skips, name_matcher
from jaxckpt._models import nnx
from jaxckpt._models.building import Builder
from jaxckpt._models.flattening import flatten_template
from jaxckpt._models.weights import arrays_of
from jaxckpt._tree.nodes import Array, path_name

LeafSelection: TypeAlias = Skips | Report


def named_leaves(tree: Any) -> dict[str, Any]:
    root = flatten_template(tree, "The weights")
    return {path_name(path): _value(node, box) for path, node, box in arrays_of(root)}


def map_named(function: Callable[[str, Any], Any], tree: Any) -> Any:
    """Returns a copy with `function(name, leaf)` for each array. Shared weights stay shared.

    A weight with several names takes the first result that is not the weight itself.
    """
    root = flatten_template(tree, "The weights")
    places = list(arrays_of(root))
    is_module = nnx.is_graph_node(tree)
    results, changed = {}, dict[tuple[int, int], Any]()
    for path, node, box in places:
        value = _value(node, box)
        results[node] = function(path_name(path), value)
        if is_module and box is not None and results[node] is not value:
            changed.setdefault((id(box), id(node.origin)), results[node])
    placed = {
        node: changed.get((id(box), id(node.origin)), results[node]) for _, node, box in places
    }
    return Builder().build(root, placed)


def _value(node: Array, box: Any) -> Any:
    return box[...] if jax_versions.is_ref(box) else node.origin


def relative(name: str) -> str:
    """Returns a name that is the same in whole variables and in their `params`."""
    return name.removeprefix("params/")


def layer_of(name: str) -> str:
    return relative(name).rpartition("/")[0] or relative(name)


def selected(names: Collection[str], selection: LeafSelection, argument: str) -> set[str]:
    """Returns the names that a regex matches, or that a report does not list as loaded."""
    if isinstance(selection, Report):
        loaded = set(map(relative, selection.loaded))
        found = {name for name in names if relative(name) not in loaded}
        if len(found) == len(names):
            raise CheckpointError(f"The report in {argument} is of other weights than these.")
        reason = "the report lists every leaf as loaded"
    else:
        matches = name_matcher(selection, argument)
        found = {name for name in names if matches(name, relative(name))}
        layers = some([*dict.fromkeys(map(layer_of, names))], 12)
        reason = f"{selection!r} matches no whole part of a name. The layers are {layers}"
    if not found:
        raise CheckpointError(f"Nothing is picked for {argument}: {reason}.")
    return found
