"""Scoring policies in a world model. That can rank them, but can never call one better."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from oneiro.backend.device import fast_dtype
from oneiro.backend.noise import SceneNoise, derive_seed
from oneiro.core.errors import OneiroError
from oneiro.core.hub import local_folder
from oneiro.core.interfaces import Env, Observation, Policy
from oneiro.core.monitor import SILENT, Monitor
from oneiro.data.instructions import MOST_TASKS, one_wording
from oneiro.data.starts import StartPool
from oneiro.evaluation.audits.costs import cost_warnings
from oneiro.evaluation.audits.evidence import audited_costs, read_evidence, stored_audit
from oneiro.evaluation.real.measure import SCENES_PER_BATCH
from oneiro.evaluation.results import Rates
from oneiro.evaluation.settings import EvalSettings
from oneiro.evaluation.tally import rates, split_rates
from oneiro.integrations.initial_states import open_starts
from oneiro.rollout.loop import roll_out
from oneiro.rollout.pairing import pair_with_world
from oneiro.runs.folder import RunFolder
from oneiro.world_model.video.config import VIOLATION_THRESHOLD, SuccessChoice
from oneiro.world_model.video.env import ImaginedEnv
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.loading import load_world, own_starts, read_world_config


@dataclass(frozen=True)
class ImaginedTask:
    episodes: int
    imagined_success: float
    imagined_success_interval: tuple[float, ...]


@dataclass(frozen=True)
class ImaginedScore:
    policy: str
    imagined_success: float
    imagined_success_interval: tuple[float, ...]
    imagined_unsafe: float | None = None
    """This and the rest need a cost model."""
    imagined_unsafe_interval: tuple[float, ...] | None = None
    imagined_safe_success: float | None = None
    imagined_safe_success_interval: tuple[float, ...] | None = None
    imagined_violations: dict[str, float] | None = None
    imagined_violation_intervals: dict[str, tuple[float, ...]] | None = None
    imagined_tasks: dict[str, ImaginedTask] | None = None
    """Where the initial states have several instructions."""


@dataclass(frozen=True)
class Ranking:
    source: str
    world: str
    episodes: int
    ranking: tuple[ImaginedScore, ...]
    """The highest first."""
    warnings: tuple[str, ...]


def imagined_outcomes(
    policy: Policy, env: Env[Any, Any], starts: StartPool, episodes: int, steps: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """[N] successes and [N, C] violations, without exploration.

    They come from up to `episodes` of the initial states of whole episodes, evenly spread.
    """
    chosen, _ = _spread(starts, episodes)
    successes, violations = [], []

    def act(noise: SceneNoise, seen: Observation[Any]) -> np.ndarray:
        return policy.act(seen.narrowed(env.spec, policy.spec), noise)[:, :steps]

    for batch in np.array_split(chosen, -(-len(chosen) // SCENES_PER_BATCH)):
        first = env.reset(starts.take(batch), seed=derive_seed(seed, "look", int(batch[0])))
        noise = SceneNoise([(seed, int(number)) for number in batch])
        succeeded = np.zeros(len(batch), bool)
        violated = np.zeros((len(batch), len(env.spec.cost_channels)), bool)
        for seen, _, step in roll_out(env, first, partial(act, noise)):
            succeeded[seen.rows] |= step.success.any(dim=1).cpu().numpy()
            violated[seen.rows] |= (step.costs > VIOLATION_THRESHOLD).any(dim=1).cpu().numpy()
        successes.append(succeeded)
        violations.append(violated)
    return np.concatenate(successes), np.concatenate(violations)


def _spread(starts: StartPool, episodes: int) -> tuple[np.ndarray, list[str]]:
    """Positions in the pool, and their tasks."""

    def tasks_at(positions: np.ndarray) -> list[str]:
        return one_wording([starts.take([n]).instructions[0] for n in positions])

    every = max(1, len(starts.initial) // episodes)
    chosen = starts.initial[::every][:episodes]
    tasks = tasks_at(chosen)
    if every > 1:  # Where tasks take turns, even steps may meet only some of them.
        shifted = starts.initial[every * np.arange(episodes) + np.arange(episodes) % every]
        if set(others := tasks_at(shifted)) > set(tasks):
            return shifted, others
    return chosen, tasks


def rank_in_imagination(
    name: Path,
    settings: EvalSettings,
    starts: Path | None,
    success: SuccessChoice,
    device: torch.device,
    monitor: Monitor = SILENT,
) -> Ranking:
    folder, named = local_folder(name), f"the world {name}"
    config = read_world_config(folder)
    pool = open_starts(starts or own_starts(folder), config.spec, f"The world {name}")
    if not len(pool.initial):
        raise OneiroError(f"{pool.folder} holds only keyframes. Add the starts of whole episodes.")
    candidates = {
        policy: pair_with_world(policy, settings.vla, config, named, settings.chunk)
        for policy in _policies([settings.policy, *filter(None, [settings.baseline])])
    }

    world = load_world(folder, device, fast_dtype(device))
    rule = success.over(config.success)
    env, scores = ImaginedEnv(Imagination(world), rule, settings.max_steps), []
    _, tasks = _spread(pool, settings.episodes)
    with monitor.task("imagine", len(candidates)) as progress:
        for policy, (files, steps, _) in candidates.items():
            outcomes = imagined_outcomes(
                files.deploy(device), env, pool, settings.episodes, steps, settings.seed
            )
            overall = rates(*outcomes, config.spec.cost_channels)
            scores.append(_imagined_score(str(policy), overall, _by_task(tasks, *outcomes)))
            progress(len(scores))
    warnings, evidence = [], read_evidence(folder)
    if evidence.faults(rule):
        warnings.append(f"The world model {name} failed its audit.")
    elif not (evidence.is_settled or stored_audit(folder)):
        warnings.append(f"The world model {name} has not been audited on enough episodes.")
    warnings += [text for pairing in candidates.values() for text in pairing.warnings]
    warnings += cost_warnings((), audited_costs(folder))
    if settings.budgets:
        warnings.append("Only real episodes can say whether a safety budget is met.")
    scores.sort(key=lambda score: -score.imagined_success)
    return Ranking("imagined", str(name), overall.episodes, tuple(scores), tuple(warnings))


def _by_task(
    tasks: list[str], success: np.ndarray, violated: np.ndarray
) -> dict[str, ImaginedTask] | None:
    if not 1 < len(set(tasks)) <= MOST_TASKS:
        return None
    parts = split_rates(tasks, sorted(set(tasks)), success, violated[:, :0], ())
    return {t: ImaginedTask(r.episodes, r.success, r.success_interval) for t, r in parts.items()}


def _imagined_score(
    policy: str, overall: Rates, tasks: dict[str, ImaginedTask] | None
) -> ImaginedScore:
    shown = {
        f"imagined_{name}": value
        for name, value in vars(overall).items()
        if name.startswith("success") or (overall.violations and name != "episodes")
    }
    return ImaginedScore(policy, imagined_tasks=tasks, **shown)


def _policies(names: Sequence[str]) -> list[Path]:
    """A run stands for its checkpoints."""
    policies = []
    for path in map(Path, names):
        run = RunFolder(path)
        policies += (run.saved_checkpoints() or [run.policy]) if run.exists() else [path]
    return policies
