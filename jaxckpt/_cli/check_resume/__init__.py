"""Proves that a training script resumes. Exits with 1, and the likely cause, if it does not.

Write {run} where the command takes its folder:

  jaxckpt check-resume -- python train.py --workdir={run} --steps=200

It runs the command to its end. It runs it again, kills it after a save in mid-run, and restarts it.
The two final saves must be equal bit for bit. After a failure, up to three more runs look for the
cause, so keep the run short.
"""

import dataclasses
import tempfile
from pathlib import Path

import jax
from absl import flags

from jaxckpt._cli.check_resume.judging import judge
from jaxckpt._cli.check_resume.script import Script
from jaxckpt._cli.output import UsageError, print_json, say

USAGE = "check-resume COMMAND..."


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "scratch",
        None,
        "Where to make the scratch folder. Several machines need one that they share.",
        flag_values=values,
    )


def run(values: flags.FlagValues, *command: str) -> int:
    if not any("{run}" in word for word in command):
        raise UsageError(
            "The command needs {run} where it takes its folder, as in: "
            "jaxckpt check-resume -- python train.py --workdir={run}"
        )
    # The accelerators are the script's. This process only reads saves.
    jax.config.update("jax_platforms", "cpu")
    with tempfile.TemporaryDirectory(prefix="jaxckpt-check-", dir=values.scratch) as scratch:
        script = Script(command, Path(scratch).resolve(), (lambda _: None) if values.json else say)
        finding = judge(script)
    if values.json:
        print_json({"ok": finding.result == "resumes", **dataclasses.asdict(finding)})
    else:
        for line in finding.text().splitlines():
            say(line)
    return 0 if finding.result == "resumes" else 1
