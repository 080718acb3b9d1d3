"""Full disks, and the order in which things are synced."""

import os
import pathlib
import shutil
import subprocess

import pytest
from helpers import python, save_steps, state_at

import jaxckpt

OVERFILL = """
    import errno, os, time, helpers, jaxckpt, numpy as np
    run, backend, limit = sys.argv[1:]
    ckpt = helpers.save_steps(run, [1], backend=backend, keep=jaxckpt.Keep(last=1))
    before = helpers.contents(run)
    if limit == "quota":
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, -1))
    big = jaxckpt.State([np.random.rand(50_000) for _ in range(40)], step=2)
    for wait in (True, False):
        try:
            ckpt.save(big, wait=wait)
            ckpt.wait()
        except OSError as error:
            print(errno.errorcode[error.errno], run in str(error))
        time.sleep(0.5)
        assert helpers.contents(run) == before
    helpers.assert_same(jaxckpt.Checkpoint(run).restore(), helpers.state_at(1))
    ckpt.save(helpers.state_at(3))
    print(helpers.steps(run), len(os.listdir(run)))
"""


def test_full_disk_leaves_the_earlier_save_whole_and_no_litter(tmp_path, backend):
    mount = f'mount -t tmpfs -o size=2m tmpfs "{tmp_path}" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("cannot mount a small file system in a namespace here")
    result = python(OVERFILL, tmp_path / "run", backend, "disk", prefix=prefix)
    assert result.stdout == "ENOSPC True\nENOSPC True\n[3] 1\n"


def test_file_size_limit_leaves_the_earlier_save_whole_and_no_litter(run, backend):
    assert python(OVERFILL, run, backend, "quota").stdout == "EFBIG True\nEFBIG True\n[3] 1\n"


def test_data_is_synced_before_the_manifest_appears_and_that_before_anything_goes(
    run, backend, monkeypatch
):
    ckpt = save_steps(run, [1], backend=backend, keep=jaxckpt.Keep(last=1))
    old_manifest = pathlib.Path(ckpt.history()[0].path, "manifest.json")
    synced, real_fsync = set(), os.fsync

    def fsync(descriptor):
        real_fsync(descriptor)
        committed = bool(list(run.glob("step_00000002*/manifest.json")))
        synced.add((os.fstat(descriptor).st_ino, committed, old_manifest.exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    ckpt.save(state_at(2))
    (folder,) = run.iterdir()
    for path in [run, folder, *folder.rglob("*")]:
        assert (path.stat().st_ino, False, True) in synced, path
    assert (folder.stat().st_ino, True, True) in synced


def test_ctrl_c_in_a_save_leaves_no_trace(run, backend, monkeypatch):
    ckpt = save_steps(run, [1], backend=backend)

    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", interrupt)
        ckpt.save(state_at(2))
    assert len(list(run.iterdir())) == 1
    ckpt.save()
    assert jaxckpt.load(run)["step"] == 2


def test_save_commits_though_a_sync_client_removes_its_marker(run):
    code = """
        import helpers, pathlib
        def remove_markers(event, arguments):
            if event == "open" and str(arguments[0]).endswith("params.pkl"):
                for marker in pathlib.Path(sys.argv[1]).glob("*.unfinished-*"):
                    marker.unlink()
                    print("removed")
        sys.addaudithook(remove_markers)
        helpers.save_steps(sys.argv[1], [1])
    """
    assert python(code, run).stdout == "removed\n"
    assert jaxckpt.Checkpoint(run).restore().step == 1


def test_ctrl_c_right_after_the_commit_keeps_the_save(run):
    code = """
        import helpers, pytest
        pending = [KeyboardInterrupt]
        def interrupt(event, arguments):
            if event == "os.remove" and ".unfinished-" in str(arguments[0]) and pending:
                raise pending.pop()
        sys.addaudithook(interrupt)
        with pytest.raises(KeyboardInterrupt):
            helpers.save_steps(sys.argv[1], [1])
    """
    python(code, run)
    assert jaxckpt.Checkpoint(run).restore().step == 1
    assert len(list(run.iterdir())) == 1
