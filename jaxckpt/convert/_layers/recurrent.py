"""PyTorch's RNN, GRU and LSTM layers as the cells of Linen, NNX and Haiku."""

from jaxckpt.convert._layers.layout import LayerMatch, Layout, LeafParts
from jaxckpt.convert._layers.source import SourceLayer
from jaxckpt.convert._layers.target import TargetLayer
from jaxckpt.convert._transforms.parts import Part
from jaxckpt.convert._transforms.views import Transform, Transforms

_GATES = {4: "ifgo", 3: "rzn"}
_HAIKU_GATES = "igfo"
_TRANSPOSED: Transform = ("transpose", (1, 0))
_SIDES = {"i": "ih", "h": "hh"}


def matches(source: SourceLayer, target: TargetLayer) -> list[LayerMatch]:
    if source.kind != "recurrent" or refusal(source, target):
        return []
    (rows, inputs), hidden = source.shape("weight_ih"), source.shape("weight_hh")[1]
    shapes = {"weight_hh": (rows, hidden), "bias_ih": (rows,), "bias_hh": (rows,)}
    if not hidden or any(source.shape(r) != shapes[r] for r in shapes if r in source.tensors):
        return []
    if target.kind == "kernel":
        is_lstm = target.first.parts[-1] == "w" and rows == 4 * hidden and "bias" in target.leaves
        fits = is_lstm and target.shape() == (inputs + hidden, rows)
        return [LayerMatch(source, target, Layout(), _haiku_lstm(source, target))] if fits else []
    gates = {role[1:].partition(":")[0] for role in target.leaves}
    if target.kind != "recurrent" or gates not in ({""}, set(_GATES.get(rows // hidden, "?"))):
        return []
    width = rows // len(gates)
    parts: LeafParts = {}
    zeros: list[Part] = []
    for gate in sorted(gates):
        take = _rows(_GATES[rows // hidden].index(gate), width) if gate else ()
        for side, size in (("i", inputs), ("h", hidden)):
            leaf = target.leaves.get(f"{side}{gate}:weight")
            if leaf is None or leaf.shape != (size, width):
                return []
            parts[leaf] = [Part(source.tensors[f"weight_{_SIDES[side]}"], (*take, _TRANSPOSED))]
        biases = {
            s: target.leaves[role] for s in "ih" if (role := f"{s}{gate}:bias") in target.leaves
        }
        for side, leaf in biases.items():
            if len(biases) == 2:
                parts[leaf] = [Part(source.tensors.get(f"bias_{_SIDES[side]}"), take)]
            elif not gate and rows == 3 * hidden and "bias_hh" in source.tensors:
                # The reset gate multiplies the last third of the hidden bias, so no sum holds it.
                summed, other = _rows(0, 2 * hidden), source.tensors["bias_hh"]
                parts[leaf] = [Part(source.tensors["bias_ih"]), Part(other, summed, summed, "add")]
                zeros.append(Part(other, _rows(2, hidden)))
            else:
                parts[leaf] = _summed_biases(source, take)
    return [LayerMatch(source, target, Layout(), parts, tuple(zeros))]


def _rows(index: int, width: int) -> Transforms:
    return (("slice", (0, index * width, (index + 1) * width)),)


def _summed_biases(
    source: SourceLayer, take: Transforms, into: Transforms = (), offset: int = 0
) -> list[Part]:
    """A cell always has biases, so they are zero where PyTorch's has none."""
    first, second = (source.tensors.get(role) for role in ("bias_ih", "bias_hh"))
    added = [Part(second, take, into, "add")] if second else []
    return [Part(first, take, into, offset=offset), *added]


def _haiku_lstm(source: SourceLayer, target: TargetLayer) -> LeafParts:
    """One matrix over the inputs and the state, with its own order of gates."""
    inputs, hidden = source.shape("weight_ih")[1], source.shape("weight_hh")[1]
    weight, bias = [], []
    for index, gate in enumerate(_HAIKU_GATES):
        take = _rows(_GATES[4].index(gate), hidden)
        columns: Transform = ("slice", (1, index * hidden, (index + 1) * hidden))
        for role, start, stop in (("weight_ih", 0, inputs), ("weight_hh", inputs, inputs + hidden)):
            into: Transforms = (columns, ("slice", (0, start, stop)))
            weight.append(Part(source.tensors[role], (*take, _TRANSPOSED), into))
        # Haiku adds 1 to the forget gate as it runs.
        bias += _summed_biases(source, take, _rows(index, hidden), -1 if gate == "f" else 0)
    return {target.leaves["weight"]: weight, target.leaves["bias"]: bias}


def refusal(source: SourceLayer, target: TargetLayer) -> str | None:
    if source.kind != "recurrent":
        return None
    if "weight_hr" in source.tensors and target.kind == "recurrent":
        return "an LSTM with proj_size, and no Flax or Haiku cell has that projection"
    if "w_h" in target.leaves:
        return "a GRU, and Haiku's GRU is another function: it resets before its matrix, not after"
    return None
