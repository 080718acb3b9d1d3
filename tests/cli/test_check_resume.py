"""`jaxckpt check-resume`, on a script with each of the usual faults."""

import sys

import pytest
from helpers import ROOT

SCRIPT = [sys.executable, ROOT / "tests/forgetful.py"]


def test_sound_script_passes_also_through_a_shell_and_below_the_scratch_folder(cli):
    command = f"{sys.executable} {SCRIPT[1]} {{run}}/deep/run none"
    output = cli("check-resume", "--", "sh", "-c", f"{command}; true", "--help")
    assert "PASS: Killed after save 15 and restarted" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "result", "cause"),
    [
        ("key", "differs", "the PRNG key (`key`, `noise_key`) is not restored"),
        ("cursor", "differs", "the data position (`cursor`) is not restored"),
        ("count", "differs", "a schedule's count (`count`) is not restored"),
        ("optimizer", "differs", "the optimizer state (`opt_state`) is not restored"),
        ("momentum", "differs", "the optimizer state is saved, but the restart makes a new one"),
        ("unused weights", "differs", "the script never uses what it restored"),
        ("unused", "starts again", "the script never uses what it restored"),
        ("no restore", "starts again", "the script never restores"),
        ("unseeded", "not repeatable", "something is not seeded"),
        ("stale", "saves do not change", "the script saves a copy of the weights"),
    ],
)
def test_each_fault_gets_its_own_diagnosis(cli, fault, result, cause):
    finding = cli("check-resume", "--json", "--", *SCRIPT, "{run}", fault, status=1)
    assert finding["result"] == result
    assert [text[: len(cause)] for text in finding["causes"]] == [cause]
    assert ("params/w" in finding["leaves"]) == (result != "starts again")


@pytest.mark.parametrize(
    ("fault", "message"),
    [("rare saves", "no save in mid-run"), ("crash", "The restart failed with status 1")],
)
def test_script_that_cannot_be_checked_fails_with_the_reason(cli, fault, message):
    assert message in cli("check-resume", "--", *SCRIPT, "{run}", fault, status=1)


def test_wrong_commands_are_explained(cli):
    assert "needs {run}" in cli("check-resume", "--", *SCRIPT, status=2)
    assert "no Checkpoint save" in cli("check-resume", "--", "echo", "{run}", status=1)
    assert "no-such-program" in cli("check-resume", "--", "no-such-program", "{run}", status=1)
