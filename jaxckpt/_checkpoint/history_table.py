"""A run's saves as a table for notebooks."""

import datetime

from jaxckpt._display import html_table, size_text
from jaxckpt._errors import CheckpointError, count
from jaxckpt._run.keep import Keep, ranked
from jaxckpt._run.run import Run, not_abandoned, stored_keep


def history_html(run: Run, title: str) -> str:
    try:
        summaries = run.summaries()
    except (CheckpointError, OSError) as error:
        return html_table(title, [], [], [str(error)])
    current = [summary.info for summary in not_abandoned(summaries).values()]
    best = ranked(current, run.keep or stored_keep(summaries) or Keep())[:1]
    metrics = list(dict.fromkeys(name for s in summaries.values() for name in s.info.metrics))
    rows = []
    for save, summary in summaries.items():
        info = summary.info
        holds = {"best": info in best, "latest": info in current[-1:], "pinned": info.pinned}
        holds["abandoned"] = save.abandoned
        marks = ", ".join(mark for mark in holds if holds[mark])
        numbers = [info.step, info.epoch, *map(info.metrics.get, metrics)]
        saved = f"{datetime.datetime.fromtimestamp(info.time):%Y-%m-%d %H:%M:%S}"
        rows.append([*numbers, size_text(info.nbytes), info.backend, saved, marks])
    header = ["step", "epoch", *metrics, "size", "backend", "saved", ""]
    return html_table(f"{title}: {count(len(rows), 'save')}", header, rows)
