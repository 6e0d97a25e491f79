"""Success and safety, over training and over rounds. Each chart is an SVG in a data URI."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from oneiro.core.budgets import ANY
from oneiro.evaluation.comparison.safety import describe_channel
from oneiro.evaluation.rates import logged_rate
from oneiro.evaluation.rounds import Round
from oneiro.policies.config import ActionChange
from oneiro.report.rendering import data_uri

IMAGINED, MEASURED, INK, EARLIER = "#7a52d1", "#0b7f6b", "#4a5262", "#9aa2b1"
BUDGET, CHANNELS = "#c0362c", ("#2563c9", "#d97b06", "#c2409a", "#5c8a12", "#1197b3")
SMOOTHING, LONGEST_NAME = 10, 28
STYLE: dict[Any, Any] = {
    "font.size": 10,
    "text.color": INK,
    "svg.hashsalt": "oneiro",
    # Channels have users' names: no dollar sign makes a formula, and the browser draws the letters.
    "text.parse_math": False,
    "svg.fonttype": "none",
}


def success_chart(rows: list[dict[str, Any]]) -> str:
    return _chart("Iteration", partial(_draw_training, rows))


def rounds_chart(rounds: Sequence[Round]) -> str:
    return _chart("Round", partial(_draw_rounds, rounds))


def changes_chart(changes: Sequence[ActionChange]) -> str:
    draw = partial(_draw_changes, changes)
    return _chart("Call of the policy", draw, "Mean residual, of its bound", 1, 2.8, bottom=-1)


def safety_charts(rows: list[dict[str, Any]], budgets: dict[str, float]) -> dict[str, str]:
    """By what each shows. A run in a world model with no cost model has none."""
    logged, charts = dict.fromkeys(name for row in rows for name in row), {}
    named = [
        name.split("/", 1)[1] for name in logged if name.startswith(("unsafe/", "multiplier/"))
    ]
    channels = dict.fromkeys(name for name in named if name != ANY)
    colours = {ANY: IMAGINED} | dict(zip(channels, cycle(CHANNELS)))
    if "imagined/rollouts_unsafe" in logged or (named and "measured/unsafe" in logged):
        draw = partial(_draw_unsafe, rows, budgets, colours)
        charts["Unsafe episodes"] = _chart("Iteration", draw, "Unsafe episodes", None)
    if any(name.startswith("multiplier/") for name in logged):
        draw = partial(_draw_multipliers, rows, colours)
        charts["The multipliers"] = _chart("Iteration", draw, "Multiplier", None, 2.4, shares=False)
    return charts


def _draw_unsafe(
    rows: list[dict[str, Any]], budgets: dict[str, float], colours: dict[str, str], axes: Axes
) -> None:
    for channel, colour in colours.items():
        key = "imagined/rollouts_unsafe" if channel == ANY else f"unsafe/{channel}"
        label = f"Imagined while exploring, smoothed: {_short(channel)}"
        _draw_smoothed(rows, key, axes, color=colour, label=label, linewidth=1 + (channel == ANY))
    _draw_evaluations(rows, "unsafe", axes)
    by_name = {channel.casefold(): colour for channel, colour in colours.items()} | {ANY: BUDGET}
    for channel, budget in budgets.items():
        colour = by_name.get(channel.casefold(), BUDGET)
        axes.axhline(budget, color=colour, linestyle=":", label=f"Budget: {_short(channel)}")


def _draw_multipliers(rows: list[dict[str, Any]], colours: dict[str, str], axes: Axes) -> None:
    for channel, colour in colours.items():
        if points := _points(rows, f"multiplier/{channel}"):
            axes.plot(*np.transpose(points), color=colour, label=f"For {_short(channel)}")
    axes.set_xlim(left=0)


def _short(channel: str) -> str:
    name = describe_channel(channel)
    return name if len(name) <= LONGEST_NAME else name[: LONGEST_NAME - 1] + "…"


def _points(rows: list[dict[str, Any]], key: str) -> list[tuple[int, float]]:
    return [(row["iteration"], row[key]) for row in rows if key in row]


def _draw_smoothed(rows: list[dict[str, Any]], key: str, axes: Axes, **style: Any) -> None:
    if points := _points(rows, key):
        iterations, values = zip(*points, strict=True)
        smooth = [np.mean(values[max(0, n + 1 - SMOOTHING) : n + 1]) for n in range(len(values))]
        axes.plot(iterations, smooth, **style)


def _draw_training(rows: list[dict[str, Any]], axes: Axes) -> None:
    label = f"Imagined while exploring (mean of {SMOOTHING} iterations)"
    _draw_smoothed(rows, "imagined/return", axes, color=IMAGINED, alpha=0.35, label=label)
    _draw_evaluations(rows, "success", axes)


def _draw_evaluations(rows: list[dict[str, Any]], name: str, axes: Axes) -> None:
    for source, colour, line in (("imagined", IMAGINED, "--"), ("measured", MEASURED, "-")):
        logged = [row for row in rows if f"{source}/{name}" in row]
        if not logged:
            continue
        iterations = [row["iteration"] for row in logged]
        shares, low, high = np.transpose([logged_rate(row, source, name) for row in logged])
        label = f"{source.capitalize()} ({logged[-1][f'{source}/episodes']} episodes)"
        axes.plot(iterations, shares, f"o{line}", color=colour, label=label)
        if source == "measured":
            axes.fill_between(iterations, low, high, color=colour, alpha=0.12, linewidth=0)


def _draw_rounds(rounds: Sequence[Round], axes: Axes) -> None:
    for field, label, colour, marker, shift in (
        ("exploring", "Measured: recording with noise", CHANNELS[1], "s", -0.2),
        ("measured_before", "Measured: the earlier policy", EARLIER, "o", -0.1),
        ("measured", "Measured: the new policy", MEASURED, "o", 0.0),
        ("imagined", "Imagined: the new policy", IMAGINED, "D", 0.1),
    ):
        rates = {r.number + shift: rate for r in rounds if (rate := getattr(r, field))}
        if rates:
            success = np.array([rate.success for rate in rates.values()])
            reach = np.abs(np.transpose([rate.interval for rate in rates.values()]) - success)
            axes.errorbar(list(rates), success, reach, fmt=marker, color=colour, label=label)
    axes.set_xticks([result.number for result in rounds])
    axes.set_xlim(0.5, len(rounds) + 0.5)


def _draw_changes(changes: Sequence[ActionChange], axes: Axes) -> None:
    for change in changes:
        if change.bound:
            shares = np.array(change.by_call) / change.bound
            axes.plot(range(1, len(shares) + 1), shares, ".-", label=_short(change.name))


def _chart(
    across: str,
    draw: Callable[[Axes], None],
    upward: str = "Success",
    top: float | None = 1.03,
    height: float = 3.7,
    shares: bool = True,
    bottom: float = 0,
) -> str:
    with rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(9, height), layout="constrained")
        axes = figure.subplots()
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        draw(axes)
        axes.set_ylim(bottom, top)
        axes.set_xlabel(across, color=INK)
        axes.set_ylabel(upward, color=INK)
        if shares:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.tick_params(colors=INK, length=0)
        axes.spines[:].set_visible(False)
        axes.grid(axis="y", color="#e4e6eb")
        _add_legend(figure)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return data_uri(buffer.getvalue(), "image/svg+xml")


def _add_legend(figure: Figure) -> None:
    """In as many columns as fit."""
    for columns in (3, 2, 1):
        legend = figure.legend(loc="outside upper left", ncols=columns, frameon=False)
        if columns == 1 or legend.get_window_extent().x1 <= figure.bbox.x1:
            return
        legend.remove()
