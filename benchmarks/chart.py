"""Draws the result of the checkpoint benchmark."""

OPERATIONS = ("save", "cold restore", "warm restore")


def draw(states: dict[str, dict[tuple[str, str], float]], path: str) -> None:
    """Takes, for each state, the seconds by tool and operation."""
    from matplotlib import figure, rc_context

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
