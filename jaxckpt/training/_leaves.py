"""Names the leaves of any tree of weights, and picks some by a regex or a load report."""

from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from jaxckpt._errors import CheckpointError, some
from jaxckpt._tree.assemble import assemble
from jaxckpt._tree.flatten import flatten
from jaxckpt._tree.nodes import Constant, path_name
from jaxckpt.convert._report import Report
from jaxckpt.convert._rules import Skips, name_matcher
from jaxckpt.convert._target import arrays_of, replaced

Selection: TypeAlias = Skips | Report


def named_leaves(tree: Any) -> dict[str, Any]:
    return {
        path_name(path): node.origin for path, node, _ in arrays_of(flatten(tree, "The weights"))
    }


def map_named(function: Callable[[str, Any], Any], tree: Any) -> Any:
    root = flatten(tree, "The weights")
    nodes = {node: Constant(function(path_name(p), node.origin)) for p, node, _ in arrays_of(root)}
    return assemble(replaced(root, nodes), {})


def relative(name: str) -> str:
    """Returns a name that is the same in whole variables and in their `params`."""
    return name.removeprefix("params/")


def layer_of(name: str) -> str:
    return relative(name).rpartition("/")[0] or relative(name)


def selected(names: Collection[str], selection: Selection, argument: str) -> set[str]:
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
