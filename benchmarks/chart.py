"""Draws docs/speed.svg from the first table of docs/benchmarks.md."""

import re
from pathlib import Path

from matplotlib import figure, rc_context

DOCS = Path(__file__).parent.parent / "docs"
OPERATIONS = ("save", "cold restore", "warm restore")
# The title of each state, and the column of the table in which its saves are.
FIRST_COLUMNS = {"1 GiB in 64 leaves": 1, "5,000 small leaves": 5}


def read_table() -> dict[str, dict[tuple[str, str], float]]:
    """Returns, for each state, the seconds by tool and operation."""
    table = re.search(r"(^\|.*\n)+", (DOCS / "benchmarks.md").read_text(), re.MULTILINE)[0]
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines()[2:]]
    return {
        state: {
            (row[0], operation): float(row[column])
            for row in rows
            for column, operation in enumerate(OPERATIONS, first)
            if row[column]
        }
        for state, first in FIRST_COLUMNS.items()
    }


def draw(states: dict[str, dict[tuple[str, str], float]], path: Path) -> None:
    chart = figure.Figure(figsize=(9, 4.2), layout="constrained")
    grid = chart.subplots(len(states), len(OPERATIONS), sharey=True, sharex="row")
    for row, (state, seconds) in zip(grid, states.items(), strict=True):
        for axes, operation in zip(row, OPERATIONS, strict=True):
            bars = {tool: time for (tool, what), time in seconds.items() if what == operation}
            tools = sorted(bars, key=lambda tool: (tool[0] != "j", tool.lower()))
            colours = ["#1f6fb4" if tool.startswith("jaxckpt") else "#a0a0a0" for tool in tools]
            drawn = axes.barh(tools, [bars[tool] for tool in tools], color=colours)
            axes.bar_label(drawn, fmt="%.2f s", padding=3, fontsize=8)
            axes.set_title(f"{state}: {operation}", fontsize=9, loc="left")
            axes.set_xticks([])
            axes.margins(x=0.22)
            axes.yaxis.set_inverted(True)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        chart.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(read_table(), DOCS / "speed.svg")
