"""Finds the likely cause of a failed resume, and words the advice for it."""

from collections.abc import Sequence

from jaxckpt._cli.check_resume.script import SaveEvent
from jaxckpt._errors import some

NOT_REPEATABLE = (
    "something is not seeded, or the state holds a time or a process id. On a GPU, set "
    "XLA_FLAGS=--xla_gpu_deterministic_ops=true."
)
NO_RESTORE = "the script never restores. Call state = ckpt.restore_or_save() before the loop."
UNUSED = (
    "the script never uses what it restored. Continue from the state that restore_or_save() "
    "returns, including its params and its step, and not from the initial variables."
)
UNUSED_OPTIMIZER = (
    "the optimizer state is saved, but the restart makes a new one. Continue from "
    "state.optimizer_state."
)
STALE = (
    "the script saves a copy of the weights that it does not train. Before each save, put the "
    "trained weights into ckpt.state, or pass the new state to ckpt.save."
)
STALE_AFTER_RESTORE = (
    "the script never uses what it restored: it trains other weights, and goes on saving the "
    "restored ones. Train state.params, or put the NNX module itself into the State."
)

# For each kind of variable: its name in a message, and advice on how to save it.
_KINDS = {
    "optimizer": ("the optimizer state", "Keep all of it in state.optimizer_state."),
    "schedule": ("a schedule's count", "Save it too, or compute the schedule from state.step."),
    "key": ("the PRNG key", "Keep it in state.extras, or fold state.step into a fixed one."),
    "generator": ("a random generator's state", "Put the generator itself into state.extras."),
    "iterator": ("the data position", "Put the iterator, or its position, into state.extras."),
    "statistics": ("the batch statistics", "Keep them in state.model_state."),
    "other": ("a counter", "Keep it in state.extras, or use state.step."),
}
# The kind to report for a number or an array, by the use that its name suggests.
_BY_USE = {"key": "key", "schedule": "schedule", "data": "iterator", "other": "other"}


def from_variables(
    uninterrupted: Sequence[SaveEvent], kill: SaveEvent, restart: Sequence[SaveEvent]
) -> list[str]:
    """Returns a cause for each kind of script variable that the restart failed to restore.

    Args:
        uninterrupted: The saves of the uninterrupted run.
        kill: The save after which the script was killed.
        restart: The saves of the restarted run.
    """
    found: dict[str, list[tuple[str, bool]]] = {}
    for name, kind, is_saved in _not_restored(uninterrupted, kill, restart):
        found.setdefault(kind, []).append((name, is_saved))
    if "optimizer" in found:
        found.pop("schedule", None)
    if "data value" in found and "plain iterator" in found:
        found["data value"] = found["plain iterator"]
    # Only the first tier with a match is reported. A counter or a batch may differ only because a
    # key does, and an iterator with no state to save may have been rebuilt at the right position.
    tiers = [
        {kind: kind for kind in _KINDS},
        {f"{use} counter": kind for use, kind in _BY_USE.items() if use != "other"},
        {f"{use} value": kind for use, kind in _BY_USE.items()},
        {"plain iterator": "iterator"},
        {"other counter": "other"},
    ]
    for tier in tiers:
        causes = [_cause(kind, found[key]) for key, kind in tier.items() if key in found]
        if causes:
            return causes
    return []


def _not_restored(
    uninterrupted: Sequence[SaveEvent], kill: SaveEvent, restart: Sequence[SaveEvent]
) -> list[tuple[str, str, bool]]:
    """Returns the name, kind and `is_saved` of each variable that the restart got wrong.

    Such a variable changes with training, is equal in both runs at the kill, and differs between
    the runs at the next save.
    """
    by_number = {save.number: save.variables for save in uninterrupted}
    later = [save for save in restart if save.number > kill.number and save.number in by_number]
    if not later:
        return []
    before, expected = by_number.get(kill.number, kill.variables), by_number[later[0].number]
    return [
        (name, kind, is_saved)
        for name, (kind, value, is_saved) in later[0].variables.items()
        if name in expected and expected[name][1] != value
        if before.get(name) == kill.variables.get(name) and before.get(name) != expected[name]
    ]


def _cause(kind: str, variables: list[tuple[str, bool]]) -> str:
    what, advice = _KINDS[kind]
    saved = [f"`{name}`" for name, is_saved in variables if is_saved]
    if saved:
        return (
            f"{what} ({some(saved, 3)}) is saved, but the restart does not continue from it. Take "
            "it from the state that restore_or_save() returns."
        )
    names = [f"`{name}`" for name, _ in variables]
    return f"{what} ({some(names, 3)}) is not restored. {advice}"


def by_elimination(*, has_optimizer: bool, has_key: bool) -> str:
    """Returns a cause for when no variable is to blame: what the state seems to lack."""
    candidates = ["the data position"]
    candidates += ["a PRNG key"] * (not has_key) + ["the optimizer state"] * (not has_optimizer)
    listed = " or ".join(candidates)
    return f"training depends on something that is not in the State, such as {listed}."
