"""A run's saves as a table for notebooks."""

import datetime

from jaxckpt._display import html_table, size_text
from jaxckpt._errors import CheckpointError, count
from jaxckpt._run.info import SaveInfo
from jaxckpt._run.keep import Keep, ranked
from jaxckpt._run.run import Run, not_abandoned, stored_keep


def history_html(run: Run, keep: Keep | None, title: str) -> str:
    try:
        summaries = run.summaries()
    except (CheckpointError, OSError) as error:
        return html_table(title, [], [], [str(error)])
    saves = [summary.info for summary in summaries.values()]
    current = [summary.info for summary in not_abandoned(summaries).values()]
    best = ranked(current, keep or stored_keep(summaries) or Keep())[:1]

    def marks(save: SaveInfo) -> str:
        found = {"best": save in best, "latest": save in current[-1:], "pinned": save.pinned}
        found["abandoned"] = save.path not in current_paths
        return ", ".join(mark for mark, holds in found.items() if holds)

    current_paths = {save.path for save in current}
    metrics = list(dict.fromkeys(name for save in saves for name in save.metrics))
    rows = [
        [
            *(save.step, save.epoch, *map(save.metrics.get, metrics)),
            *(size_text(save.nbytes), save.backend),
            f"{datetime.datetime.fromtimestamp(save.time):%Y-%m-%d %H:%M:%S}",
            marks(save),
        ]
        for save in saves
    ]
    header = ["step", "epoch", *metrics, "size", "backend", "saved", ""]
    return html_table(f"{title}: {count(len(saves), 'save')}", header, rows)
