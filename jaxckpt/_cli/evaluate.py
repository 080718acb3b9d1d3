"""`jaxckpt eval`: compares runs by the metrics of their stored predictions."""

import csv
import sys

from absl import flags

from jaxckpt._cli.output import UsageError, busy_bar, print_json, print_table, printable
from jaxckpt._display import number_text
from jaxckpt.evaluation import COMPARED_METRICS, comparison_rows


def run(values: flags.FlagValues, *paths: str) -> int:
    if values.json and values.csv:
        raise UsageError("Choose one of --json and --csv.")
    with busy_bar("Evaluating"):
        rows = comparison_rows(paths, values.name, values.trusted)
    if values.json:
        print_json(rows)
    elif values.csv:
        table = [rows[0], *(row.values() for row in rows)]
        csv.writer(sys.stdout, lineterminator="\n").writerows(map(_csv_cell, row) for row in table)
    else:
        cells = [[*map(number_text, row.values())] for row in rows]
        print_table(list(rows[0]), cells, numeric=COMPARED_METRICS)
    return 0


def _csv_cell(value: object) -> object:
    if isinstance(value, int | float | None):
        return value
    # A spreadsheet would run text that starts like a formula.
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
