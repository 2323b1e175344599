"""Draw the time lost per checkpoint from the benchmark's JSON: python -m benchmarks.chart IN.json OUT.svg"""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def draw(results, path):
    tables = [table for group in results["groups"].values() for table in group]
    rows = next(table for table in tables if table["title"] == "Training time lost")["rows"][::-1]
    colours = [
        "#1a7f37" if r["name"] == "torchkeep" else "#c8c8c8" if "floor" in r["name"] else "#6e8fb3" for r in rows
    ]
    ranges = [
        [(row["median"] - row["min"]) / 1e3 for row in rows],
        [(row["max"] - row["median"]) / 1e3 for row in rows],
    ]
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.barh([row["name"] for row in rows], [row["median"] / 1e3 for row in rows], xerr=ranges, color=colours)
    axes.set_xlabel("Seconds of training lost per checkpoint (median and range)")
    axes.set_title(f"{results['workload']['name']}, {results['workload']['bytes'] / 1e9:.2g} GB", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "torchkeep"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
