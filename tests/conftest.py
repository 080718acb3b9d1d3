import importlib.util
import json
import os
import shutil
import sys

import hypothesis
import pytest
import shim

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("cluster", "helpers")

if not importlib.util.find_spec("torch"):
    collect_ignore_glob = ["test_convert_*.py"]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["pickle", "orbax"], scope="session")
def backend(request):
    return request.param


@pytest.fixture
def run(tmp_path):
    """A path for a run, which does not exist yet."""
    return tmp_path / "run"


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and gives what it printed."""
    from jaxckpt._cli import main

    def cli(*arguments, status=0):
        code = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert code == status, out + err
        if "--json" in arguments:
            return json.loads(out, parse_constant=pytest.fail)
        return "\n".join(line.rstrip() for line in (out + err).splitlines())

    return cli


@pytest.fixture(scope="session")
def shimmed(tmp_path_factory):
    """The environment for a child process that can use `shim.watching`."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("intercepting file operations needs Linux and a C compiler")
    env = shim.environment(tmp_path_factory.mktemp("shim"))
    return env | {"PYTHONPATH": os.path.dirname(shim.__file__)}
