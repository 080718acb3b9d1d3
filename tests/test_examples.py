"""The README's first block, and examples/train.py."""

import re
import subprocess
import sys
import time

import numpy as np
from helpers import ROOT, assert_same, python, steps

import jaxckpt


def train_command(run, *flags):
    script = [sys.executable, ROOT / "examples/train.py", f"--config={ROOT}/configs/digits.py"]
    return [*script, f"--config.path={run}", *flags]


def train(run, *flags):
    result = subprocess.run(train_command(run, *flags), capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_readmes_first_block_runs_and_resumes(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert python(code, cwd=tmp_path).stdout == "Starting at epoch 0\n"
    assert python(code, cwd=tmp_path).stdout == "Starting at epoch 10\n"


def test_example_passes_97_percent_and_a_second_run_resumes(run):
    assert "Starting" in train(run)
    predictions = jaxckpt.load_predictions(run, val_examples=1)
    assert predictions["val_logits"].shape == (240, 10)
    assert np.mean(predictions["test_logits"].argmax(-1) == predictions["test_labels"]) > 0.97
    history = jaxckpt.Checkpoint(run).history()
    assert f"Resuming {run} at epoch 30" in train(run)
    assert jaxckpt.Checkpoint(run).history() == history


def test_run_killed_and_resumed_ends_bit_identical_to_one_left_alone(tmp_path, backend):
    flags = [
        f"--config.checkpoint.backend={backend}",
        "--config.epochs=20",
        "--config.channels=(8,8)",
    ]
    alone, killed = tmp_path / "alone", tmp_path / "killed"
    train(alone, *flags)
    for epoch in (2, 8):
        with subprocess.Popen(train_command(killed, *flags), stdout=subprocess.DEVNULL) as child:
            while child.poll() is None and not any(
                int(folder.name[6:14]) >= epoch for folder in killed.glob("epoch_*")
            ):
                time.sleep(0.002)
            child.kill()
        assert child.returncode == -9
        assert steps(killed)[-1] < 20
    assert "Resuming" in train(killed, *flags)
    assert {info.backend for info in jaxckpt.Checkpoint(killed).history()} == {backend}
    assert_same(jaxckpt.load(killed), jaxckpt.load(alone))
    assert_same(jaxckpt.load_predictions(killed), jaxckpt.load_predictions(alone))


def test_four_file_example_runs(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/four-files.md").read_text(), re.DOTALL)
    assert python(code[1], cwd=tmp_path).stdout == "[0 1 2]\n"


def test_predictions_example_runs(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/predictions.md").read_text(), re.DOTALL)
    assert python(code[1], cwd=tmp_path).stdout == "10 1.0\n"


def test_conversion_example_runs(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/converting.md").read_text(), re.DOTALL)
    assert python(code[1], cwd=tmp_path).stdout.endswith("4 loaded\n")
