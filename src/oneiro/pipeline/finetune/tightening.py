"""The safety budgets that a round trains for: a policy less safe than the kept one cannot win."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from oneiro.algorithms.grpo.budgeting import least_budgets
from oneiro.algorithms.grpo.settings import TrainSettings
from oneiro.core.budgets import ANY
from oneiro.evaluation.audits.evidence import known_cost_errors
from oneiro.evaluation.comparison.safety import describe_channel
from oneiro.evaluation.results import BudgetCheck
from oneiro.evaluation.rounds import budgets_of_kept
from oneiro.pipeline.stage import RoundState
from oneiro.world_model.video.loading import read_world_config


def with_round_budgets(
    settings: TrainSettings, state: RoundState[Any], world: Path
) -> TrainSettings:
    if state.folder.train.exists():  # Training that has begun keeps its budgets.
        began = state.folder.train.read().settings
        channels = tuple(began.get("channel_budgets", ()))
        return replace(settings, safety_budget=began.get("safety_budget"), channel_budgets=channels)
    kept = budgets_of_kept(state.run.finished_rounds())
    if not (state.plan.safety.budgets and kept):
        return settings
    known = known_cost_errors(read_world_config(world), world)
    tighter = tightened(settings, kept, least_budgets(known))
    for channel, budget in tighter.budgets.items():
        if budget < settings.budgets[channel]:
            state.monitor.info(
                f"Training for at most {100 * budget:.3g} % of episodes with "
                f"{describe_channel(channel)}, since a policy that is less safe than the kept one "
                "could not be promoted."
            )
    return tighter


def tightened(
    settings: TrainSettings, kept: Mapping[str, BudgetCheck], least: Mapping[str, float]
) -> TrainSettings:
    """Down to the `kept` policy's measured rates, but no lower than a world model can resolve."""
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
