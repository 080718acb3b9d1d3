"""Deletes the saves that the run's policy does not keep, and the remains of killed ones.

The flags change the stored policy for this call only. Pinned saves stay. The saves of an earlier
run in the same folder, which training spares, do not.
"""

import dataclasses

from absl import flags

from jaxckpt._cli.output import print_json, say, track
from jaxckpt._display import size_text
from jaxckpt._errors import CheckpointError, count
from jaxckpt._processes.group import SINGLE_PROCESS
from jaxckpt._run.keep import Keep, ranked
from jaxckpt._run.lineage import Lineage
from jaxckpt._run.opening import existing
from jaxckpt._run.retention import Retention, delete_if_sound
from jaxckpt._run.run import Run, not_abandoned, of_another_run, stored_keep
from jaxckpt._run.saves import Save, SaveMetadata
from jaxckpt._storage import commit

USAGE = "prune RUN"


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_bool(
        "dry_run", False, "Say what would go, and delete nothing.", flag_values=values
    )
    flags.DEFINE_alias("dry-run", "dry_run", flag_values=values)
    flags.DEFINE_integer("last", None, "Keep this many of the newest.", flag_values=values)
    flags.DEFINE_integer("best", None, "Keep this many of the best.", flag_values=values)
    flags.DEFINE_string("metric", None, "The metric that says which are best.", flag_values=values)
    flags.DEFINE_enum("mode", None, ["min", "max"], "Which end is best.", flag_values=values)
    flags.DEFINE_integer("every", None, "Keep the multiples of this number.", flag_values=values)


def run(values: flags.FlagValues, path: str) -> int:
    found = Run(existing(path), trusted=values.trusted)
    saves, summaries = found.listing()
    if not saves:
        raise found.not_found()
    given = {field.name: values[field.name].value for field in dataclasses.fields(Keep)}
    changes = {name: value for name, value in given.items() if value is not None}
    keep = dataclasses.replace(stored_keep(summaries) or Keep(), **changes)
    infos = {save: summary.info for save, summary in summaries.items()}
    if values.metric and not ranked(list(infos.values()), keep):
        raise CheckpointError(f"No save in {found.root} has a value for {keep.metric!r}.")
    doomed = _expired(found, summaries, keep)
    if doomed:
        # A sound old save must not go in favour of a damaged new one.
        staying = [save for save in not_abandoned(summaries) if save.commit and save not in doomed]
        for save in track(staying, "Verifying"):
            found.read_if_kept(save, lambda save: save.verify(), SINGLE_PROCESS)
    if not values.dry_run:
        commit.sweep(found.root)
        doomed = [save for save in track(doomed, "Deleting") if delete_if_sound(save)]
    if values.json:
        deleted = [{"step": infos[save].step, "path": save.folder.path} for save in doomed]
        print_json(
            {"dry_run": values.dry_run, "keep": dataclasses.asdict(keep), "deleted": deleted}
        )
        return 0
    verb = "Would delete" if values.dry_run else "Deleted"
    for save in doomed:
        say(f"{verb} {save.folder}")
    nbytes = sum(infos[save].nbytes for save in doomed)
    say(f"{verb} {count(len(doomed), 'save')}, {size_text(nbytes)}, under {keep}.")
    return 0


def _expired(found: Run, summaries: dict[Save, SaveMetadata], keep: Keep) -> list[Save]:
    """Saves that were copied in stay until a later save has warned of them."""
    current = list(not_abandoned(summaries).items())
    lineage = current[-1][1].lineage if current else Lineage()
    if others := of_another_run(summaries):
        found.report_other_run(current[-1][0], others)
    lineage = dataclasses.replace(lineage, protected=tuple(save.name for save in others))
    retention = Retention(found)
    expired = retention.not_in_use(retention.expired(summaries, keep, lineage))
    return [save for save in expired if not save.folder.is_link()]
