"""Copies what fits from any checkpoint into a model's weights."""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

from jaxckpt._errors import CheckpointError, MismatchError
from jaxckpt._formats.files import ReadOptions
from jaxckpt._formats.source import FIELDS, Source
from jaxckpt._formats.torch_tensors import is_torch_tensor
from jaxckpt._loading.casting import cast
from jaxckpt._loading.report import Report, add_path, leftovers_message, note_narrowed
from jaxckpt._loading.rules import NameRules, Renames, Skips
from jaxckpt._loading.state_dict import descend
from jaxckpt._loading.torch_objects import with_nodes
from jaxckpt._models import equinox, haiku, nnx, weights
from jaxckpt._models.pytorch import is_torch
from jaxckpt._models.weights import ModelWeights, open_weights
from jaxckpt._run.opening import with_source
from jaxckpt._tree.assemble import assemble
from jaxckpt._tree.fit import Fitting
from jaxckpt._tree.nodes import Array, Branch, Node, arrays, leaves, type_name
from jaxckpt.convert import from_torch

_NO_WEIGHTS = re.compile(r"opt(im\w*|_\w*)?|step|epoch|count|extras|tx|rngs?|key|metrics|ema\w*")
_BARE = ("tree", "equinox")
_TORCH_NAME = re.compile(r"(^|[._])(weight|running_mean)(_\w+)?$")


def load_pretrained(
    source: Any,
    like: Any,
    *,
    key: str | None = None,
    rename: Renames = (),
    skip: Skips = (),
    strict: bool = True,
    layouts: Mapping[str, str] | None = None,
    tied: Mapping[str, str] | None = None,
    trusted: bool = False,
) -> tuple[Any, Report]:
    """Returns `like` with the weights of `source` that fit it, and a report.

    Leaves that are not loaded keep their values. All keep their dtypes and shardings.

    Args:
        source: A run, a save, any JAX or PyTorch file or Hub id, or weights in memory.
        like: Parameters; or whole variables, an NNX or Equinox module or Haiku's pair, which
            take the source's model state too.
        key: Where in the source the weights are, dotted: `"extras.ema.average"`.
        rename, skip, strict, layouts, tied: As for `from_torch`, which PyTorch sources go through.
        trusted: Whether a pickle that jaxckpt did not write may run code.

    Raises:
        MismatchError: If nothing is loaded, or with `strict` if anything is left over.
    """
    rules, target = NameRules.of(rename, skip), open_weights(like)

    def read(found: Source) -> tuple[Any, Report] | None:
        if not (found.is_own_save or found.is_state) and _is_from_torch(found.root, target):
            return None
        if layouts or tied:
            raise CheckpointError(f"layouts= and tied= are for PyTorch, and {found.label} is not.")
        return _load(found, key, target, rules, strict)

    if isinstance(source, str | os.PathLike):
        fields = FIELDS if key else ("params", "model_state")
        result = with_source(source, read, ReadOptions(trusted), fields)
    else:
        result = None if is_torch(source, "nn.Module") else read(_in_memory(source))
    if result is None:
        options: dict[str, Any] = {"key": key, "strict": strict, "layouts": layouts, "tied": tied}
        conversion = from_torch(source, like, rename=rules.renames, skip=skip, **options)
        result = conversion.weights, conversion.report
    return result


def _in_memory(source: Any) -> Source:
    is_model = nnx.is_a(source, "Module") or nnx.is_a(source, "State") or equinox.is_module(source)
    return Source.of(
        weights.model_of(source).tree if is_model else with_nodes(source), "the source"
    )


def _is_from_torch(root: Node, target: ModelWeights) -> bool:
    """safetensors and NumPy arrays may be either side's, so there the names must tell."""
    if any(map(is_torch_tensor, arrays(root))):
        return True
    own = {".".join(leaf.parts) for leaf in target.leaves.values()}
    names = [str(path[-1]) for path, _ in leaves(root) if path and len(path) <= 2]
    ends = {name.rpartition(".")[2] for name in own}
    return any(_TORCH_NAME.search(n) and n not in own and n not in ends for n in names)


def _sections(node: Node) -> dict[str, Node]:
    """Divides a training state into `params` and the collections of its model state."""
    children = {str(k): v for k, v in node.children.items()} if isinstance(node, Branch) else {}
    if children.keys() == {"0", "1"} and haiku.is_pair(node):
        return {"params": children["0"], "state": children["1"]}
    if not isinstance(children.get("params"), Branch):
        return {"params": node}
    sections = _sections(children.pop("params"))
    if isinstance(state := children.pop("model_state", None), Branch):
        is_linen = "batch_stats" in state.children
        sections |= {str(k): v for k, v in state.children.items()} if is_linen else {"state": state}
    others = {k: v for k, v in children.items() if isinstance(v, Branch)}
    return sections | {k: v for k, v in others.items() if not _NO_WEIGHTS.fullmatch(k)}


def _named(root: Node, target: ModelWeights, rules: NameRules) -> dict[str, tuple[str, Array]]:
    """Returns the source's arrays with their own names, under those that the target would use."""
    found: dict[str, tuple[str, Array]] = {}
    for section, tree in _sections(root).items():
        for path, node in leaves(tree):
            if not isinstance(node, Array) or node.kind == "key" or "rngs" in path:
                continue
            own = "/".join(map(str, path))
            is_bare = target.form == "nnx" or (target.form in _BARE and section == "params")
            start = "" if is_bare else f"{section}/"
            new = start + rules.renamed(own)
            new = rules.renamed(new) if new == start + own else new
            # Other tools store flat or dotted names, and NNX's variables as `{"value": x}`.
            spellings = [
                spelling
                for name in (new, new.removeprefix(start), new.removeprefix(f"{start}params/"))
                for spelling in (name, name.replace(".", "/"), name.removesuffix("/value"))
            ]
            name = next(filter(target.leaves.__contains__, spellings), new)
            if found.setdefault(name, (start + own, node))[1] is not node:
                raise CheckpointError(f"{found[name][0]} and {start + own} would both be {name}.")
    return found


def _load(
    source: Source, key: str | None, target: ModelWeights, rules: NameRules, strict: bool
) -> tuple[Any, Report]:
    root = source.root if key is None else descend(source.root, key.replace("/", "."), source.label)
    stored, report = _named(root, target, rules), Report()
    wanted = {name: leaf for name, leaf in target.leaves.items() if leaf.purpose != "random"}
    for name in [*wanted, *stored]:
        own = stored[name][0] if name in stored else name
        names = (name, own, own.partition("/")[2] if target.form in ("variables", "pair") else own)
        if any(map(rules.skips_tensor, names)) or (
            name in wanted and rules.skips_leaf(wanted[name])
        ):
            add_path(report, "skipped", name, "keeps its value" if name in wanted else "")
    skipped = set(report.skipped)
    saved: dict[Any, Node] = {n: node for n, (_, node) in stored.items() if n not in skipped}
    template: dict[Any, Node] = {n: leaf.node for n, leaf in wanted.items() if n not in skipped}
    fitting = Fitting("cast")
    fitting.fit(Branch("dict", saved), Branch("dict", template))
    for difference in fitting.differences:
        cause = difference.cause if difference.cause in ("missing", "unexpected") else "mismatched"
        add_path(report, cause, str(difference.path[0]), str(difference))
    pairs = {}
    for name in template:
        if name in stored and (node := stored[name][1]) in fitting.targets:
            if node.is_inexact == (goal := wanted[name].node).is_inexact:
                pairs[name] = node, goal
                add_path(report, "loaded", name, f"from {stored[name][0]}")
            else:
                add_path(
                    report, "mismatched", name, f"saved {type_name(node)}, wanted {type_name(goal)}"
                )
    if complaint := leftovers_message(report, source.label, strict, _advice(report, target)):
        raise MismatchError(complaint)
    note_narrowed(report, [n for n, (node, goal) in pairs.items() if node.nbytes > goal.nbytes])
    read = source.lookup([node for node, _ in pairs.values()])
    values = {}
    for name, (node, goal) in pairs.items():
        host = cast(read(node), goal.stored_dtype, name)
        goal = dataclasses.replace(goal, weak=False)
        # Weights that were given in memory stay the caller's own.
        values[name] = assemble(
            goal, {goal: host if source.is_own_save or callable(node.origin) else host.copy()}
        )
    return target.build(values), report


def _advice(report: Report, target: ModelWeights) -> list[str]:
    left = {name.partition("/")[0] for name in report.unexpected} & {"batch_stats", "state"}
    if target.form != "tree" or not left:
        return []
    return [
        f"To take the statistics too, pass the whole variables. To drop them, skip={min(left)!r}."
    ]
