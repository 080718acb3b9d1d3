"""Conversion from a file or a state dict: what names and shapes settle, and what they must not."""

import ast
import re

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers as hf
from converting import (
    abstract,
    assert_goes_back,
    call,
    error,
    linen_model,
    nnx_model,
    normal,
    randomised,
    tokens,
    torch_model,
    torch_output,
)
from flax import linen as nn
from flax import nnx
from flax.core import FrozenDict
from helpers import python
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from nets import layer_list
from torch import nn as tnn

import jaxckpt

R = {"rngs": nnx.Rngs(0)}
X, SEQUENCE, IMAGES = normal(2, 6), normal(2, 5, 6), normal(2, 8, 8, 3)


def zeros(**shapes):
    """A bare tree of dense layers with these kernels."""
    return {name: {"kernel": jnp.zeros(shape)} for name, shape in shapes.items()}


def weights(**shapes):
    return {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}


def converts(module, model, x, images=False, source=None, **rules):
    target = abstract(model, x) if isinstance(model, nn.Module) else model
    target = model.init(jax.random.key(0), x) if isinstance(model, tuple) else target
    conversion = jaxckpt.from_torch(source or module.state_dict(), target, **rules)
    assert error(call(model, conversion.weights, x), torch_output(module, x, images)) < 2e-6
    return conversion


def converts_as_advised(module, model, x, images=False, source=None, rounds=1):
    """Pastes in the entries that each error prints, and returns the errors."""
    rules, messages = {"rename": [], "layouts": {}}, []
    for _ in range(rounds):
        with pytest.raises(jaxckpt.ConversionError) as caught:
            converts(module, model, x, images, source, **rules)
        messages.append(str(caught.value))
        if match := re.search(r"rename=(\[\n.*?\n  \])", messages[-1], re.DOTALL):
            rules["rename"] += ast.literal_eval(match[1])
        else:
            rules["layouts"] |= ast.literal_eval(re.search(r"layouts=(\{.*\})", messages[-1])[1])
    conversion = converts(module, model, x, images, source, **rules)
    if source is None:
        assert_goes_back(conversion, module, x, images)
    return "\n".join(messages)


def stack(depth):
    """Blocks of two square layers, so that shapes tell nothing."""

    def block():
        return torch_model(
            lambda self, x: x + self.fc2(self.fc1(x).tanh()) / 4,
            fc1=tnn.Linear(6, 6),
            fc2=tnn.Linear(6, 6),
        )

    blocks = tnn.Sequential(*(block() for _ in range(depth)))
    return torch_model(lambda self, x: self.blocks(x), blocks=blocks)


class Block(nn.Module):
    names: tuple = ("fc1", "fc2")

    @nn.compact
    def __call__(self, x, _=None):
        hidden = nn.tanh(nn.Dense(6, name=self.names[0])(x))
        return x + nn.Dense(6, name=self.names[1])(hidden) / 4, None


def linen_stack(depth, names=("fc1", "fc2")):
    def forward(self, x):
        for _ in range(depth):
            x, _ = Block(names)(x)
        return x

    return linen_model(forward)


def test_twelve_blocks_from_a_sorted_file_without_torch(tmp_path):
    module, model = stack(12), linen_stack(12)
    safetensors.torch.save_file(module.state_dict(), tmp_path / "model.safetensors")
    jaxckpt.save(tmp_path / "like", model.init(jax.random.key(0), X))
    code = """
        import jaxckpt
        conversion = jaxckpt.from_torch(sys.argv[1], jaxckpt.load(sys.argv[1] + "/like"))
        jaxckpt.save(sys.argv[1] + "/result", conversion.weights)
        assert "flax" not in sys.modules
    """
    python(code, tmp_path, without=["torch"])
    assert error(model.apply(jaxckpt.load(tmp_path / "result"), X), torch_output(module, X)) < 2e-6


def test_nnx_lists_and_haiku_scopes_need_no_rules():
    def block():
        layers = {name: nnx.Linear(6, 6, **R) for name in ("fc2", "fc1")}
        return nnx_model(lambda self, x: x + self.fc2(nn.tanh(self.fc1(x))) / 4, **layers)

    blocks = nnx.Sequential(*(block() for _ in range(3)))
    converts(stack(3), nnx_model(lambda self, x: self.blocks(x), blocks=blocks), X)

    class Net(hk.Module):
        def __call__(self, x):
            for index in range(3):
                with hk.name_scope(f"blocks_{index}"):
                    x += hk.Linear(6, name="fc2")(nn.tanh(hk.Linear(6, name="fc1")(x))) / 4
            return x

    conversion = converts(stack(3), hk.transform_with_state(lambda x: Net()(jnp.asarray(x))), X)
    assert "the root in the source is net in the target." in conversion.report.assumptions


def test_open_choice_lists_the_candidates_and_the_renames_that_settle_it():
    message = converts_as_advised(stack(12), linen_stack(12, (None, None)), X)
    assert "leave a choice for 24 layers" in message
    assert re.search(r"Block_0/Dense_0 +float32\[6,6\] fits blocks.0.fc1, blocks.0.fc2", message)
    assert message.count('(r"^blocks') == 2


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (["dense1", "dense2"], ["Dense_0", "Dense_1"]),
        (["linear_1", "linear_2"], ["linear", "linear_1"]),
        (["layers.0", "layers.2", "layers.4"], ["layers_0", "layers_1", "layers_2"]),
        (["unit.dense1", "unit.dense2"], ["Residual_0/Dense_0", "Residual_0/Dense_1"]),
        (["student.fc", "teacher.fc"], ["fc"]),
    ],
)
def test_names_that_only_look_alike_are_not_trusted(theirs, ours):
    source, target = weights(**dict.fromkeys(theirs, (6, 6))), zeros(**dict.fromkeys(ours, (6, 6)))
    with pytest.raises(jaxckpt.ConversionError, match="leave a choice"):
        jaxckpt.from_torch(source, target, strict=False)


def test_sequential_with_activations_converts_as_advised():
    module = randomised(
        tnn.Sequential(*[m for _ in range(3) for m in (tnn.Linear(6, 6), tnn.Tanh())])
    )
    layers = layer_list(nnx.Linear(6, 6, **R) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = nn.tanh(layer(x))
        return x

    converts_as_advised(module, nnx_model(forward, layers=layers), X)


@pytest.mark.parametrize(
    "rename",
    [
        [("fc1", "a"), ("fc2", "b")],
        {r"fc1\.weight": "a/kernel", r"fc1\.bias": "a/bias", re.compile("fc2"): "b"},
        [(r"^blocks\.0\.fc1", "params/Block_0/a"), (r"fc(\d)", lambda match: "_ab"[int(match[1])])],
    ],
)
def test_rename_in_each_spelling(rename):
    converts(stack(2), linen_stack(2, ("a", "b")), X, rename=rename)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ["blocks", None])
def test_stacked_layers(axis, name):
    options = {"variable_axes": {"params": axis}, "split_rngs": {"params": True}, "length": 12}
    model = linen_model(lambda self, x: nn.scan(Block, **options)(name=name)(x, None)[0])
    assert_goes_back(converts(stack(12), model, X), stack(12), X)


def test_stacked_layers_with_default_names_convert_as_advised():
    options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 4}
    model = linen_model(lambda self, x: nn.scan(Block, **options)((None, None))(x, None)[0])
    converts_as_advised(stack(4), model, X)


def lstm():
    rnn = tnn.LSTM(6, 3, 2, batch_first=True, bidirectional=True)
    return torch_model(lambda self, x: self.rnn(x)[0], rnn=rnn)


def test_deep_bidirectional_lstm():
    def layer():
        return nnx.Bidirectional(*(nnx.RNN(nnx.LSTMCell(6, 3, **R)) for _ in range(2)))

    model = nnx_model(lambda self, x: self.rnn(x), rnn=nnx.Sequential(layer(), layer()))
    converts(lstm(), model, SEQUENCE)

    def forward(self, x):
        for _ in range(2):
            x = nn.Bidirectional(*(nn.RNN(nn.OptimizedLSTMCell(3)) for _ in range(2)))(x)
        return x

    converts_as_advised(lstm(), linen_model(forward), SEQUENCE)


@pytest.mark.parametrize("sorted_file", [False, True])
def test_dense_layer_after_a_flatten_is_asked_about(sorted_file):
    module = tnn.Sequential(tnn.Conv2d(3, 4, 3), tnn.Flatten(), tnn.Linear(144, 5))
    source = dict(sorted(randomised(module).state_dict().items())) if sorted_file else None
    model = linen_model(
        lambda self, x: nn.Dense(5)(nn.Conv(4, (3, 3), padding="VALID")(x).reshape(len(x), -1))
    )
    assert '"flatten:4"' in converts_as_advised(randomised(module), model, IMAGES, True, source)


def test_norm_and_fused_layer_after_a_flatten_are_asked_about_too():
    def forward(self, x):
        a, b = self.both(self.norm(self.conv(x).flatten(1))).chunk(2, 1)
        return a.tanh() * b

    def flax(self, x):
        x = nn.BatchNorm(True)(nn.Conv(4, (3, 3), padding="VALID")(x).reshape(len(x), -1))
        return nn.tanh(nn.Dense(5)(x)) * nn.Dense(5)(x)

    layers = {"conv": tnn.Conv2d(3, 4, 3), "norm": tnn.BatchNorm1d(144)}
    module = torch_model(forward, **layers, both=tnn.Linear(144, 10))
    converts_as_advised(module, linen_model(flax), IMAGES, images=True, rounds=3)


def test_dense_layer_before_an_unflatten_is_asked_about():
    module = tnn.Sequential(tnn.Linear(6, 72), tnn.Unflatten(1, (8, 3, 3)), tnn.Conv2d(8, 2, 1))
    model = linen_model(lambda self, x: nn.Conv(2, (1, 1))(nn.Dense(72)(x).reshape(-1, 3, 3, 8)))
    assert '"unflatten:8"' in converts_as_advised(randomised(module), model, X, images=True)


def test_square_transposed_convolution_is_asked_about():
    model = linen_model(lambda self, x: nn.ConvTranspose(3, (2, 2), (2, 2))(x))
    module = randomised(tnn.Sequential(tnn.ConvTranspose2d(3, 3, 2, 2)))
    assert "'transpose_kernel' or 'conv'" in converts_as_advised(module, model, IMAGES, True)


def test_fused_layer_is_asked_about_in_either_direction():
    def forward(self, x):
        q, k, v = self.qkv(x).split([6, 2, 2], -1) if fused else (self.q(x), self.k(x), self.v(x))
        return q + (k * v.tanh()).repeat(1, 3)

    def flax(self, x):
        if fused:
            q, k, v = (
                nn.Dense(n, name=name)(x) for name, n in (("query", 6), ("key", 2), ("value", 2))
            )
        else:
            q, k, v = jnp.split(nn.Dense(10, name="all")(x), [6, 8], -1)
        return q + jnp.tile(k * nn.tanh(v), 3)

    fused = True
    message = converts_as_advised(torch_model(forward, qkv=tnn.Linear(6, 10)), linen_model(flax), X)
    assert '"split:query=6,key=2,value=2"' in message
    fused, layers = False, {"k": tnn.Linear(6, 2), "v": tnn.Linear(6, 2), "q": tnn.Linear(6, 6)}
    assert "join:q=6,k=2,v=2" in converts_as_advised(
        torch_model(forward, **layers), linen_model(flax), X
    )


def test_split_head_by_head():
    def forward(self, x):
        a, b = (t.flatten(1) for t in self.both(x).unflatten(1, (2, -1)).chunk(2, -1))
        return F.silu(a) * b

    model = linen_model(
        lambda self, x: nn.silu(nn.Dense(4, name="a")(x)) * nn.Dense(4, name="b")(x)
    )
    converts(torch_model(forward, both=tnn.Linear(6, 8)), model, X, layouts={"both": "split:a,b:2"})


def test_gpt2s_file_with_its_masks_square_conv1d_and_absent_head(tmp_path):
    config = hf.GPT2Config(n_embd=8, n_layer=2, n_head=2, vocab_size=11, n_positions=16)
    module = randomised(hf.GPT2LMHeadModel(config))
    state = dict(module.transformer.state_dict())
    state |= {f"h.{i}.attn.bias": torch.ones(1, 1, 16, 16).tril() for i in range(2)}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x):
            attention = nn.MultiHeadDotProductAttention(2, name="attn")
            x += attention(nn.LayerNorm(1e-5, name="ln_1")(x), mask=nn.make_causal_mask(x[..., 0]))
            return x + nn.Dense(8)(nn.gelu(nn.Dense(32)(nn.LayerNorm(1e-5, name="ln_2")(x))))

    def forward(self, ids):
        x = nn.Embed(11, 8, name="wte")(ids) + nn.Embed(16, 8, name="wpe")(jnp.arange(5))
        x = Layer(name="h_1")(Layer(name="h_0")(x))
        return nn.Dense(11, False, name="lm_head")(nn.LayerNorm(1e-5, name="ln_f")(x))

    model, ids = linen_model(forward), tokens(2, 5)
    with pytest.raises(jaxckpt.ConversionError) as caught:
        jaxckpt.from_torch(tmp_path, model, sample=ids)
    layouts = ast.literal_eval(re.search(r"layouts=(\{.*\})", str(caught.value))[1])
    tied = ast.literal_eval(re.search(r"tied=(\{.*\})", str(caught.value))[1])
    conversion = jaxckpt.from_torch(tmp_path, model, sample=ids, layouts=layouts, tied=tied)
    expected = module(torch.tensor(ids)).logits.detach().numpy()
    assert error(model.apply(conversion.weights, ids), expected) < 2e-6
    assert conversion.report.skipped == ["h/0/attn/bias", "h/1/attn/bias"]
    assert "not transposed, as the layers near them are: h.0.attn.c_proj" in str(conversion.report)
    assert all(torch.equal(conversion.to_torch()[name], tensor) for name, tensor in state.items())


def test_square_matrix_is_a_linear_by_assumption_and_in_doubt_among_mixed_layers():
    conversion = jaxckpt.from_torch(source := weights(a=(6, 6)), zeros(a=(6, 6)))
    np.testing.assert_array_equal(conversion.weights["a"]["kernel"], source["a.weight"].T)
    assert "like a Linear's" in conversion.report.assumptions[0]
    source, target = weights(a=(6, 6), b=(2, 6), c=(6, 3)), zeros(a=(6, 6), b=(6, 2), c=(6, 3))
    with pytest.raises(jaxckpt.ConversionError, match=r"a +is square.*'linear' or 'in_out'"):
        jaxckpt.from_torch(source, target)
    kernel = jaxckpt.from_torch(source, target, layouts={"a": "in_out"}).weights["a"]["kernel"]
    np.testing.assert_array_equal(kernel, source["a.weight"])


def test_leftovers_are_an_error_or_in_the_report():
    source = weights(body=(5, 6), head=(3, 5), extra=(7, 7))
    target = jax.tree.map(jnp.ones_like, zeros(body=(6, 5), head=(5, 4), new=(2, 9)))
    with pytest.raises(jaxckpt.ConversionError, match="in 3 places") as caught:
        jaxckpt.from_torch(source, target)
    assert "head is float32[3,5], wanted float32[5,4]" in str(caught.value)
    conversion = jaxckpt.from_torch(source, target, strict=False)
    report = conversion.report
    assert (report.loaded, report.mismatched) == (["body/kernel"], ["head/kernel"])
    assert (report.missing, report.unexpected) == (["new/kernel"], ["extra/weight"])
    assert conversion.weights["head"]["kernel"] is target["head"]["kernel"]
    with pytest.raises(jaxckpt.ConversionError, match="Nothing was loaded"):
        jaxckpt.from_torch(weights(extra=(7, 7)), target, strict=False)


def test_skip_takes_whole_components_and_both_sides():
    source = weights(multi_head_attention=(5, 6), fc=(3, 5))
    target = zeros(multi_head_attention=(6, 5), head=(5, 3))
    for skip in ("head", ["fc"], re.compile("(?i)HEAD/kernel")):
        report = jaxckpt.from_torch(source, target, rename=[("fc", "head")], skip=skip).report
        assert report.loaded == ["multi_head_attention/kernel"]
        assert report.skipped == ["head/kernel", "fc/weight"]


def test_result_takes_the_targets_containers_dtypes_and_shardings():
    sharding = NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec(None, "x"))
    sharded = jax.ShapeDtypeStruct((6, 4), jnp.bfloat16, sharding=sharding)
    target = FrozenDict(params={"a": {"kernel": sharded}, "b": {"kernel": np.zeros((2, 3), "f")}})
    source = {"epoch": 3, "model": weights(**{"module.a": (4, 6), "module.b": (3, 2)})}
    conversion = jaxckpt.from_torch(source, target)
    a, b = (conversion.weights["params"][name]["kernel"] for name in "ab")
    assert (type(conversion.weights), a.sharding, type(b)) == (FrozenDict, sharding, np.ndarray)
    np.testing.assert_array_equal(
        a.astype("f"), source["model"]["module.a.weight"].T.bfloat16().float()
    )
    assert "narrower dtypes" in conversion.report.assumptions[-1]
    assert not np.shares_memory(b, source["model"]["module.b.weight"].numpy())


def test_values_that_the_targets_dtype_cannot_hold_are_refused():
    target = {"a": {"kernel": jnp.zeros((3, 2), jnp.float16)}}
    with pytest.raises(jaxckpt.ConversionError, match="a/kernel is float16, which cannot hold"):
        jaxckpt.from_torch({"a.weight": torch.full((2, 3), 1e6)}, target)
    with pytest.raises(jaxckpt.ConversionError, match=r"a is int8\[2,3\]"):
        jaxckpt.from_torch({"a.weight": torch.ones((2, 3), dtype=torch.int8)}, target)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": ("a", "b")}, "rename takes a list of"),
        ({"rename": [("(", "b")]}, "rename has the bad regex"),
        ({"rename": [("a", r"\3")]}, "bad replacement"),
        ({"rename": [(".*", "x")]}, "gives a.weight and a.bias the same name"),
        ({"skip": "["}, "skip has the bad regex"),
        ({"layouts": {"a": "flaten:2"}}, "Did you mean 'flatten'"),
        ({"layouts": {"a": "flatten"}}, "not of the form 'flatten:16'"),
        ({"layouts": {"a": "flatten:4"}}, "flatten does not fit a"),
        ({"layouts": {"a": "split:b,c"}}, "does not divide the 5 outputs"),
        ({"layouts": {"z": "linear"}}, "matches no layer"),
        ({"tied": {"b.weight": "a.wieght"}}, "Did you mean 'a.weight'"),
        ({"torch_sample": X}, "needs sample="),
        ({"tolerance": 0}, "positive number"),
        ({"target": nn.Dense(5)}, "A Linen module needs sample="),
        ({"target": 3}, "The target must be"),
        ({"source": [1]}, "The source must be"),
        ({"source": tnn.Linear(6, 5), "sample": X}, "must be a Linen or NNX module"),
    ],
)
def test_bad_argument_is_named(options, message):
    source = {"a.weight": torch.ones(5, 6), "a.bias": torch.ones(5)}
    target = {"a": {"kernel": jnp.zeros((6, 5)), "bias": jnp.zeros(5)}}
    with pytest.raises(jaxckpt.CheckpointError, match=re.escape(message)):
        jaxckpt.from_torch(**{"source": source, "target": target, **options})
