"""Prints every benchmark in one table. Peers that are installed beside Pinfold get a figure too."""

import argparse
from pathlib import Path

from benchmarks import calls, evaluate, gateway, guards, interpreter, learning, sandboxes, system
from benchmarks.table import Row, show


def draw(rows: list[Row], path: Path) -> None:
    """The rows that have a target or a peer, and are multiples."""
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot

    rows = [row for row in rows if row.target and row.target <= 10 and "pinfold" in row.ratios][::-1]
    figure, axes = pyplot.subplots(figsize=(11, 0.3 * len(rows) + 1.2), layout="constrained")
    places = range(len(rows))
    axes.scatter([row.target for row in rows], places, marker="|", s=200, color="black", label="target")
    for name in dict.fromkeys(["pinfold", *(name for row in rows for name in row.ratios)]):
        points = [(row.ratios[name], place) for place, row in enumerate(rows) if name in row.ratios]
        axes.scatter(*zip(*points, strict=True), label=name, marker="o" if name == "pinfold" else "x")
    axes.set(xscale="log", xlabel="Multiple of the baseline; less is better")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(places, [row.work for row in rows], fontsize=8)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--chart", type=Path, help="also draw the table into this SVG file")
chart = parser.parse_args().chart
measured = [
    row
    for topic in (system, guards, gateway, evaluate, calls, interpreter, sandboxes, learning)
    for row in topic.measure()
]
show(measured)
if chart:
    draw(measured, chart)
