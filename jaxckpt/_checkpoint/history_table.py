"""A run's saves as a table for notebooks."""

import datetime

from jaxckpt._checkpoint.description import size_text
from jaxckpt._checkpoint.keep import Keep, ranked
from jaxckpt._checkpoint.run import Run, stored_keep
from jaxckpt._display import html_table
from jaxckpt._errors import CheckpointError, count


def history_html(run: Run, keep: Keep | None, title: str) -> str:
    try:
        saves = [summary.info for summary in run.summaries().values()]
        best = ranked(saves, keep or stored_keep(run.summaries()) or Keep())[:1]
    except (CheckpointError, OSError) as error:
        return html_table(title, [], [], [str(error)])
    metrics = list(dict.fromkeys(name for save in saves for name in save.metrics))
    rows = [
        [
            *(save.step, save.epoch, *map(save.metrics.get, metrics)),
            *(size_text(save.nbytes), save.backend),
            f"{datetime.datetime.fromtimestamp(save.time):%Y-%m-%d %H:%M:%S}",
            ", ".join(["best"] * (save in best) + ["latest"] * (save is saves[-1])),
        ]
        for save in saves
    ]
    header = ["step", "epoch", *metrics, "size", "backend", "saved", ""]
    return html_table(f"{title}: {count(len(saves), 'save')}", header, rows)
