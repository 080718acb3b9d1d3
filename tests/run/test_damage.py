"""Flipped bytes, and cut and missing files, never yield a wrong value."""

import os
import pathlib
import random
import shutil

import jax
import numpy as np
import pytest
import xxhash
from helpers import assert_same, contents, files_in, flip, python, save_steps, state_at, steps

import jaxckpt


def damages(folder, flips):
    """Damages each file of a save in each way in turn, and mends it afterwards."""
    rng = random.Random(0)
    for file in files_in(folder):
        sound = file.read_bytes()
        for offset in {0, len(sound) - 1, *rng.sample(range(len(sound)), min(flips, len(sound)))}:
            flip(file, offset)
            yield file
            file.write_bytes(sound)
        for changed in (b"", sound[:-1], sound[: len(sound) // 2], sound + b"\0"):
            file.write_bytes(changed)
            yield file
        file.unlink()
        yield file
        file.write_bytes(sound)


@pytest.mark.slow
def test_any_damage_is_reported_with_its_file(run, backend):
    ckpt = save_steps(run, [1], backend=backend)
    for file in damages(ckpt.history()[0].path, flips=100):
        for read in (lambda: ckpt.restore(1), ckpt.restore_or_save, lambda: jaxckpt.verify(run)):
            with pytest.raises(jaxckpt.CorruptError, match=file.name):
                read()
    assert_same(ckpt.restore(), state_at(1))
    assert len(list(run.iterdir())) == 1


def test_damaged_latest_save_falls_back_to_the_one_before(run, backend):
    latest = save_steps(run, [1, 2], backend=backend).history()[-1].path
    for _ in damages(latest, flips=0):
        ckpt = jaxckpt.Checkpoint(run)
        with pytest.warns(UserWarning, match=r"\(step 2\) is damaged, so .*\(step 1\) is used"):
            assert_same(ckpt.restore_or_save(), state_at(1))
        assert ckpt.restored.step == 1
        with pytest.raises(jaxckpt.CorruptError):
            ckpt.restore(2)


def test_partial_restore_gives_the_right_value_or_an_error(run, backend):
    params = np.random.default_rng(0).random(5000)
    ckpt = jaxckpt.Checkpoint(run, backend=backend)
    ckpt.save(jaxckpt.State(params, optimizer_state=np.ones(3), step=1))
    caught = 0
    for _ in damages(ckpt.history()[0].path, flips=4):
        try:
            assert_same(jaxckpt.Checkpoint(run).restore(only=["params"]).params, params)
        except jaxckpt.CorruptError:
            caught += 1
    assert caught > 20


def test_flip_in_any_block_of_a_large_array_is_found(run, backend):
    jaxckpt.save(run, np.random.default_rng(0).random(1_500_000), backend=backend)
    file = max(files_in(run), key=os.path.getsize)
    for offset in (1 << 20, (4 << 20) - 1, 4 << 20, -1000):
        flip(file, offset)
        with pytest.raises(jaxckpt.CorruptError, match="checksum"):
            jaxckpt.load(run)
        flip(file, offset)


def test_files_swapped_between_saves_are_found(run):
    first, second = (info.path for info in save_steps(run, [1, 2]).history())
    shutil.copy(f"{first}/params.pkl", second)
    with pytest.raises(jaxckpt.CorruptError, match=r"params\.pkl"):
        jaxckpt.load(second)


def test_half_copied_save_is_never_started_over_or_deleted(run, backend):
    folder = pathlib.Path(save_steps(run, [1], backend=backend).history()[0].path)
    (folder / "manifest.json").unlink()
    before = contents(run)
    for read in (jaxckpt.Checkpoint(run).restore_or_save, lambda: jaxckpt.load(folder)):
        with pytest.raises(jaxckpt.CorruptError, match="still being copied"):
            read()
    assert contents(run) == before
    save_steps(run, [2, 3], keep=jaxckpt.Keep(last=1))
    assert contents(run).items() >= before.items()
    with pytest.warns(UserWarning, match=r"Leaving out .*\(step 1\)"):
        assert steps(run) == [3]


def test_when_every_save_is_damaged_each_is_named(run, backend):
    paths = [info.path for info in save_steps(run, [1, 2], backend=backend).history()]
    for path in paths:
        flip(files_in(path)[0], 1)
    for read in (jaxckpt.load, jaxckpt.verify):
        with pytest.raises(jaxckpt.CorruptError) as error:
            read(run)
        assert all(path in str(error.value) for path in paths)


def test_permission_error_is_not_damage(run, backend):
    latest = save_steps(run, [1, 2], backend=backend).history()[-1].path
    unreadable = files_in(latest)[0]
    unreadable.chmod(0)
    # Root reads any file, unless it gives up that right.
    prefix = (
        ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    )
    if prefix and not shutil.which("setpriv"):
        pytest.skip("running as root, with no setpriv")
    code = "import jaxckpt; jaxckpt.Checkpoint(sys.argv[1]).restore_or_save()"
    error = python(code, run, prefix=prefix, status=1).stderr.splitlines()[-1]
    assert error == f"PermissionError: [Errno 13] Permission denied: '{unreadable}'"


def rewrite_manifest(folder, old, new):
    """Edits a manifest, and gives it a valid checksum again."""
    file = pathlib.Path(folder, "manifest.json")
    body = file.read_bytes().partition(b"\n")[2]
    assert old in body
    body = body.replace(old, new)
    checksum = xxhash.xxh3_64_hexdigest(body).encode()
    file.write_bytes(b'{"format":"jaxckpt","xxh3":"' + checksum + b'",\n' + body)


def test_newer_format_is_neither_skipped_nor_saved_over(run):
    rewrite_manifest(save_steps(run, [1, 2]).history()[-1].path, b'"version":1', b'"version":99')
    ckpt = jaxckpt.Checkpoint(run)
    for action in (ckpt.restore_or_save, ckpt.save):
        with pytest.raises(jaxckpt.CheckpointError, match="Upgrade jaxckpt"):
            action()


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        (b"threefry2x32", b"later2x32", "Upgrade JAX"),
        (b"int64", b"float3_e1m1", "Upgrade ml_dtypes"),
    ],
)
def test_type_from_newer_libraries_is_not_taken_for_damage(run, old, new, advice):
    ckpt, state = save_steps(run, [1]), state_at(2)
    state.extras["key"] = jax.random.key(0)
    ckpt.save(state)
    rewrite_manifest(folder := ckpt.history()[-1].path, old, new)
    with pytest.raises(jaxckpt.CheckpointError, match=f"{folder} holds .*{advice}") as error:
        jaxckpt.Checkpoint(run).restore_or_save()
    assert not isinstance(error.value, jaxckpt.CorruptError)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"[3,2]", b"[3000000,2000000]"),
        (b"[3,2]", b"[-3,2]"),
        (b'"float32"', b'"O"'),
        (b'"epoch.pkl"', b'"../epoch.pkl"'),
        (b'"layout"', b'"other"'),
        (b'"layout":{"params":[', b'"layout":{"params":7,"x":['),
        (b'"value":"save 1"', b'"value":["x"]'),
        (b'"kind":"dict"', b'"kind":"variable"'),
        (b'["b",', b'["w",'),
        (b'"size":', b'"size":0.5,"x":'),
    ],
)
def test_manifest_that_makes_no_sense_is_damage(run, backend, old, new):
    if old == b'"epoch.pkl"' and backend == "orbax":
        old, new = b'"_METADATA"', b'"../_METADATA"'
    rewrite_manifest(save_steps(run, [1], backend=backend).history()[0].path, old, new)
    with pytest.raises(jaxckpt.CorruptError):
        jaxckpt.load(run)


@pytest.mark.parametrize(
    ("old", "new"), [(b'"float32"', b'"int8"'), (b"[3,2]", b"[2,3]"), (b'["w",', b'["other",')]
)
def test_manifest_that_disagrees_with_orbaxs_files_is_damage(run, old, new):
    rewrite_manifest(save_steps(run, [1], backend="orbax").history()[0].path, old, new)
    with pytest.raises(jaxckpt.CorruptError):
        jaxckpt.load(run)


def test_one_pickle_of_a_save_is_read_under_its_checksums(run):
    file = pathlib.Path(save_steps(run, [1]).params_file)
    readers = (lambda: jaxckpt.load(file), jaxckpt.PickleReader(file.parent, "params").read)
    for read in readers:
        assert_same(read(), state_at(1).params)
    flip(file, file.read_bytes().index(np.float32(1).tobytes()))
    for read in (*readers, lambda: jaxckpt.verify(file)):
        with pytest.raises(jaxckpt.CorruptError, match="fails its checksum"):
            read()
