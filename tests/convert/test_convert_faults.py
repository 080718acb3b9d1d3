"""The right weights in the wrong Flax model are refused, with the place and the cause."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from converting import linen_model, normal, proven, randomised, tokens, torch_model
from flax import linen as nn
from torch import nn as tnn

import jaxckpt

PADS = ((1, 1), (1, 1))
IMAGES, SEQUENCE = normal(2, 16, 16, 3), normal(2, 5, 12)


def torch_cnn():
    return tnn.Sequential(
        *(tnn.Conv2d(3, 4, 3, 2, 1), tnn.GroupNorm(2, 4), tnn.ReLU(), tnn.MaxPool2d(3, 2, 1)),
        *(tnn.Conv2d(4, 4, 3, 1, 1), tnn.BatchNorm2d(4), tnn.GELU(), tnn.Conv2d(4, 4, 1)),
        *(tnn.AdaptiveAvgPool2d(1), tnn.Flatten(), tnn.Linear(4, 5)),
    )


def cnn(
    padding=PADS, strides=2, groups=2, act=nn.relu, pool=PADS, epsilon=1e-5, tanh=False, last=1
):
    def forward(self, x):
        x = nn.GroupNorm(groups, epsilon=1e-5)(nn.Conv(4, (3, 3), strides, padding)(x))
        x = nn.Conv(4, (3, 3))(nn.max_pool(act(x), (3, 3), (2, 2), pool))
        x = nn.gelu(nn.BatchNorm(True, epsilon=epsilon)(x), approximate=tanh)
        return last * nn.Dense(5)(nn.Conv(4, (1, 1))(x).mean((1, 2)))

    return linen_model(forward)


def refusal(module, model, sample, **options):
    with pytest.raises(jaxckpt.ConversionError) as caught:
        jaxckpt.from_torch(module, model, sample=sample, **options)
    return caught.value


def test_the_right_model_passes():
    proven(randomised(torch_cnn()), cnn(), IMAGES, images=True)


@pytest.mark.parametrize(
    ("fault", "where", "cause"),
    [
        ({"padding": "SAME"}, "Conv_0 (PyTorch's 0) differs by", "Pass padding=((1, 1), (1, 1))"),
        ({"padding": "VALID"}, "Conv_0 (PyTorch's 0) differs in shape", "padding is 'VALID'"),
        ({"strides": 1}, "Conv_0 (PyTorch's 0) differs in shape", "Pass strides=(2, 2)"),
        ({"groups": 4}, "GroupNorm_0 (PyTorch's 1) differs by", "Pass num_groups=2"),
        ({"epsilon": 1e-3}, "BatchNorm_0 (PyTorch's 5) differs by", "Pass epsilon=1e-05"),
        ({"act": nn.silu}, "The input of Conv_1", "between these two layers: GroupNorm_0"),
        ({"pool": "SAME"}, "The input of Conv_1", "padding=((0, 1), (0, 1))"),
        ({"tanh": True}, "The input of Conv_2", "Pass approximate=False"),
        ({"last": 2}, "The output differs by 1.", "between these two: Dense_0"),
    ],
)
def test_fault_is_named_with_its_cause_and_no_other(fault, where, cause):
    failure = refusal(randomised(torch_cnn()), cnn(**fault), IMAGES)
    assert f"First difference: {where}" in str(failure)
    assert cause in str(failure)
    assert "would differ too" not in str(failure)
    right = jaxckpt.from_torch(randomised(torch_cnn()), cnn(), sample=IMAGES)
    assert failure.conversion.error > 1e-5
    assert failure.conversion.to_json() == right.to_json()


def test_each_of_several_faults_is_found_in_one_go():
    message = str(refusal(randomised(torch_cnn()), cnn(padding="SAME", epsilon=1e-3), IMAGES))
    assert message.index("padding") < message.index("1 later place") < message.index("epsilon")


def attention(heads):
    return linen_model(lambda self, x: nn.Dense(3)(nn.MultiHeadDotProductAttention(heads)(x)))


def test_wrong_head_count():
    module = torch_model(
        lambda self, x: self.head(self.attention(x, x, x)[0]),
        attention=tnn.MultiheadAttention(12, 2, batch_first=True),
        head=tnn.Linear(12, 3),
    )
    message = str(refusal(module, attention(3), SEQUENCE))
    assert "The input of MultiHeadDotProductAttention_0/out" in message
    assert "head count is 3 in Flax and 2 in PyTorch. Pass num_heads=2" in message


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"epsilon": 1e-2}, "epsilon"),
        ({"heads": 3}, "num_heads=2"),
        ({"exact": True}, "approximate"),
    ],
)
@pytest.mark.slow
def test_fault_in_every_block_does_not_upset_the_matching(fault, cause):
    def gpt(epsilon=1e-5, heads=2, exact=False):
        def forward(self, ids):
            table, mask = nn.Embed(11, 12), nn.make_causal_mask(ids)
            x = table(ids) + nn.Embed(11, 12)(jnp.arange(5))
            for _ in range(4):
                x += nn.MultiHeadDotProductAttention(heads)(nn.LayerNorm(epsilon)(x), mask=mask)
                x += nn.Dense(12)(nn.gelu(nn.Dense(48)(nn.LayerNorm(epsilon)(x)), not exact))
            return table.attend(nn.LayerNorm(epsilon)(x))

        return linen_model(forward)

    config = transformers.GPT2Config(vocab_size=11, n_positions=11, n_embd=12, n_layer=4, n_head=2)
    module = randomised(transformers.GPT2LMHeadModel(config))
    failure = refusal(module, gpt(**fault), tokens(2, 5))
    assert cause in str(failure).partition("would differ too")[0]
    right = jaxckpt.from_torch(module, gpt(), sample=tokens(2, 5))
    for ours, theirs in zip(
        *map(jax.tree.leaves, (failure.conversion.weights, right.weights)), strict=True
    ):
        np.testing.assert_array_equal(ours.ravel(), theirs.ravel())


def test_small_difference_in_epsilon_is_reported_though_the_outputs_agree():
    model = linen_model(lambda self, x: nn.LayerNorm()(x))
    with pytest.warns(UserWarning, match="LayerNorm_0, epsilon is 1e-06 in Flax and 1e-05"):
        conversion = jaxckpt.from_torch(randomised(tnn.LayerNorm(12)), model, sample=10 * SEQUENCE)
    assert conversion.error < 1e-6
    assert "Pass epsilon=1e-05" in str(conversion.report)


def test_padding_that_agrees_only_at_odd_sizes_is_reported():
    with pytest.warns(UserWarning, match="agree only at some sizes"):
        jaxckpt.from_torch(randomised(torch_cnn()), cnn("SAME"), sample=normal(2, 17, 17, 3))


def test_fault_hidden_behind_a_zero_scale_is_reported():
    module = randomised(torch_cnn())
    module[5].weight.data.zero_()
    with pytest.warns(UserWarning, match="padding"):
        conversion = jaxckpt.from_torch(module, cnn("SAME"), sample=IMAGES)
    assert any(text.startswith("Conv_0") for text in conversion.report.differences)


def test_wrong_activation_behind_a_zero_scale_is_warned_of():
    module = randomised(torch_cnn())
    module[5].weight.data.zero_()
    with pytest.warns(
        UserWarning, match="outputs agree, but an intermediate value differs.*Conv_1"
    ):
        jaxckpt.from_torch(module, cnn(act=nn.silu), sample=IMAGES)


def test_fault_before_a_skipped_head_is_still_refused():
    failure = refusal(randomised(torch_cnn()), cnn("SAME"), IMAGES, skip="Dense_0")
    assert "First difference: Conv_0" in str(failure)


def test_tolerance_is_the_callers_to_set():
    module = randomised(torch_cnn())
    assert jaxckpt.from_torch(module, cnn(tanh=True), sample=IMAGES, tolerance=1e-2).error > 1e-5
    assert refusal(module, cnn(), IMAGES, tolerance=1e-9).conversion.error > 1e-9


def test_missing_and_extra_layers_are_listed():
    module = randomised(
        tnn.Sequential(tnn.Linear(12, 7), tnn.LayerNorm(7), tnn.Linear(7, 3, False))
    )
    model = linen_model(lambda self, x: nn.Dense(3)(nn.Dense(7)(x)))
    report = refusal(module, model, SEQUENCE).conversion.report
    assert (report.missing, report.unexpected) == (["params/Dense_0/bias"], ["1/weight", "1/bias"])
    assert "The input of Dense_0" in str(refusal(module, model, SEQUENCE, strict=False))


def test_outputs_that_are_nan_or_of_another_shape_prove_nothing():
    module = randomised(tnn.Linear(12, 3))
    model = linen_model(lambda self, x: nn.Dense(3)(x))
    assert "gives NaN" in str(refusal(module, model, np.full((2, 12), np.nan, "f")))
    assert (
        refusal(
            module, linen_model(lambda s, x: nn.Dense(3)(x) * jnp.nan), SEQUENCE
        ).conversion.error
        == np.inf
    )
    pooled = linen_model(lambda self, x: nn.Dense(3)(x).mean(1))
    assert "[2, 3] in Flax, [2, 5, 3] in PyTorch" in str(refusal(module, pooled, SEQUENCE))


def test_sample_that_torch_rejects_asks_for_torch_sample_and_leaves_the_module_alone():
    module = randomised(tnn.Linear(7, 3)).train()
    failure = refusal(module, linen_model(lambda self, x: nn.Dense(3)(x)), SEQUENCE)
    assert "shape [2, 5, 12]" in str(failure)
    assert "torch_sample=" in str(failure)
    assert module.training
    assert not module._forward_hooks


def test_error_crosses_processes_without_its_attempt():
    failure = refusal(randomised(torch_cnn()), cnn(last=2), IMAGES)
    assert str(pickle.loads(pickle.dumps(failure))) == str(failure)


def test_module_without_values_is_refused():
    with pytest.raises(jaxckpt.CheckpointError, match=r"weight +is without values"):
        jaxckpt.from_torch(torch.nn.Linear(2, 2, device="meta"), {"kernel": np.ones((2, 2))})
