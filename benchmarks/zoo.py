"""Converts real models, and prints the rules, the error and the time that each took.

Each error is measured here, on a sample that the converter has not seen.
"""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
import transformers as hf
import zoo_models
from absl import app
from flax import nnx
from measure import print_table
from torch.nn import functional

import jaxckpt


@dataclasses.dataclass
class Entry:
    """`sample` takes a random generator. `expected` is torch's first output for such a sample."""

    source: Any
    target: Any
    sample: Callable[[np.random.Generator], Any]
    expected: Callable[[Any], Any]
    torch_sample: Callable[[Any], Any] = lambda sample: None
    rename: tuple = ()


def images(size, batch=2):
    return lambda rng: rng.standard_normal((batch, size, size, 3), np.float32)


def pretrained(auto, name, target, sample):
    module = auto.from_pretrained(name)

    def expected(x):
        return module(torch.tensor(x).movedim(-1, 1) if x.ndim == 4 else torch.tensor(x))[0]

    return Entry(module, target, sample, expected)


def small(torch_class, flax_class, config, sample):
    """A small model with every weight random, into the class that transformers has for Flax."""
    module, generator = torch_class(config).eval(), torch.Generator().manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            is_scale = tensor.ndim == 1 and not name.endswith(("bias", "running_mean"))
            tensor.copy_(1 + noise.abs() / 4 if is_scale else noise / tensor[0].numel() ** 0.5 / 2)

    def for_torch(given):
        tensors = {name: torch.tensor(x) for name, x in given.items() if x is not None}
        return {n: x.movedim(-1, 1) if n == "pixel_values" else x for n, x in tensors.items()}

    target = flax_class(config, _do_init=False).module
    return Entry(module, target, sample, lambda given: module(**for_torch(given))[0], for_torch)


def text(*extras):
    def sample(rng):
        ids = rng.integers(99, size=(2, 7))
        known = {
            "position_ids": np.tile(np.arange(7), (2, 1)),
            "token_type_ids": rng.integers(2, size=(2, 7)),
            "head_mask": None,
        }
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)} | {
            e: known[e] for e in extras
        }

    return sample


def pixels(rng):
    return {"pixel_values": images(32)(rng)}


def speech(rng):
    ids = rng.integers(99, size=(2, 7))
    return {
        "input_features": rng.standard_normal((2, 8, 20), np.float32),
        "decoder_input_ids": ids,
        "decoder_attention_mask": np.ones_like(ids),
        "decoder_position_ids": np.tile(np.arange(7), (2, 1)),
    }


def resnet18_from_its_file():
    source = "hf://timm/resnet18.a1_in1k"
    weights = {name: torch.tensor(array) for name, array in jaxckpt.read_torch(source).items()}

    def conv_norm(x, conv, norm, stride=1):
        kernel, roles = weights[f"{conv}.weight"], ("running_mean", "running_var", "weight", "bias")
        x = functional.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
        return functional.batch_norm(x, *(weights[f"{norm}.{role}"] for role in roles))

    def expected(x):
        x = conv_norm(torch.tensor(x).movedim(-1, 1), "conv1", "bn1", 2).relu()
        x = functional.max_pool2d(x, 3, 2, 1)
        for at in (f"layer{stage}.{index}." for stage in range(1, 5) for index in range(2)):
            shrinks = f"{at}downsample.0.weight" in weights
            y = conv_norm(x, f"{at}conv1", f"{at}bn1", 1 + shrinks).relu()
            x = conv_norm(x, f"{at}downsample.0", f"{at}downsample.1", 2) if shrinks else x
            x = (x + conv_norm(y, f"{at}conv2", f"{at}bn2")).relu()
        return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])

    rename = (
        (r"conv(\d)", lambda match: f"Conv_{int(match[1]) - 1}"),
        (r"bn(\d)", lambda match: f"BatchNorm_{int(match[1]) - 1}"),
    )
    target = zoo_models.ResNet((2, 2, 2, 2), bottleneck=False, named=True)
    return Entry(source, target, images(224), expected, rename=rename)


SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
WIDE, WORDS, PATCHES = (
    {"intermediate_size": 48},
    {"vocab_size": 99},
    {"image_size": 32, "patch_size": 8},
)
WHISPER = {
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
    },
    **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
    **{"d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 16},
}

PRETRAINED = {
    "microsoft/resnet-50, Linen": lambda: pretrained(
        hf.AutoModelForImageClassification,
        "microsoft/resnet-50",
        zoo_models.ResNet((3, 4, 6, 3), bottleneck=True),
        images(224),
    ),
    "distilbert/distilgpt2, Linen": lambda: pretrained(
        hf.AutoModelForCausalLM,
        "distilbert/distilgpt2",
        zoo_models.GPT2(depth=6),
        lambda rng: rng.integers(50257, size=(2, 16)),
    ),
    "facebook/dinov2-small, NNX": lambda: pretrained(
        hf.AutoModel,
        "facebook/dinov2-small",
        nnx.eval_shape(lambda: zoo_models.Dino(nnx.Rngs(0))),
        images(518, batch=1),
    ),
    "timm/resnet18.a1_in1k, file alone, Linen": resnet18_from_its_file,
}
SMALL = {
    name: functools.partial(small, getattr(hf, name), getattr(hf, f"Flax{name}"), config, sample)
    for name, config, sample in [
        (
            "GPT2LMHeadModel",
            hf.GPT2Config(n_embd=32, n_layer=2, n_head=4, **WORDS),
            text("position_ids"),
        ),
        (
            "BertForMaskedLM",
            hf.BertConfig(**SIZES, **WIDE, **WORDS),
            text("token_type_ids", "position_ids", "head_mask"),
        ),
        (
            "DistilBertModel",
            hf.DistilBertConfig(dim=32, n_layers=2, n_heads=4, hidden_dim=48, **WORDS),
            text(),
        ),
        ("ViTForImageClassification", hf.ViTConfig(**SIZES, **WIDE, **PATCHES), pixels),
        (
            "ResNetForImageClassification",
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2]),
            pixels,
        ),
        (
            "LlamaForCausalLM",
            hf.LlamaConfig(**SIZES, **WIDE, **WORDS, num_key_value_heads=2),
            text("position_ids"),
        ),
        ("Dinov2Model", hf.Dinov2Config(**SIZES, **PATCHES), pixels),
        ("WhisperForConditionalGeneration", hf.WhisperConfig(**WHISPER, **WORDS), speech),
    ]
}


def convert(entry: Entry) -> tuple[jaxckpt.Conversion, float, float]:
    """Returns the conversion, its error on a new sample, and the seconds that it took."""
    seen, unseen = (entry.sample(np.random.default_rng(seed)) for seed in range(2))
    start = time.perf_counter()
    conversion = jaxckpt.from_torch(
        entry.source,
        entry.target,
        sample=seen,
        torch_sample=entry.torch_sample(seen),
        rename=entry.rename,
    )
    seconds = time.perf_counter() - start
    with torch.no_grad():
        expected = entry.expected(unseen).double().numpy()
    with jax.default_matmul_precision("highest"):
        if isinstance(entry.target, nnx.Module):
            actual = conversion.weights(unseen)
        elif isinstance(unseen, dict):
            actual = entry.target.apply(conversion.weights, **unseen)[0]
        else:
            actual = entry.target.apply(conversion.weights, unseen)
    return (
        conversion,
        np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected),
        seconds,
    )


def main(argv: list[str]) -> None:
    rows = []
    for name, make in (PRETRAINED | SMALL).items():
        if all(word in name for word in argv[1:]):
            _, error, seconds = convert(entry := make())
            rows.append([name, str(len(entry.rename)), f"{error:.1e}", f"{seconds:.1f}"])
    print_table(["model", "rules", "relative error", "seconds"], rows)


if __name__ == "__main__":
    app.run(main)
