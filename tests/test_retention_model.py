"""Any sequence of saves, restores and rollbacks agrees with a simple model of `Keep`."""

import dataclasses
import math
import tempfile
import warnings

import pytest
from helpers import assert_same, state_at
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import jaxckpt

POLICIES = st.builds(
    jaxckpt.Keep,
    last=st.none() | st.integers(0, 3),
    best=st.integers(0, 2),
    metric=st.just("loss"),
    mode=st.sampled_from(["min", "max"]),
    every=st.none() | st.integers(2, 4),
)


@dataclasses.dataclass(frozen=True)
class Entry:
    serial: int
    step: int
    loss: float


def superseded(entry, entries):
    return any(other.step == entry.step and other.serial > entry.serial for other in entries)


def beats(first, second, entries, mode):
    """Of equals, one whose number has not been saved again wins, and then the earlier."""
    if first.loss != second.loss:
        return first.loss < second.loss if mode == "min" else first.loss > second.loss
    if superseded(first, entries) != superseded(second, entries):
        return superseded(second, entries)
    return first.serial < second.serial


def rank(entry, entries, mode):
    rivals = [other for other in entries if not math.isnan(other.loss)]
    return sum(beats(o, entry, entries, mode) for o in rivals) if entry in rivals else math.inf


def stays(entry, entries, keep):
    if rank(entry, entries, keep.mode) < keep.best:
        return True
    if superseded(entry, entries):
        return False
    newer = sum(o.serial > entry.serial and not superseded(o, entries) for o in entries)
    is_recent = keep.last is None or newer < max(keep.last, 1)
    return is_recent or (keep.every is not None and entry.step % keep.every == 0)


class Run(RuleBasedStateMachine):
    @initialize(keep=POLICIES)
    def start(self, keep):
        self.folder = tempfile.TemporaryDirectory()
        self.keep, self.entries, self.serial, self.step = keep, [], 0, 0
        self.ckpt = jaxckpt.Checkpoint(self.folder.name, keep=keep)

    def teardown(self):
        if hasattr(self, "folder"):
            self.ckpt.wait()
            self.folder.cleanup()

    @rule(
        advance=st.integers(0, 3),
        loss=st.sampled_from([0.1, 0.2, 0.3, math.nan, None]),
        wait=st.booleans(),
    )
    def save(self, advance, loss, wait):
        self.step, self.serial = self.step + advance, self.serial + 1
        metrics = None if loss is None else {"loss": loss}
        with warnings.catch_warnings(action="error"):
            self.ckpt.save(state_at(self.step, self.serial), metrics=metrics, wait=wait)
        entries = [*self.entries, Entry(self.serial, self.step, loss or math.nan)]
        self.entries = [entry for entry in entries if stays(entry, entries, self.keep)]

    def expect(self, which, entries):
        if not entries:
            with pytest.raises(jaxckpt.NotFoundError):
                self.ckpt.restore(which)
            return
        assert_same(self.ckpt.restore(which), state_at(entries[-1].step, entries[-1].serial))
        self.step = entries[-1].step

    @rule()
    def restore_latest(self):
        self.expect("latest", self.entries)

    @rule(step=st.integers(0, 8))
    def roll_back(self, step):
        self.expect(step, [entry for entry in self.entries if entry.step == step])

    @rule()
    def roll_back_to_the_best(self):
        self.expect("best", [e for e in self.entries if not rank(e, self.entries, self.keep.mode)])

    @precondition(lambda self: self.entries)
    @rule(backend=st.sampled_from(["pickle"] * 5 + ["orbax"]))
    def reopen_with_the_stored_policy(self, backend):
        self.ckpt = jaxckpt.Checkpoint(self.folder.name, backend=backend)
        self.restore_latest()

    @invariant()
    def history_agrees(self):
        assert [info.step for info in self.ckpt.history()] == [e.step for e in self.entries]


Run.TestCase.settings = settings(max_examples=40, stateful_step_count=25)
test_any_sequence_of_saves_restores_and_rollbacks_agrees_with_the_model = Run.TestCase
