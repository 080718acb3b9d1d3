"""The examples in the docstrings of public names run, and print what they say."""

import doctest
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxckpt

GIVEN = {"jax": jax, "jnp": jnp, "np": np, "optax": optax, "jaxckpt": jaxckpt}
"""The names that an example may use without importing them."""


def public_objects():
    """Returns every public function, class and method by name."""
    found = {}
    for package in (jaxckpt, jaxckpt.convert, jaxckpt.evaluation, jaxckpt.training):
        for name in package.__all__:
            found[name] = value = getattr(package, name)
            for member in vars(value) if inspect.isclass(value) else ():
                if member[0] != "_" and inspect.isroutine(method := getattr(value, member)):
                    found[f"{name}.{member}"] = method
    return found


def examples():
    for name, value in public_objects().items():
        if ">>>" in (text := value.__doc__ or ""):
            marks = [pytest.mark.torch] if re.search(r"import torch\b", text) else []
            yield pytest.param(name, text, id=name, marks=marks)


@pytest.mark.parametrize(("name", "text"), list(examples()))
def test_example_prints_what_it_says(name, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(text, dict(GIVEN), name, None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(example).failed == 0
