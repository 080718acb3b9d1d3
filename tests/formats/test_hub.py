"""`hf://` ids, through the real client and a small Hub on loopback."""

import hashlib
import http.server
import json
import os
import threading

import numpy as np
import pytest
import safetensors.numpy
from helpers import python

FILES = {
    "/org/one/resolve/main/model.safetensors": safetensors.numpy.save({"w": np.ones(1)}),
    "/org/one/resolve/v2/other/weights": safetensors.numpy.save({"w": np.zeros(1)}),
    "/org/two/resolve/main/a.safetensors": safetensors.numpy.save({"a": np.ones(1)}),
    "/org/two/resolve/main/b.safetensors": safetensors.numpy.save({"b": np.zeros(1)}),
    "/org/two/resolve/main/model.safetensors.index.json": json.dumps(
        {"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}
    ).encode(),
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        data = FILES.get(self.path, b"")
        self.send_response(200 if data else 404)
        if not data:
            self.send_header(
                "X-Error-Code", "RepoNotFound" if "nobody" in self.path else "EntryNotFound"
            )
        self.send_header(
            "X-Repo-Commit", hashlib.sha1(self.path.split("/")[4].encode()).hexdigest()
        )
        self.send_header("ETag", hashlib.sha1(data).hexdigest())
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()

    def do_GET(self):
        if self.path not in FILES:
            self.send_error(404)
            return
        self.do_HEAD()
        self.wfile.write(FILES[self.path])


@pytest.fixture
def environment(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            **{name: value for name, value in os.environ.items() if not name.startswith("HF_")},
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
        }
        server.shutdown()


READ = """
    import jaxckpt
    for hub_id in sys.argv[1:]:
        try:
            print({name: array.tolist() for name, array in jaxckpt.read_torch(hub_id).items()})
        except (jaxckpt.CheckpointError, OSError) as error:
            print(type(error).__name__, str(error)[:52])
"""


def test_hub_ids_are_fetched_and_then_open_offline(environment):
    found = ["hf://org/one", "hf://org/one@v2/other/weights", "hf://org/two"]
    expected = ["{'w': [1.0]}", "{'w': [0.0]}", "{'a': [1.0], 'b': [0.0]}"]
    result = python(READ, *found, "hf://nobody/one", "hf://org/empty", env=environment)
    assert result.stdout.splitlines() == [
        *expected,
        "NotFoundError hf://nobody/one does not exist, or needs you to log ",
        "NotFoundError hf://org/empty has none of model.safetensors, model.",
    ]
    offline = python(READ, *found, "hf://org/new", env={**environment, "HF_HUB_OFFLINE": "1"})
    assert offline.stdout.splitlines()[:3] == expected
    assert offline.stdout.splitlines()[3].startswith("ConnectionError Cannot fetch hf://org/new")


def test_missing_extra_is_named():
    assert (
        'needs the "hub" extra' in python(READ, "hf://org/one", without=["huggingface_hub"]).stdout
    )
