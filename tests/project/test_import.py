"""`import jaxckpt` is lazy, and behaves as if it were not."""

import ast
import importlib
import pickle

import numpy as np
import pytest
from helpers import ROOT, assert_same, python

import jaxckpt


def test_each_public_name_is_the_object_that_type_checkers_see():
    source = ast.parse((ROOT / "jaxckpt/__init__.py").read_text())
    declared = {
        alias.name: getattr(importlib.import_module(node.module), alias.name)
        for node in ast.walk(source)
        if isinstance(node, ast.ImportFrom) and node.module != "jaxckpt"
        for alias in node.names
    }
    assert declared == {name: getattr(jaxckpt, name) for name in jaxckpt.__all__}


@pytest.mark.parametrize(
    "statement", ["import jaxckpt", "from jaxckpt import Checkpoint, create_checkpoint, load, save"]
)
def test_import_loads_no_heavy_library_and_changes_no_global_state(statement):
    code = """
        import logging, signal, threading, jax
        def observe():
            return [*logging.root.handlers, signal.getsignal(15), *threading.enumerate()]
        before = observe()
        exec(sys.argv[1])
        assert observe() == before
        print({name.split(".")[0] for name in sys.modules}
              & {"orbax", "flax", "optax", "torch", "pyarrow", "pandas", "matplotlib"})
    """
    assert python(code, statement).stdout == "set()\n"


@pytest.mark.parametrize(
    "ending",
    [
        "atexit.register(save)",
        # JAX's own exit hook, which clears its backends, then runs before the save.
        "atexit.register(save); import jax.numpy; weights = jax.numpy.asarray(weights)",
        "threading.Thread(target=lambda: (threading.main_thread().join(), save())).start()",
    ],
)
def test_first_use_may_be_a_save_while_the_interpreter_exits(run, ending):
    code = f"""
        import atexit, threading, jaxckpt, numpy as np
        weights = np.arange(3, dtype=np.float32)
        def save():
            jaxckpt.Checkpoint(sys.argv[1]).save(jaxckpt.State(weights), wait=False)
        {ending}
    """
    assert python(code, run).stderr == ""
    assert_same(np.asarray(jaxckpt.load(run)["params"]), np.arange(3, dtype=np.float32))


def test_pickles_of_public_classes_open_in_a_new_process(run):
    values = [jaxckpt.State(step=3), jaxckpt.Keep(last=2), jaxckpt.CorruptError("cut short")]
    run.write_bytes(pickle.dumps(values))
    code = """
        import pickle, jaxckpt
        values = pickle.load(open(sys.argv[1], "rb"))
        assert [*map(type, values)] == [jaxckpt.State, jaxckpt.Keep, jaxckpt.CorruptError]
        print(values)
    """
    assert python(code, run).stdout == f"{values}\n"
