"""Imagined and measured success over training."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from oneiro.evaluation.statistics import wilson_interval

IMAGINED, MEASURED, INK = "#7a52d1", "#0b7f6b", "#4a5262"
SMOOTHING = 10


def success_chart(rows: list[dict[str, Any]]) -> bytes:
    """An SVG picture."""
    with rc_context({"font.size": 10, "text.color": INK, "svg.hashsalt": "oneiro"}):
        figure = Figure(figsize=(9, 3.7), layout="constrained")
        axes = figure.subplots()
        if training := [row for row in rows if "imagined/return" in row]:
            returns = [row["imagined/return"] for row in training]
            smooth = [
                np.mean(returns[max(0, n + 1 - SMOOTHING) : n + 1]) for n in range(len(returns))
            ]
            label = f"Imagined while exploring (mean of {SMOOTHING} iterations)"
            axes.plot(
                [r["iteration"] for r in training], smooth, color=IMAGINED, alpha=0.35, label=label
            )
        for source, colour, line in (("imagined", IMAGINED, "--"), ("measured", MEASURED, "-")):
            looks = [row for row in rows if f"{source}/success" in row]
            if not looks:
                continue
            iterations = [row["iteration"] for row in looks]
            scores = [(row[f"{source}/success"], row[f"{source}/episodes"]) for row in looks]
            label = f"{source.capitalize()} ({scores[-1][1]} episodes)"
            axes.plot(
                iterations, [rate for rate, _ in scores], f"o{line}", color=colour, label=label
            )
            if source == "measured":
                low, high = np.transpose(
                    [wilson_interval(round(rate * n), n) for rate, n in scores]
                )
                axes.fill_between(iterations, low, high, color=colour, alpha=0.12, linewidth=0)
        axes.set_ylim(0, 1.03)
        axes.set_xlabel("Iteration", color=INK)
        axes.set_ylabel("Success", color=INK)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.tick_params(colors=INK, length=0)
        axes.spines[:].set_visible(False)
        axes.grid(axis="y", color="#e4e6eb")
        figure.legend(loc="outside upper left", ncols=3, frameon=False)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()
