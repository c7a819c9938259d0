"""Draws the leads that speed.py gives on standard input into the file that is named."""

import json
import sys

from matplotlib import pyplot

works, rivals, medians, lows, highs = zip(*reversed(json.load(sys.stdin)), strict=True)
pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "safeserve", "font.size": 9}
figure, axes = pyplot.subplots(figsize=(8, 0.9 + 0.34 * len(works)), layout="constrained")
names = [f"{work}\nagainst {rival}" for work, rival in zip(works, rivals, strict=True)]
axes.barh(names, medians, color="#4c78a8", height=0.6)
axes.hlines(names, lows, highs, color="#222222", linewidth=1)
for name, median, high in zip(names, medians, highs, strict=True):
    axes.annotate(f"{median:.2f}", (high, name), (4, 0), textcoords="offset points", va="center")
axes.axvline(1, color="#b22222", linestyle="--", linewidth=1)
axes.set_xlabel("safeserve's speed over the peer's: the median, and the range over rounds")
axes.margins(x=0.08, y=0.02)
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(sys.argv[1], metadata={"Date": None} if sys.argv[1].endswith(".svg") else None)
