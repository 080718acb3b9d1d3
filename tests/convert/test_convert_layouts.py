"""Patterns, offsets and rotary layouts. Expected leaves are written out by hand in NumPy."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from converting import error, nnx_model, normal, torch_model, torch_output
from flax import nnx
from torch import nn as tnn

import jaxckpt
from jaxckpt._cli import main

A, B, BIAS = normal(16, 6), normal(16, 6, seed=1), normal(16, seed=2)
# Two heads of 8: each row of the first half, followed by its partner in the second.
PAIRED = [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15]
BY_HEAD = "(h d) e -> h e d"


def by_head(matrix):
    return np.stack([matrix[start : start + 8].T for start in range(0, len(matrix), 8)])


# The tensors, the layouts, and the leaves that must result.
CASES = {
    "pattern": ({"q.weight": A}, {"q": BY_HEAD}, {"q": {"w": by_head(A)}}),
    "bare leaf, paired by shape": ({"q.weight": A}, {"table": BY_HEAD}, {"table": by_head(A)}),
    "bias follows": (
        {"q.weight": A, "q.bias": BIAS},
        {"q": BY_HEAD},
        {"q": {"kernel": by_head(A), "bias": BIAS.reshape(2, 8)}},
    ),
    "bias has its own": (
        {"q.weight": A, "q.bias": BIAS},
        {"q": ["(h d) -> d h", "(h d) e -> e d h"]},
        {"q": {"kernel": by_head(A).transpose(1, 2, 0), "bias": BIAS.reshape(2, 8).T}},
    ),
    "only the bias has one": (
        {"q.weight": A, "q.bias": BIAS},
        {"q": "(h d) -> d h"},
        {"q": {"kernel": A.T, "bias": BIAS.reshape(2, 8).T}},
    ),
    "ellipsis": (
        {"q.weight": A, "q.bias": BIAS},
        {"q": "(h d) ... -> ... h d"},
        {"q": {"kernel": A.T.reshape(6, 2, 8), "bias": BIAS.reshape(2, 8)}},
    ),
    "chain": (
        {"q.weight": A},
        {"q": ["(h d) e -> h d e", "a b c -> a 1 c b"]},
        {"q": {"w": by_head(A)[:, None]}},
    ),
    "later entry wins": (
        {"m.q.weight": A, "m.o.weight": B},
        {"m": BY_HEAD, "o": "(h d) e -> e (h d)"},
        {"m": {"q": {"w": by_head(A)}, "o": {"w": B.T}}},
    ),
    "join": (
        {"k.weight": A, "v.weight": B},
        {"kv": ["join:v,k", "(c h d) e -> c h e d"], "k": "rope:2"},
        {"kv": np.stack([by_head(B), by_head(A[PAIRED])])},
    ),
    "rope of a joined layer": (
        {"q.weight": A, "k.weight": B},
        {"qk": "join:q,k rope:4"},
        {"qk": {"kernel": np.concatenate([A[PAIRED], B[PAIRED]]).T}},
    ),
    "experts": (
        {"moe.experts.0.up.weight": A, "moe.experts.1.up.weight": B},
        {"w_up": ["join:experts.0.up,experts.1.up", "(n f) e -> n e f"]},
        {"moe": {"w_up": np.stack([A.T, B.T])}},
    ),
    "split": (
        {"qv.weight": np.concatenate([A, B])},
        {"qv": ["split:query,value", BY_HEAD], "query": "rope:2"},
        {"query": {"w": by_head(A[PAIRED])}, "value": {"w": by_head(B)}},
    ),
    "rope": (
        {"q.weight": A, "q.bias": BIAS},
        {"q": "rope:2"},
        {"q": {"kernel": A[PAIRED].T, "bias": BIAS[PAIRED]}},
    ),
    "unrope": ({"q.weight": A[PAIRED]}, {"q": "unrope:2"}, {"q": {"kernel": A.T}}),
    "rope of (in, out)": (
        {"q.weight": A.T},
        {"q": "in_out rope:2"},
        {"q": {"kernel": A[PAIRED].T}},
    ),
    "rope of a norm": (
        {"n.weight": BIAS},
        {"n": "rope:2 1+weight"},
        {"n": {"scale": BIAS[PAIRED] + 1}},
    ),
    "rope after a pattern": (
        {"q.weight": A},
        {"q": [BY_HEAD, "rope:2"]},
        {"q": {"w": by_head(A[PAIRED])}},
    ),
    "1+scale": (
        {"n.weight": BIAS, "n.bias": BIAS[::-1].copy()},
        {"n": "1+scale"},
        {"n": {"scale": BIAS - 1, "bias": BIAS[::-1]}},
    ),
    "scanned": (
        {"layers.0.q.weight": A, "layers.1.q.weight": B},
        {"q": ["rope:2", BY_HEAD]},
        {"layers": {"q": {"w": np.stack([by_head(A[PAIRED]), by_head(B[PAIRED])])}}},
    ),
}


def like(tree):
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def assert_close(actual, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), actual, wanted)


@pytest.mark.parametrize("name", CASES)
def test_layout_converts_is_stored_and_goes_back(name):
    source, layouts, wanted = CASES[name]
    conversion = jaxckpt.from_torch(source, like(wanted), layouts=layouts)
    assert_close(conversion.weights, wanted)
    stored = jaxckpt.Conversion.from_json(conversion.to_json())
    assert_close(stored.apply(source), wanted)
    assert_close({key: value.numpy() for key, value in stored.to_torch(wanted).items()}, source)


def test_moments_are_rearranged_like_their_weights_but_get_no_offset():
    module = torch_model(
        lambda self, x: self.q(self.n(x)), n=tnn.RMSNorm(6), q=tnn.Linear(6, 16, bias=False)
    )
    adam = torch.optim.Adam(module.parameters())
    module(torch.tensor(B)).square().sum().backward()
    adam.step()
    target = {"n": {"scale": jnp.zeros(6)}, "q": {"w": jnp.zeros((2, 6, 8))}}
    layouts = {"n": "1+scale", "q": ["rope:2", BY_HEAD]}
    conversion = jaxckpt.from_torch(module, target, layouts=layouts)
    mu = conversion.optimizer_state(adam, optax.adam(1e-3).init(target))[0].mu
    norm, query = (adam.state[p]["exp_avg"].numpy() for p in module.parameters())
    assert_close(mu, {"n": {"scale": norm}, "q": {"w": by_head(query[PAIRED])}})


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("(h d) e -> h e", "only rearranges"),
        ("a b -> b a -> a b", "more than one arrow"),
        ("rope:2 (h d) e -> h e d", "Give several layouts as a list"),
        ("(h d) e -> e h d", "must take [16, 6] to [8, 6, 2]"),
        ("(h d) e -> (d h) e", "It gives 2 axes"),
        ("(h d c) e -> (c d) e h", "do not show the sizes of c, d"),
        ("a b c -> c b a", "is for a rank that no tensor of q"),
        ("(h d) e -> d e h", "add a pattern for the bias"),
        (["(h d) e -> d e h", "(h d) -> d h", "rope:2"], "Put rope:2 before"),
        (["rope:3", "(h d) e -> h e d"], "do not make 3 heads"),
        (["rope:16", "(h d) e -> h e d"], "heads of an even size"),
        (["1+scale", "(h d) e -> h e d"], "is for the scale of a norm"),
        ("rope", "not of the form 'rope:16'"),
    ],
)
def test_layout_that_cannot_be_right_is_refused(layout, message):
    target = {"q": {"kernel": jnp.zeros((8, 6, 2)), "bias": jnp.zeros((8, 2))}}
    with pytest.raises(jaxckpt.CheckpointError, match=re.escape(message)):
        jaxckpt.from_torch({"q.weight": A, "q.bias": BIAS}, target, layouts={"q": layout})


def test_rotary_layout_asks_which_axis_has_the_outputs_if_the_matrix_is_not_transposed():
    source, target = {"q.weight": A[:, :4]}, {"q": {"weight": jnp.zeros((16, 4))}}
    with pytest.raises(jaxckpt.CheckpointError, match="Add 'linear' if"):
        jaxckpt.from_torch(source, target, layouts={"q": "rope:2"})
    conversion = jaxckpt.from_torch(source, target, layouts={"q": "linear rope:2"})
    assert_close(conversion.weights, {"q": {"weight": A[PAIRED, :4]}})
    source["k.weight"], target["k"] = A[:4, :4], {"weight": jnp.zeros((4, 4))}
    with pytest.raises(jaxckpt.ConversionError, match="along either axis"):
        jaxckpt.from_torch(source, target, layouts={"k": "rope:1"})


def test_pattern_applies_to_a_module_with_a_sample_and_is_checked():
    module = torch_model(lambda self, x: self.q(x), q=tnn.Linear(6, 16, bias=False))
    model = nnx_model(
        lambda self, x: jnp.einsum("be,hed->bhd", x, self.q[...]).reshape(-1, 16),
        q=nnx.Param(jnp.zeros((4, 6, 4))),
    )
    conversion = jaxckpt.from_torch(module, model, sample=A, layouts={"q": BY_HEAD})
    assert conversion.error < 1e-6
    assert error(conversion.weights(B), torch_output(module, B)) < 1e-6
    with pytest.raises(jaxckpt.ConversionError, match="outputs differ"):
        jaxckpt.from_torch(module, model, sample=A, layouts={"q": "(h d) e -> d e h"})


def test_command_takes_patterns_offsets_and_lists(tmp_path):
    wanted = {"q": {"w": by_head(A[PAIRED])}, "v": {"w": by_head(B)}, "n": {"scale": BIAS - 1}}
    jaxckpt.save(tmp_path / "like", wanted)
    jaxckpt.save(tmp_path / "x.safetensors", {"q.weight": A, "v.weight": B, "n.weight": BIAS})
    layouts = [f"v={BY_HEAD}", "n=1+scale", str({"q": ["rope:2", BY_HEAD]})]
    flags = [f"--like={tmp_path / 'like'}", *(f"--layouts={text}" for text in layouts)]
    assert main(["convert", str(tmp_path / "x.safetensors"), str(tmp_path / "run"), *flags]) == 0
    assert_close(jaxckpt.load(tmp_path / "run")["params"], wanted)
