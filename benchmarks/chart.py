#!/usr/bin/env python3
"""Draw the README's chart of speed beside PyTorch.

It reads the JSON lines that versus.py prints, each with one more key, "machine", and gives each
machine, device, precision and mode a panel, in the file's order. Of repeated results the last
counts. A panel that lacks most networks is left out, and so is a network that most panels lack.
"""

import argparse
import json
import math
from collections import Counter
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
TITLE = "Speed of a training step, as a multiple of PyTorch's"
DEVICES = {"cpu": "CPU", "cuda": "CUDA", "opencl": "OpenCL"}
AHEAD, BEHIND, INK, FAINT = "#2b7bba", "#e8710a", "#1f2328", "#6e7781"
COLUMNS = 3
STYLE = {
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "figure.facecolor": "white",  # With its own background, it reads the same on a dark page.
    "text.color": INK,
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "tilegrad",
}
Ratios = dict[str, float]


def read_panels(path: Path) -> dict[str, Ratios]:
    """Each workload's ratio, under the title of its panel."""
    panels: dict[str, Ratios] = {}
    for result in map(json.loads, filter(str.strip, path.read_text().splitlines())):
        device = DEVICES[result["device"].partition(":")[0]]
        mode = "plain" if result["plain"] else "compiled"
        title = f"{result['machine']}\n{device}, {result['precision']}, {mode}"
        panels.setdefault(title, {})[result["workload"]] = result["ratio"]
    most = max(map(len, panels.values()))
    return {title: ratios for title, ratios in panels.items() if 2 * len(ratios) > most}


def draw_panel(axes: Axes, ratios: Ratios, workloads: list[str], longest: float) -> None:
    for row, workload in enumerate(workloads):
        ratio = ratios.get(workload)
        if ratio is None:
            label, colour = "not measured", FAINT
        else:
            label, colour = f"{ratio:.2f}", INK if ratio >= 1 else BEHIND
            axes.barh(row, ratio, height=0.7, color=AHEAD if ratio >= 1 else BEHIND)
        end = max(ratio or 0, 1)  # No label crosses the line.
        axes.annotate(label, (end, row), (4, 0), "data", "offset points", va="center", color=colour)
    axes.axvline(1, color=INK, linewidth=1.2)
    axes.set(xlim=(0, 1.22 * longest), ylim=(len(workloads) - 0.4, -0.6))
    axes.set_xticks([1], ["PyTorch = 1"])
    axes.set_yticks(range(len(workloads)), workloads)
    axes.tick_params(length=0, labelcolor=INK)
    axes.spines[:].set_visible(False)


def draw(panels: dict[str, Ratios]) -> Figure:
    """All panels have the same workloads and the same scale."""
    counts = Counter(name for ratios in panels.values() for name in ratios)
    workloads = [name for name, count in counts.items() if 2 * count > len(panels)]
    longest = max(2, *(ratio for ratios in panels.values() for ratio in ratios.values()))
    rows = math.ceil(len(panels) / COLUMNS)
    figure = Figure(figsize=(9, 0.4 + rows * (0.8 + 0.23 * len(workloads))), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.1, h_pad=0.08)
    figure.suptitle(TITLE, fontweight="bold")
    for number, (title, ratios) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, min(COLUMNS, len(panels)), number)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        draw_panel(axes, ratios, workloads, longest)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=DOCS / "results" / "versus.jsonl")
    parser.add_argument("--out", type=Path, default=DOCS / "speed.svg")
    options = parser.parse_args()
    with matplotlib.rc_context(STYLE):
        figure = draw(read_panels(options.results))
        figure.savefig(options.out, metadata={"Title": TITLE, "Date": None, "Creator": None})


if __name__ == "__main__":
    main()
