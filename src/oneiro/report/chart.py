"""Imagined and measured success, over training and over rounds. Each chart is an SVG picture."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from oneiro.evaluation.rounds import Round
from oneiro.evaluation.statistics import rate_interval

IMAGINED, MEASURED, INK, EARLIER = "#7a52d1", "#0b7f6b", "#4a5262", "#9aa2b1"
SMOOTHING = 10


def success_chart(rows: list[dict[str, Any]]) -> bytes:
    return _chart("Iteration", partial(_draw_training, rows))


def rounds_chart(rounds: Sequence[Round]) -> bytes:
    return _chart("Round", partial(_draw_rounds, rounds))


def _draw_training(rows: list[dict[str, Any]], axes: Axes) -> None:
    if training := [row for row in rows if "imagined/return" in row]:
        returns = [row["imagined/return"] for row in training]
        smooth = [np.mean(returns[max(0, n + 1 - SMOOTHING) : n + 1]) for n in range(len(returns))]
        label = f"Imagined while exploring (mean of {SMOOTHING} iterations)"
        iterations = [row["iteration"] for row in training]
        axes.plot(iterations, smooth, color=IMAGINED, alpha=0.35, label=label)
    for source, colour, line in (("imagined", IMAGINED, "--"), ("measured", MEASURED, "-")):
        looks = [row for row in rows if f"{source}/success" in row]
        if not looks:
            continue
        iterations = [row["iteration"] for row in looks]
        scores = [(row[f"{source}/success"], row[f"{source}/episodes"]) for row in looks]
        label = f"{source.capitalize()} ({scores[-1][1]} episodes)"
        axes.plot(iterations, [rate for rate, _ in scores], f"o{line}", color=colour, label=label)
        if source == "measured":
            low, high = np.transpose([rate_interval(rate, n) for rate, n in scores])
            axes.fill_between(iterations, low, high, color=colour, alpha=0.12, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _draw_rounds(rounds: Sequence[Round], axes: Axes) -> None:
    for field, label, colour, marker, shift in (
        ("measured_before", "Measured: the earlier policy", EARLIER, "o", -0.1),
        ("measured", "Measured: the new policy", MEASURED, "o", 0.0),
        ("imagined", "Imagined: the new policy", IMAGINED, "D", 0.1),
    ):
        rates = {r.number + shift: rate for r in rounds if (rate := getattr(r, field))}
        if rates:
            success = np.array([rate.success for rate in rates.values()])
            reach = np.abs(np.transpose([rate.interval for rate in rates.values()]) - success)
            axes.errorbar(list(rates), success, reach, fmt=marker, color=colour, label=label)
    axes.set_xticks([found.number for found in rounds])
    axes.set_xlim(0.5, len(rounds) + 0.5)


def _chart(across: str, draw: Callable[[Axes], None]) -> bytes:
    with rc_context({"font.size": 10, "text.color": INK, "svg.hashsalt": "oneiro"}):
        figure = Figure(figsize=(9, 3.7), layout="constrained")
        draw(axes := figure.subplots())
        axes.set_ylim(0, 1.03)
        axes.set_xlabel(across, color=INK)
        axes.set_ylabel("Success", color=INK)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.tick_params(colors=INK, length=0)
        axes.spines[:].set_visible(False)
        axes.grid(axis="y", color="#e4e6eb")
        figure.legend(loc="outside upper left", ncols=3, frameon=False)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()
