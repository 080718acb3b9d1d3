"""`jaxckpt check-resume`: checks that a training script resumes bit for bit after a kill."""

import dataclasses
import tempfile
from pathlib import Path

import jax
from absl import flags

from jaxckpt._cli.check_resume.check import check_script
from jaxckpt._cli.check_resume.script import Script
from jaxckpt._cli.output import UsageError, print_json, print_line


def run(values: flags.FlagValues, *command: str) -> int:
    if not any("{run}" in word for word in command):
        raise UsageError(
            "The command needs {run} where it takes its folder, as in: "
            "jaxckpt check-resume -- python train.py --workdir={run}"
        )
    # This process only reads saves, and must leave the accelerators to the script.
    jax.config.update("jax_platforms", "cpu")
    with tempfile.TemporaryDirectory(prefix="jaxckpt-check-", dir=values.scratch) as scratch:
        report = (lambda _: None) if values.json else print_line
        finding = check_script(Script(command, Path(scratch).resolve(), report))
    if values.json:
        print_json({"ok": finding.result == "resumes", **dataclasses.asdict(finding)})
    else:
        for line in finding.text().splitlines():
            print_line(line)
    return 0 if finding.result == "resumes" else 1
