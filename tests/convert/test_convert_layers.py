"""Each kind of layer, in each framework, by running and by name."""

import dataclasses
from collections.abc import Callable

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from converting import (
    abstract,
    assert_goes_back,
    call,
    error,
    linen_model,
    nnx_model,
    normal,
    proven,
    tokens,
    torch_model,
    torch_output,
)
from flax import linen as nn
from flax import nnx
from torch import nn as tnn

import jaxckpt

R = {"rngs": nnx.Rngs(0)}
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@dataclasses.dataclass
class Case:
    torch: Callable
    x: np.ndarray
    linen: Callable | None = None
    nnx: Callable | None = None
    haiku: Callable | None = None
    images: bool = False
    layouts: dict | None = None


def conv(rank, groups=1, outputs=6):
    window, pads, options = (3, 2, 3)[:rank], [(1, 1)] * rank, {"feature_group_count": groups}
    return Case(
        lambda: getattr(tnn, f"Conv{rank}d")(4, outputs, window, 2, 1, groups=groups),
        normal(2, *[6] * rank, 4),
        lambda: nn.Conv(outputs, window, 2, pads, **options),
        lambda: nnx.Conv(4, outputs, window, 2, padding=pads, **options, **R),
        lambda: hk.ConvND(rank, outputs, window, 2, padding=pads, **options),
        images=True,
    )


def conv_transpose(outputs, transpose_kernel):
    pads, options = [(1, 2), (1, 2)], {"transpose_kernel": transpose_kernel}
    form = "transpose_kernel" if transpose_kernel else "conv_transpose"
    return Case(
        lambda: tnn.ConvTranspose2d(4, outputs, 3, 2, 1, output_padding=1),
        normal(2, 6, 6, 4),
        lambda: nn.ConvTranspose(outputs, (3, 3), (2, 2), pads, **options),
        lambda: nnx.ConvTranspose(4, outputs, (3, 3), (2, 2), padding=pads, **options, **R),
        None if transpose_kernel else lambda: hk.Conv2DTranspose(outputs, 3, 2, padding=pads),
        images=True,
        layouts={"layer": form} if outputs == 4 else None,
    )


def haiku_rnn(core):
    def run(x):
        cell = core()
        return hk.dynamic_unroll(cell, x, cell.initial_state(len(x)), time_major=False)[0]

    return lambda: run


def recurrent(cls, linen_cell, nnx_cell, haiku=None, **options):
    return Case(
        lambda: cls(4, 6, batch_first=True, **options),
        normal(2, 5, 4),
        lambda: nn.RNN(linen_cell(6)),
        nnx_cell and (lambda: nnx.RNN(nnx_cell(4, 6, **R))),
        haiku and haiku_rnn(haiku),
    )


def relu_cell(cls):
    return lambda *args, **kwargs: cls(*args, activation_fn=jax.nn.relu, **kwargs)


def weight_normed(wrap, keep):
    def flax(layer, library, **options):
        return library.WeightNorm(layer, **options) if keep else layer

    def in_nnx():
        return flax(nnx.Conv(4, 6, 3, padding="VALID", **R), nnx, **R)

    return Case(
        lambda: wrap(tnn.Conv1d(4, 6, 3)),
        normal(2, 6, 4),
        lambda: flax(nn.Conv(6, 3, padding="VALID"), nn),
        in_nnx if hasattr(nnx, "WeightNorm") or not keep else None,
        None if keep else lambda: hk.Conv1D(6, 3, padding="VALID"),
        images=True,
    )


def haiku_attention(x):
    return hk.MultiHeadAttention(2, 4, w_init=hk.initializers.RandomNormal())(x, x, x)


class OwnWeightNorm(nn.Module):
    @nn.compact
    def __call__(self, x):
        v = self.param("weight_v", nn.initializers.ones, (8, 3))
        g = self.param("weight_g", nn.initializers.ones, (3,))
        return x @ (g * v / jnp.linalg.norm(v, axis=0)) + self.param(
            "bias", nn.initializers.ones, (3,)
        )


SEQUENCE, IMAGES = normal(2, 5, 8), normal(2, 6, 6, 4)
CASES = {
    "linear": Case(
        lambda: tnn.Linear(8, 3),
        SEQUENCE,
        lambda: nn.Dense(3),
        lambda: nnx.Linear(8, 3, **R),
        lambda: hk.Linear(3),
    ),
    "square linear": Case(
        lambda: tnn.Linear(8, 8, bias=False),
        SEQUENCE,
        lambda: nn.Dense(8, use_bias=False),
        lambda: nnx.Linear(8, 8, use_bias=False, **R),
        lambda: hk.Linear(8, with_bias=False),
    ),
    "square embedding": Case(
        lambda: tnn.Embedding(11, 11),
        tokens(2, 5),
        lambda: nn.Embed(11, 11),
        lambda: nnx.Embed(11, 11, **R),
        lambda: hk.Embed(11, 11),
    ),
    "conv1d": conv(1),
    "conv2d": conv(2),
    "square conv2d": conv(2, outputs=4),
    "conv3d": conv(3),
    "grouped conv": conv(2, groups=2),
    "depthwise conv": conv(2, groups=4, outputs=8),
    "conv transpose": conv_transpose(6, False),
    "square conv transpose": conv_transpose(4, False),
    "conv transpose, transpose_kernel": conv_transpose(6, True),
    "square conv transpose, transpose_kernel": conv_transpose(4, True),
    "layer norm": Case(
        lambda: tnn.LayerNorm(8),
        SEQUENCE,
        lambda: nn.LayerNorm(1e-5),
        lambda: nnx.LayerNorm(8, epsilon=1e-5, **R),
        lambda: hk.LayerNorm(-1, True, True),
    ),
    "layer norm over an image": Case(
        lambda: tnn.LayerNorm([4, 6, 6]),
        IMAGES,
        lambda: nn.LayerNorm(1e-5, reduction_axes=(1, 2, 3), feature_axes=(1, 2, 3)),
        images=True,
    ),
    "group norm": Case(
        lambda: tnn.GroupNorm(2, 4),
        IMAGES,
        lambda: nn.GroupNorm(2, epsilon=1e-5),
        lambda: nnx.GroupNorm(4, 2, epsilon=1e-5, **R),
        lambda: hk.GroupNorm(2),
        images=True,
    ),
    "rms norm": Case(
        lambda: tnn.RMSNorm(8, 1e-6),
        SEQUENCE,
        nn.RMSNorm,
        lambda: nnx.RMSNorm(8, **R),
        lambda: hk.RMSNorm(-1, 1e-6),
    ),
    "batch norm": Case(
        lambda: tnn.BatchNorm2d(4),
        IMAGES,
        lambda: nn.BatchNorm(use_running_average=True),
        lambda: nnx.BatchNorm(4, **R),
        lambda: lambda x: hk.BatchNorm(True, True, 0.9)(x, is_training=hk.running_init()),
        images=True,
    ),
    "batch norm without weights": Case(
        lambda: tnn.BatchNorm2d(4, affine=False),
        IMAGES,
        lambda: nn.BatchNorm(use_running_average=True, use_bias=False, use_scale=False),
        images=True,
    ),
    "attention": Case(
        lambda: tnn.MultiheadAttention(8, 2, batch_first=True),
        SEQUENCE,
        lambda: nn.MultiHeadDotProductAttention(2),
        lambda: nnx.MultiHeadAttention(2, 8, decode=False, **R),
        lambda: haiku_attention,
    ),
    "lstm": recurrent(tnn.LSTM, nn.LSTMCell, nnx.LSTMCell, lambda: hk.LSTM(6)),
    "optimised lstm": recurrent(tnn.LSTM, nn.OptimizedLSTMCell, nnx.OptimizedLSTMCell),
    "lstm without biases": recurrent(
        tnn.LSTM, nn.LSTMCell, nnx.OptimizedLSTMCell, lambda: hk.LSTM(6), bias=False
    ),
    "gru": recurrent(tnn.GRU, nn.GRUCell, None),
    "gru without biases": recurrent(tnn.GRU, nn.GRUCell, nnx.GRUCell, bias=False),
    "rnn": recurrent(
        tnn.RNN,
        relu_cell(nn.SimpleCell),
        relu_cell(nnx.SimpleCell),
        lambda: hk.VanillaRNN(6),
        nonlinearity="relu",
    ),
    "folded weight_norm": weight_normed(tnn.utils.weight_norm, keep=False),
    "folded parametrization": weight_normed(tnn.utils.parametrizations.weight_norm, keep=False),
    "kept weight_norm": weight_normed(tnn.utils.parametrizations.weight_norm, keep=True),
    "weight_norm written out": Case(
        lambda: tnn.utils.parametrizations.weight_norm(tnn.Linear(8, 3)), SEQUENCE, OwnWeightNorm
    ),
    "prelu": Case(tnn.PReLU, SEQUENCE, nn.PReLU, getattr(nnx, "PReLU", None)),
}


def forward(self, x):
    y = self.layer(*[x] * (3 if isinstance(self.layer, tnn.MultiheadAttention) else 1))
    return y[0] if isinstance(y, tuple) else y


def models(name, framework):
    """Returns the torch module, the model to call, and the target that needs no sample."""
    case = CASES[name]
    module, make = torch_model(forward, layer=case.torch()), getattr(case, framework)
    if framework == "linen":
        model = linen_model(lambda self, x: make()(x))
        return module, model, abstract(model, case.x)
    if framework == "nnx":
        model = nnx_model(lambda self, x: self.inner(x), inner=make())
        return module, model, model
    model = hk.transform_with_state(lambda x: make()(jnp.asarray(x)))
    return module, model, model.init(jax.random.key(0), case.x)


def cases(*frameworks):
    pairs = [(name, f) for name, case in CASES.items() for f in frameworks if getattr(case, f)]
    return pytest.mark.parametrize(("name", "framework"), pairs)


@cases("linen", "nnx")
def test_layer_converts_by_running(name, framework):
    module, model, _ = models(name, framework)
    proven(module, model, CASES[name].x, CASES[name].images)


@cases("linen", "nnx", "haiku")
def test_layer_converts_from_a_file_and_through_json(name, framework, tmp_path):
    case, (module, model, target) = CASES[name], models(name, framework)
    torch.save(module.state_dict(), tmp_path / "weights.pt")
    conversion = jaxckpt.from_torch(tmp_path / "weights.pt", target, layouts=case.layouts)
    assert conversion.error is None
    again = jaxckpt.Conversion.from_json(conversion.to_json(), target)
    for weights in (conversion.weights, again.apply(tmp_path / "weights.pt")):
        assert error(call(model, weights, case.x), torch_output(module, case.x, case.images)) < 2e-6
    assert_goes_back(conversion, module, case.x, case.images)


def test_haiku_statistics_take_a_training_step_as_torchs_do():
    module = torch_model(forward, layer=tnn.BatchNorm2d(4))
    model = hk.transform_with_state(lambda x: hk.BatchNorm(True, True, 0.9)(x, is_training=True))
    weights = jaxckpt.from_torch(module, model.init(None, IMAGES)).weights
    _, state = model.apply(*weights, None, IMAGES)
    torch_output(module.train(), IMAGES, images=True)
    mean = state["batch_norm/~/mean_ema"]["average"].ravel()
    assert error(mean, module.layer.running_mean.numpy()) < 1e-6


@pytest.mark.parametrize("framework", ["linen", "nnx"])
def test_attention_over_keys_of_another_width(framework):
    module = torch_model(
        lambda self, x: self.attention(x, x[..., :3], x[..., 3:6])[0],
        attention=tnn.MultiheadAttention(8, 2, kdim=3, vdim=3, batch_first=True),
    )

    def attend(layer, x):
        return layer(x, x[..., :3], x[..., 3:6])

    if framework == "linen":
        model = linen_model(lambda self, x: attend(nn.MultiHeadDotProductAttention(2), x))
    else:
        layer = nnx.MultiHeadAttention(2, 8, in_kv_features=3, decode=False, **R)
        model = nnx_model(lambda self, x: attend(self.layer, x), layer=layer)
    proven(module, model, SEQUENCE)
    target = model if framework == "nnx" else abstract(model, SEQUENCE)
    weights = jaxckpt.from_torch(module.state_dict(), target).weights
    assert error(call(model, weights, SEQUENCE), torch_output(module, SEQUENCE)) < 2e-6


REFUSED = {
    "b_hn": (Case(CASES["gru"].torch, normal(2, 5, 4), nnx=CASES["gru without biases"].nnx), "nnx"),
    "Haiku's GRU": (
        Case(CASES["gru"].torch, normal(2, 5, 4), haiku=haiku_rnn(lambda: hk.GRU(6))),
        "haiku",
    ),
    "PReLU with 8 slopes": (Case(lambda: tnn.PReLU(8), normal(2, 8), nn.PReLU), "linen"),
    "spectral_norm": (
        dataclasses.replace(
            CASES["linear"], torch=lambda: tnn.utils.spectral_norm(tnn.Linear(8, 3))
        ),
        "linen",
    ),
    "proj_size": (recurrent(tnn.LSTM, nn.LSTMCell, None, proj_size=3), "linen"),
    "ConvTranspose with 2 groups": (
        dataclasses.replace(
            conv_transpose(6, False), torch=lambda: tnn.ConvTranspose2d(4, 6, 3, groups=2)
        ),
        "linen",
    ),
}


@pytest.mark.skipif(not hasattr(nnx, "WeightNorm"), reason="this Flax has no nnx.WeightNorm")
def test_negative_gain_is_refused_for_nnxs_weight_norm():
    module, model, _ = models("kept weight_norm", "nnx")
    module.layer.parametrizations.weight.original0.data[0] *= -1
    with pytest.raises(jaxckpt.ConversionError, match="layer has a negative weight_norm gain"):
        jaxckpt.from_torch(module, model, sample=CASES["kept weight_norm"].x)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("reason", REFUSED)
def test_what_the_target_cannot_hold_is_refused_by_name(reason, monkeypatch):
    case, framework = REFUSED[reason]
    monkeypatch.setitem(CASES, reason, case)
    module, model, target = models(reason, framework)
    with pytest.raises(jaxckpt.ConversionError, match=f"layer.*{reason}"):
        jaxckpt.from_torch(module.state_dict(), target)
    if framework != "haiku":
        with pytest.raises(jaxckpt.ConversionError, match=f"layer.*{reason}"):
            jaxckpt.from_torch(module, model, sample=case.x)
