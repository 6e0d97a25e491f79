"""The safety budgets that a round trains for: a policy less safe than the kept one cannot win."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from oneiro.core.budgets import ANY
from oneiro.evaluation.results import BudgetCheck
from oneiro.rl.settings import TrainSettings
from oneiro.runs.folder import RunFolder


def tightened(
    settings: TrainSettings, kept: Mapping[str, BudgetCheck], least: Mapping[str, float]
) -> TrainSettings:
    """Down to the `kept` policy's measured rates, but no lower than a world can resolve."""
    checks = {name.casefold(): check for name, check in kept.items()}
    floors = {name.casefold(): share for name, share in least.items()}
    budgets = dict(settings.budgets)
    for name, budget in settings.budgets.items():
        if check := checks.get(name.casefold()):
            floor = floors.get(name.casefold(), 1 / check.episodes)
            budgets[name] = min(budget, max(check.rate, floor))
    if budgets == settings.budgets:
        return settings
    channels = tuple(f"{name}={share}" for name, share in budgets.items() if name != ANY)
    return replace(settings, safety_budget=budgets.get(ANY), channel_budgets=channels)


def as_begun(settings: TrainSettings, run: RunFolder) -> TrainSettings:
    began = run.read().settings
    channels = tuple(began.get("channel_budgets", ()))
    return replace(settings, safety_budget=began.get("safety_budget"), channel_budgets=channels)
