"""From a recipe's tables to each stage's settings, and its share of the budget."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeVar

from oneiro.algorithms.fitting.settings import CloneSettings
from oneiro.config.recipes import merged
from oneiro.config.resolve import Table, override_table
from oneiro.core.errors import OneiroError
from oneiro.core.records import from_plain, to_plain
from oneiro.core.spec import Spec
from oneiro.envs.kind import EnvKind
from oneiro.envs.registry import find_env
from oneiro.evaluation.comparison.promotion import promotion_level
from oneiro.evaluation.settings import EvalSettings
from oneiro.evaluation.statistics import paired_p_value
from oneiro.pipeline.settings import FinalSettings, RunSettings, SelectionSettings
from oneiro.policies.detection import EXPERT
from oneiro.rollout.actors import open_player
from oneiro.rollout.collect import check_collection
from oneiro.rollout.settings import MAX_EPISODES, CollectSettings

T = TypeVar("T")

FEWEST_RECORDED = 10
# Keys that the run sets itself, as it does every table's `seed` and `vla`. A recipe may not.
SET_BY_ROUND = {
    "collect": ("policy", "episodes", "limit", "observe", "chunk"),
    "clone": ("init", "successes_only"),
    "distill": ("policy", "starts"),
    "train": ("policy", "world", "starts"),
    "eval": ("policy", "baseline", "safety_budget", "channel_budgets"),
    "demonstrations": ("limit", "observe", "chunk"),
    "baseline": ("init", "architecture"),
    "final": ("policy", "baseline", "safety_budget", "channel_budgets"),
}


@dataclass(frozen=True, kw_only=True)
class SharedTables:
    """The tables that the loop itself reads, checked and with their defaults filled in."""

    eval: EvalSettings
    demonstrations: CollectSettings | None
    baseline: CloneSettings | None
    final: FinalSettings | None
    selection: SelectionSettings | None = None

    @property
    def bootstrap_episodes(self) -> int:
        """The most that the run spends on making a baseline."""
        if self.demonstrations is None:
            return 0
        count = self.demonstrations.episodes
        return self.selection.most_episodes(count) if self.selection else count


def shared_tables(
    recipe: RunSettings,
    source: str,
    baseline: CloneSettings | None,
    cameras: tuple[str, ...],
    eval_defaults: Table,
    scenes: int,
) -> SharedTables:
    """`eval_defaults` hold for [eval] and [final], and `scenes` is the default of eval.episodes."""
    measuring = {"policy": "", "repeat_unsafe": False} | eval_defaults
    recording = {"policy": EXPERT, "cameras": cameras}
    return SharedTables(
        eval=resolve_table(recipe, source, "eval", EvalSettings, measuring | {"episodes": scenes}),
        demonstrations=optional_table(recipe, source, "demonstrations", CollectSettings, recording),
        baseline=baseline,
        final=optional_table(recipe, source, "final", FinalSettings, measuring),
    )


def _set_by_round(stage: str) -> tuple[str, ...]:
    return (*SET_BY_ROUND.get(stage, ()), "seed", "vla")


def resolve_table(recipe: RunSettings, source: str, name: str, kind: type[T], defaults: Table) -> T:
    """The recipe's table `name` as the dataclass `kind`. It overrides `defaults`."""
    table = getattr(recipe, name)
    if keys := sorted(table.keys() & _set_by_round(name)):
        raise OneiroError(f"{source}: each round chooses '{name}.{keys[0]}' itself. Remove it.")
    return from_plain(kind, merged(defaults, override_table(kind, table)), f"{source}, in [{name}]")


def optional_table(
    recipe: RunSettings, source: str, name: str, kind: type[T], defaults: Table
) -> T | None:
    if getattr(recipe, name) is None:
        return None
    return resolve_table(recipe, source, name, kind, defaults)


def recorded_tables(tables: SharedTables) -> Table:
    """As a run's record holds them."""
    return {
        name: {key: table[key] for key in table if key not in _set_by_round(name)}
        for name, table in to_plain(tables).items()
        if table is not None
    }


def baseline_settings(recipe: RunSettings, source: str) -> CloneSettings | None:
    """A policy that is given takes its place."""
    if recipe.policy or recipe.baseline is None:
        return None
    if recipe.demonstrations is None and not recipe.datasets:
        raise OneiroError(f"{source}: [baseline] needs [demonstrations] or `datasets` to clone.")
    return resolve_table(recipe, source, "baseline", CloneSettings, {"successes_only": True})


def baseline_spec(baseline: CloneSettings, env: EnvKind) -> Spec:
    """What the clone will need, so that a recipe is checked before any demonstration."""
    seen = env.spec.with_cameras(baseline.cameras, env.name)
    return replace(seen, state=seen.state if baseline.state else (), cost_channels=())


def check_demonstrations(tables: SharedTables, env: EnvKind) -> None:
    if tables.demonstrations:
        check_collection(env, tables.demonstrations)
        open_player(tables.demonstrations.policy, env, "cpu")


def env_of(settings: RunSettings, init_states: str | None = None) -> EnvKind:
    assert settings.env is not None
    options = settings.simulator
    return find_env(settings.env, replace(options, init_states=init_states or options.init_states))


def _episodes_of(evaluation: EvalSettings | None) -> int:
    """The most that both policies play."""
    if evaluation is None:
        return 0
    repeated = evaluation.violation_videos if evaluation.repeat_unsafe else 0
    return 2 * (evaluation.episodes + repeated)


def divide_budget(
    settings: RunSettings, tables: SharedTables, has_safety_budget: bool, periodic: int = 0
) -> tuple[int, ...]:
    """The episodes that each round records. `periodic` more are measured during training."""
    evaluation, bootstrap = tables.eval, tables.bootstrap_episodes
    level = promotion_level(settings.verdicts, has_safety_budget)
    if paired_p_value(evaluation.episodes, 0) >= level:
        raise OneiroError(
            f"eval.episodes is {evaluation.episodes}, with which no policy could ever be promoted. "
            "Raise it."
        )
    measured = settings.verdicts * _episodes_of(evaluation) + _episodes_of(tables.final) + periodic
    share, extra = divmod(settings.budget - bootstrap - measured, settings.rounds)
    if share < FEWEST_RECORDED:
        least = bootstrap + measured + settings.rounds * FEWEST_RECORDED
        raise OneiroError(
            f"budget is {settings.budget}, but measuring takes {measured} episodes, and each of "
            f"{settings.rounds} rounds records at least {FEWEST_RECORDED}. Raise it above "
            f"{least - 1} with --eval.episodes {evaluation.episodes}, or lower rounds or "
            "eval.episodes."
        )
    if share >= MAX_EPISODES:
        raise OneiroError(f"A round records fewer than {MAX_EPISODES:,} episodes. Lower budget.")
    return tuple(share + (number < extra) for number in range(settings.rounds))
