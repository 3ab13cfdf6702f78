"""Draws a results.json. It runs in the environment that has matplotlib: `python -m benchmarks.plot JSON PNG`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.models import MODELS
from benchmarks.report import SERVER_TITLES, route_title
from benchmarks.stats import middle_half
from benchmarks.targets import megabytes, milliseconds, per_second, whole_seconds

_COLOURS = {
    "fieldmodel": "#1f7fcb",
    "triton-tensorflow": "#d98a1f",
    "triton-litert": "#eec48c",
    "mlserver": "#a583b8",
    "bare": "#aeb3b8",
}
_COLUMNS = 2


def _panels(run: dict) -> list[tuple]:
    """For each: its title, its figures by server or route, and how to print one."""
    panels = [
        (f"{MODELS[name].title}: time for one call", each["routes"], milliseconds)
        for name, each in run.get("latency", {}).items()
    ]
    if run.get("throughput"):
        panels.append(("digits: answers to 8 clients (more is better)", run["throughput"], per_second))
    if "memory" in run:
        weights = {name: {"median": weight["pss"]} for name, weight in run["memory"].items()}
        panels.append(("Memory at rest (PSS)", weights, megabytes))
    if "restart" in run:
        panels.append(("Restart to first answer", run["restart"], whole_seconds))
    # Panels of a like height share a row.
    return sorted(panels, key=lambda panel: len(panel[1]) < 6)


def _draw(axes, title: str, figures: dict, show) -> None:
    longest = max(middle_half(figure)[1] for figure in figures.values())
    for place, (key, figure) in enumerate(figures.items()):
        low, high = middle_half(figure)
        axes.barh(place, figure["median"], 0.7, color=_COLOURS[key.split("/")[0].removesuffix("-ports")])
        axes.plot([low, high], [place, place], color="#202124", linewidth=0.9)
        weight = "bold" if key.startswith("fieldmodel") else "normal"
        axes.text(high + longest / 60, place, show(figure["median"]), va="center", size=9, weight=weight)
    axes.set_yticks(range(len(figures)), [route_title(key) if "/" in key else SERVER_TITLES[key] for key in figures])
    axes.set(xlim=(0, longest * 1.25), xticks=[])
    axes.set_title(title, loc="left", size=10.5, weight="bold")
    axes.tick_params(length=0, labelsize=9)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.spines["left"].set_bounds(-0.5, len(figures) - 0.5)


def plot(run: dict, file: Path) -> None:
    if not (panels := _panels(run)):
        return
    columns = min(_COLUMNS, len(panels))
    rows = [panels[first : first + columns] for first in range(0, len(panels), columns)]
    heights = [max(len(figures) for _, figures, _ in row) for row in rows]
    figure = Figure((6 * columns, 0.25 * sum(heights) + 0.6 * len(rows) + 0.4), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.12, h_pad=0.08)
    grid = figure.add_gridspec(len(rows), columns, height_ratios=heights, hspace=0.08)
    for number, panel in enumerate(panels):
        axes = figure.add_subplot(grid[divmod(number, columns)])
        _draw(axes, *panel)
        axes.set_ylim(heights[number // columns] - 0.4, -0.6)
    machine = run["machine"]
    note = f"{machine['cores']} cores of {machine['cpu']}. Bars are medians; lines span the middle half of the rounds."
    figure.supxlabel(note, size=9, color="#5f6368")
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    plot(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
