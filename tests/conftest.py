import os

import hypothesis
import pytest

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("cluster", "helpers")


@pytest.fixture(params=["pickle", "orbax"], scope="session")
def backend(request):
    return request.param


@pytest.fixture
def run(tmp_path):
    """A path for a run, which does not exist yet."""
    return tmp_path / "run"
