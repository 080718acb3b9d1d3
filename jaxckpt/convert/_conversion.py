"""The result of a conversion, and what else its mapping can do."""

import dataclasses
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxckpt._errors import CheckpointError, ConversionError, columns, count
from jaxckpt._formats.parsing import check_header_size
from jaxckpt._loading.report import Report
from jaxckpt._models.pytorch import to_tensor
from jaxckpt._models.weights import ModelWeights
from jaxckpt._run.opening import existing
from jaxckpt._storage.locating import locate
from jaxckpt._storage.location import PathLike
from jaxckpt._tree.nodes import Array, Branch, type_name
from jaxckpt.convert._export.tensors import to_tensors
from jaxckpt.convert._plan.applying import to_leaves
from jaxckpt.convert._plan.json_format import is_mapping, plan_from_json, plan_to_json
from jaxckpt.convert._plan.optimizer import convert_optimizer_state
from jaxckpt.convert._plan.plan import Plan
from jaxckpt.convert._sources.target import open_target, open_with_sample
from jaxckpt.convert._sources.tensors import SourceTensors, open_tensors


@dataclasses.dataclass
class ConversionContext:
    """What a conversion remembers beyond its mapping.

    Attributes:
        values: The converted leaves.
        parameters: The torch module's own, by which a live optimizer knows them.
    """

    target: ModelWeights
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    parameters: Mapping[str, "weakref.ref[Any]"] = dataclasses.field(default_factory=dict)


class Conversion:
    """Converted weights with their mapping. `from_torch`, `load` and `from_json` make one.

    Attributes:
        weights: In the target's own form: variables, a new NNX module, or Haiku's pair. None for a
            mapping that was read from JSON.
        report: What became of each leaf and tensor.
        error: The relative L2 error of the outputs, or None if they were not compared.
    """

    def __init__(
        self,
        _plan: Plan,
        _origin: ConversionContext,
        report: Report,
        weights: Any = None,
        error: float | None = None,
    ) -> None:
        self._plan, self._origin = _plan, _origin
        self.weights, self.report, self.error = weights, report, error

    def __repr__(self) -> str:
        check = "unchecked" if self.error is None else f"error {self.error:.2g}"
        return f"<Conversion of {count(len(self._plan.recipes), 'array')}, {check}>"

    def apply(self, source: Any, *, key: str | None = None, strict: bool = True) -> Any:
        """Returns other weights of the same PyTorch model, in the target's form. Needs no torch.

        Args:
            source: What `from_torch` takes.
            key: Where in the source the weights are, such as `"ema"`.
            strict: If false, extra tensors are ignored, and leaves whose tensors are absent keep
                the values of this conversion, as an average of the parameters alone needs.
        """
        tensors, origin = open_tensors(source, key), self._origin
        names = _available(self._plan, tensors, strict, origin.values)
        templates = {name: origin.target.leaves[name].node for name in names}
        values = to_leaves(self._plan, tensors.read, templates, borrowed=tensors.borrowed)
        return origin.target.build({**origin.values, **values})

    def to_torch(self, weights: Any = None) -> dict[str, Any]:
        """Returns a state dict for the PyTorch model. It lacks only the weights that were left out.

        Args:
            weights: In the target's form; by default, `self.weights`.
        """
        if weights is None and self.weights is None:
            raise CheckpointError("This conversion has no weights of its own. Pass some.")
        given = open_target(self.weights if weights is None else weights)
        _check_fits(self._plan, given, "The weights")
        leaves = {name: given.leaves[name].node.origin for name in self._plan.recipes}
        return {
            self._plan.tensors[name].torch_name or name: to_tensor(array)
            for name, array in to_tensors(self._plan, leaves)
        }

    def optimizer_state(
        self, torch_optimizer_state: Any, like: Any, *, names: Sequence[str] | None = None
    ) -> Any:
        """Returns the state of PyTorch's Adam, AdamW or SGD as the optax state `like`.

        Args:
            torch_optimizer_state: The optimizer, its `state_dict()`, or a file that holds one.
            like: `tx.init(params)`, or an `nnx.Optimizer`, of which a filled copy is returned.
            names: The names of the optimizer's parameters, group after group. They are needed
                only where positions and shapes leave a choice.
        """
        parameters = self._origin.parameters
        return convert_optimizer_state(self._plan, parameters, torch_optimizer_state, like, names)

    def to_json(self) -> str:
        """Returns the mapping, without the weights."""
        return plan_to_json(self._plan)

    def save(self, path: PathLike) -> None:
        """Writes `to_json()` to a file, all or nothing. It replaces only an earlier mapping."""
        file = locate(path)
        if file.exists() and not (file.is_regular() and is_mapping(file.read_bytes(64))):
            raise CheckpointError(f"{file} exists, and is no mapping. Use another path.")
        file.parent.make_folder()
        with file.replace() as write:
            write(self.to_json().encode())

    @classmethod
    def from_json(
        cls,
        text: str,
        target: Any = None,
        *,
        sample: Any = None,
        call_kwargs: Mapping[str, Any] | None = None,
    ) -> "Conversion":
        """Returns the conversion whose `to_json()` gave `text`, ready to `apply`.

        Args:
            target: As for `from_torch`. The results take its containers, shardings and skipped
                leaves. Without one they are dicts of the loaded leaves.
            sample, call_kwargs: What a Linen module needs to show its variables.
        """
        if isinstance(text, os.PathLike):
            raise CheckpointError("from_json takes the text. For a file, use Conversion.load.")
        return cls._of(plan_from_json(text, "The text"), target, sample, call_kwargs)

    @classmethod
    def load(
        cls,
        path: PathLike,
        target: Any = None,
        *,
        sample: Any = None,
        call_kwargs: Mapping[str, Any] | None = None,
    ) -> "Conversion":
        """Like `from_json`, from a file."""
        file = existing(path)
        check_header_size(file, file.size())
        return cls._of(plan_from_json(file.read_bytes(), str(file)), target, sample, call_kwargs)

    @classmethod
    def _of(cls, plan: Plan, target: Any, sample: Any, call_kwargs: Any) -> "Conversion":
        opened = (
            _bare_target(plan)
            if target is None
            else open_with_sample(target, sample, call_kwargs)[0]
        )
        _check_fits(plan, opened, "The target")
        others = [
            n
            for n, leaf in opened.leaves.items()
            if n not in plan.recipes and leaf.purpose != "random"
        ]
        if unknown := [name for name in others if name not in plan.kept]:
            raise _misfit("The target", [(name, "is not in the mapping") for name in unknown])
        return cls(
            plan, ConversionContext(opened), Report(loaded=list(plan.recipes), skipped=others)
        )


def training_fields(conversion: Conversion, weights: Any) -> tuple[Any, Any]:
    """Returns `params` and `model_state`, as each framework's training loops divide the weights."""
    plan = conversion._plan
    if plan.form == "pair":
        return weights[0], weights[1]
    if plan.form == "variables":
        return weights.get("params", {}), {k: tree for k, tree in weights.items() if k != "params"}
    if plan.form == "tree":
        return weights, {}
    from flax import nnx

    state = nnx.state(weights) if isinstance(weights, nnx.Module) else nnx.State(weights)
    trainable = {recipe.path for recipe in plan.recipes.values() if recipe.trainable}
    params, rest = nnx.split_state(state, (nnx.Param, lambda path, _: path in trainable), ...)
    return params, rest


def _bare_target(plan: Plan) -> ModelWeights:
    root = Branch(
        "dict", {key: Branch("dict", {}) for key in ("params", "state") if plan.form == "pair"}
    )
    for recipe in plan.recipes.values():
        branch: Any = root
        for key in recipe.path[:-1]:
            branch = branch.children.setdefault(key, Branch("dict", {}))
        branch.children[recipe.path[-1]] = Array(recipe.shape, recipe.dtype, "jax")
    return ModelWeights(plan.form, root)  # type: ignore[arg-type]


def _misfit(what: str, rows: list[tuple[str, str]]) -> ConversionError:
    return ConversionError(
        f"{what} and the mapping differ in {count(len(rows), 'place')}:\n{columns(rows, 30)}"
    )


def _check_fits(plan: Plan, target: ModelWeights, what: str) -> None:
    rows = []
    for name, recipe in plan.recipes.items():
        if name not in target.leaves:
            rows.append((name, "is missing"))
        elif (node := target.leaves[name].node).shape != recipe.shape:
            rows.append((name, f"is {type_name(node)}, wanted {list(recipe.shape)}"))
    if rows:
        raise _misfit(what, rows)


def _are_equal(tensors: SourceTensors, first: str, second: str) -> bool:
    is_one = tensors.identity(first) == tensors.identity(second)
    return is_one or np.array_equal(tensors.read(first), tensors.read(second), equal_nan=True)


def _available(
    plan: Plan, tensors: SourceTensors, strict: bool, known: Mapping[str, Any]
) -> list[str]:
    """Returns the leaves that `tensors` can fill, after checking them against the plan."""
    used, rows = plan.used(), []
    for name, spec in plan.tensors.items():
        pair = [name, spec.tied_to or name]
        if len(present := [other for other in pair if other in tensors.nodes]) == 1:
            tensors.tie(dict.fromkeys(pair, present[0]))
        elif present and name not in used and not _are_equal(tensors, *pair):
            rows.append((name, f"is no longer the same as {spec.tied_to}"))
    for name in used.keys() & tensors.nodes.keys():
        node, spec = tensors.nodes[name], plan.tensors[name]
        if node.shape != spec.shape or ("int" in node.dtype) != ("int" in spec.dtype):
            rows.append((name, f"is {type_name(node)}, wanted {spec.dtype}{list(spec.shape)}"))
    names = []
    for name, recipe in plan.recipes.items():
        absent = [s for t in recipe.tensors() for s in plan.stored(t) if s not in tensors.nodes]
        names += [] if absent else [name]
        rows += [(tensor, "is missing") for tensor in absent if strict or name not in known]
    if strict:
        rows += [
            (name, "is not in the mapping") for name in tensors.nodes if name not in plan.tensors
        ]
    if rows or not any(plan.recipes[name].tensors() for name in names):
        raise _misfit(tensors.label, [*dict.fromkeys(rows)] or [("every tensor", "is missing")])
    return names
