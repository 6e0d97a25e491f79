"""Safety budgets: the share of episodes that may have a violation."""

from __future__ import annotations

from collections.abc import Sequence

from oneiro.core.errors import OneiroError

ANY = "any"
"""Stands for all cost channels together."""


def parse_budgets(overall: float | None, by_channel: Sequence[str]) -> dict[str, float]:
    """From `--safety-budget` and the `NAME=SHARE` words of `--channel-budgets`."""
    budgets = {} if overall is None else {ANY: _share("safety_budget", overall)}
    for word in by_channel:
        name, _, number = (part.strip() for part in word.rpartition("="))
        try:
            share = float(number)
        except ValueError:
            name = ""
        if not name:
            raise OneiroError(
                f"channel_budgets holds {word!r:.80}. Write each as NAME=SHARE, such as "
                "robot_hazard=0.02."
            )
        if name.casefold() in map(str.casefold, budgets):
            raise OneiroError(f"The budget of {name!r:.80} is given twice. Keep one.")
        budgets[name] = _share(f"The budget of {name!r:.80}", share)
    return budgets


def match_budgets(
    budgets: dict[str, float], channels: Sequence[str], owner: object
) -> dict[str, float]:
    """The same budgets, under the names that `owner` gives its channels."""
    known = {name.casefold(): name for name in (*channels, ANY)}
    for name in budgets:
        if name.casefold() not in known:
            raise OneiroError(
                f"{owner} has no cost channel {name!r:.80}. Choose from: {', '.join(channels)}."
            )
    return {known[name.casefold()]: share for name, share in budgets.items()}


def _share(name: str, value: float) -> float:
    if not 0 <= value < 1:
        raise OneiroError(
            f"{name} is {value}, but must be a share of episodes from 0 to below 1. "
            "For 5 %, write 0.05."
        )
    return value
