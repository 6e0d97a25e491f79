"""From a recipe's tables to each stage's settings."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

from oneiro.config.recipes import merged
from oneiro.core.errors import OneiroError
from oneiro.core.records import from_plain, to_plain
from oneiro.core.spec import Spec
from oneiro.envs.registry import EnvKind, find_env
from oneiro.evaluation.comparison.promotion import promotion_level
from oneiro.evaluation.settings import EvalSettings
from oneiro.evaluation.statistics import paired_p_value
from oneiro.fitting.settings import CloneSettings
from oneiro.pipeline.settings import RunSettings, Tables
from oneiro.rollout.settings import MAX_EPISODES

T = TypeVar("T")

FEWEST_RECORDED = 10
# What each round decides for its stages. A recipe may not, beside `seed` and `vla` anywhere.
DECIDED = {
    "collect": ("policy", "episodes", "limit", "observe", "chunk"),
    "clone": ("init", "successes_only"),
    "distill": ("policy", "starts"),
    "train": ("policy", "world", "starts"),
    "eval": ("policy", "baseline", "safety_budget", "channel_budgets"),
    "demonstrations": ("limit", "observe", "chunk"),
    "baseline": ("init", "architecture"),
    "final": ("policy", "baseline", "safety_budget", "channel_budgets"),
}


def decided(stage: str) -> tuple[str, ...]:
    return (*DECIDED.get(stage, ()), "seed", "vla")


def resolved(
    recipe: Tables, source: object, name: str, kind: type[T], defaults: dict[str, Any]
) -> T:
    table = getattr(recipe, name)
    for key in sorted(table.keys() & decided(name)):
        raise OneiroError(f"{source}: each round chooses '{name}.{key}' itself. Remove it.")
    return from_plain(kind, merged(defaults, table), f"{source}, in [{name}]")


def if_given(
    recipe: Tables, source: object, name: str, kind: type[T], defaults: dict[str, Any]
) -> T | None:
    return None if getattr(recipe, name) is None else resolved(recipe, source, name, kind, defaults)


def recorded_tables(stages: object) -> dict[str, Any]:
    """As a run's record holds them."""
    return {
        name: {key: table[key] for key in table if key not in decided(name)}
        for name, table in to_plain(stages).items()
        if table is not None
    }


def baseline_settings(
    recipe: Tables, source: object, has_policy: bool, has_datasets: bool
) -> CloneSettings | None:
    """A policy that is given takes its place."""
    if has_policy or recipe.baseline is None:
        return None
    if recipe.demonstrations is None and not has_datasets:
        raise OneiroError(f"{source}: [baseline] needs [demonstrations] or `datasets` to clone.")
    return resolved(recipe, source, "baseline", CloneSettings, {"successes_only": True})


def baseline_spec(baseline: CloneSettings, env: EnvKind) -> Spec:
    """What the clone will need, so that a recipe is checked before any demonstration."""
    seen = env.spec.with_cameras(baseline.cameras, env.name)
    return replace(seen, state=seen.state if baseline.state else (), cost_channels=())


def env_of(loop: RunSettings, init_states: str | None = None) -> EnvKind:
    assert loop.env is not None
    options = loop.simulator
    return find_env(loop.env, replace(options, init_states=init_states or options.init_states))


def episodes_of(evaluation: EvalSettings | None) -> int:
    """The most that both policies play."""
    if evaluation is None:
        return 0
    return 2 * (evaluation.episodes + evaluation.violation_videos * bool(evaluation.repeat_unsafe))


def share_out(
    loop: RunSettings, judging: EvalSettings, budgeted: bool, shown: int, measured: int
) -> tuple[int, ...]:
    """The episodes that each round records. `measured` are those beside the verdicts' own."""
    if paired_p_value(judging.episodes, 0) >= promotion_level(loop.verdicts, budgeted):
        raise OneiroError(
            f"eval.episodes is {judging.episodes}, with which no policy could ever be promoted. "
            "Raise it."
        )
    measured += loop.verdicts * episodes_of(judging)
    share, extra = divmod(loop.budget - shown - measured, loop.rounds)
    if share < FEWEST_RECORDED:
        least = shown + measured + loop.rounds * FEWEST_RECORDED
        raise OneiroError(
            f"budget is {loop.budget}, but measuring takes {measured} episodes, and each of "
            f"{loop.rounds} rounds records at least {FEWEST_RECORDED}. Raise it above "
            f"{least - 1}, or lower rounds or eval.episodes."
        )
    if share >= MAX_EPISODES:
        raise OneiroError(f"A round records fewer than {MAX_EPISODES:,} episodes. Lower budget.")
    return tuple(share + (number < extra) for number in range(loop.rounds))
