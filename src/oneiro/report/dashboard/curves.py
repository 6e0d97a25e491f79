"""A run's metrics as curves that are small enough to send again whenever they grow."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from oneiro.evaluation.comparison.safety import budgets_of_training
from oneiro.evaluation.rates import logged_rate
from oneiro.evaluation.results import WORRYING_GAP
from oneiro.runs.folder import RunFolder

MAX_POINTS = 400
SOURCES = ("imagined", "measured")
GROUPS = (*SOURCES, "unsafe", "multiplier", "train", "speed", "time")
# Of the rollouts that each iteration learns from, by GRPO and by the residual method.
RETURNS = ("imagined/return", "train/discounted_return")
# These count episodes and time, or are drawn in the chart of success.
UNPLOTTED = ("/episodes", "/rollouts", "/frames", "/channels", "/total", "/success", *RETURNS)
# These end in the name of a cost channel.
NAMED = ("unsafe/", "multiplier/")


def curves(run: RunFolder) -> dict[str, Any]:
    rows = _without_unmeasured(run.read_metrics())
    logged = dict.fromkeys(name for row in rows for name in row)
    names = [name for group in GROUPS for name in logged if name.startswith(f"{group}/")]
    names = [name for name in names if name.startswith(NAMED) or not name.endswith(UNPLOTTED)]
    record = run.read()
    settings, constrained = record.settings, any(name.startswith(NAMED) for name in logged)
    compared = [row for row in rows if all(f"{source}/success" in row for source in SOURCES)]
    gap = compared[-1]["imagined/success"] - compared[-1]["measured/success"] if compared else 0
    return {
        "iteration": rows[-1]["iteration"] if rows else 0,
        "planned": settings.get("iterations"),
        "seconds": rows[-1].get("time/total", 0) if rows else 0,
        "success": {source: _evaluations(rows, source, "success") for source in SOURCES},
        "return": next((_points(rows, name) for name in RETURNS if name in logged), []),
        "can_measure": not record.is_residual,
        "unsafe": {s: _evaluations(rows, s, "unsafe") for s in SOURCES} if constrained else None,
        "budgets": budgets_of_training(settings),
        "others": {name: _points(rows, name) for name in names},
        "worrying_gap": gap if gap > WORRYING_GAP else None,
    }


def _without_unmeasured(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A log may hold 0 % unsafe for an environment that has no violation channel."""
    if any(row.get("measured/channels") or row.get("measured/unsafe") for row in rows):
        return rows
    unmeasured = "measured/unsafe", "measured/channels"
    return [{name: row[name] for name in row if name not in unmeasured} for row in rows]


def _evaluations(rows: list[dict[str, Any]], source: str, name: str) -> list[dict[str, Any]]:
    """Each keeps its own episodes and interval, so too many are thinned and not averaged."""
    logged = [row for row in rows if f"{source}/{name}" in row]
    stride = max(1, math.ceil(len(logged) / MAX_POINTS))
    return [
        {
            "iteration": row["iteration"],
            name: row[f"{source}/{name}"],
            "episodes": row[f"{source}/episodes"],
            "interval": logged_rate(row, source, name).interval,
        }
        for row in logged[::-stride][::-1]
    ]


def _points(rows: list[dict[str, Any]], name: str) -> list[list[float]]:
    """Pairs of iteration and value. In a long run each is the mean of several."""
    pairs = np.array([(row["iteration"], row[name]) for row in rows if name in row], float)
    pairs = pairs[np.isfinite(pairs[:, 1])]
    if len(pairs) <= MAX_POINTS:
        return pairs.tolist()
    return [[part[-1, 0], part[:, 1].mean()] for part in np.array_split(pairs, MAX_POINTS)]
