"""What the converter's tests share. Expected outputs always come from torch itself."""

import jax
import numpy as np
import torch
from flax import linen, nnx

import jaxckpt


def randomised(module, seed=0):
    """Fresh weights hide faults: biases are zero, scales one, and statistics standard."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
            noise = torch.randn(tensor.shape, generator=generator)
            if name.endswith(("running_var", "original0")):
                tensor.copy_(noise.abs() + 0.5)
            elif isinstance(tensor, torch.nn.Parameter) or name.endswith("running_mean"):
                fan_in = tensor[0].numel() if tensor.ndim > 1 else 4
                tensor.copy_(noise / fan_in**0.5 + (tensor.ndim == 1 and name.endswith("weight")))
    return module.eval()


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def tokens(*shape, below=11):
    return np.random.default_rng(0).integers(below, size=shape)


def torch_output(module, x, images=False):
    """With `images`, the input and the output are channels last, as Flax has them."""
    with torch.no_grad():
        y = module(torch.tensor(x).movedim(-1, 1) if images else torch.tensor(x))
    return (y.movedim(1, -1) if images else y).float().numpy()


def error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)


def call(model, weights, x):
    if isinstance(weights, nnx.Module):
        weights.eval()
        return weights(x)
    if isinstance(model, linen.Module):
        return model.apply(weights, x)
    return model.apply(*weights, None, x)[0]


def abstract(model, x):
    return jax.eval_shape(model.init, jax.random.key(0), x)


def torch_model(forward, **members):
    """A randomised torch module with these members, in this order."""
    module = type("Model", (torch.nn.Module,), {"forward": forward})()
    for name, member in members.items():
        setattr(module, name, member)
    return randomised(module)


def parameter(*shape):
    return torch.nn.Parameter(torch.zeros(shape))


def linen_model(forward):
    return type("Model", (linen.Module,), {"__call__": linen.compact(forward)})()


def nnx_model(forward, **members):
    module = type("Model", (nnx.Module,), {"__call__": forward})()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def assert_goes_back(conversion, module, x, images=False):
    """`to_torch` restores a scrambled module."""
    expected, state = torch_output(module, x, images), conversion.to_torch()
    original = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    randomised(module, seed=1).load_state_dict(state, strict=True)
    assert error(torch_output(module, x, images), expected) < 2e-6
    module.load_state_dict(original)


def proven(module, model, x, images=False, **options):
    """Converts on a sample, and checks the result on another one."""
    conversion = jaxckpt.from_torch(module, model, sample=x, **options)
    assert conversion.error < 5e-6
    assert conversion.report.unverified == []
    assert all("momentum" in text for text in conversion.report.differences)
    other = normal(*x.shape, seed=1) if x.dtype.kind == "f" else x[::-1].copy()
    expected = torch_output(module, other, images)
    assert error(call(model, conversion.weights, other), expected) < 5e-6
    assert_goes_back(conversion, module, other, images)
    return conversion
