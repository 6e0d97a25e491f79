"""Two ways to improve the demo's baseline with real episodes and no world."""

from __future__ import annotations

from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from oneiro.algorithms.fitting.imitation import imitate
from oneiro.algorithms.fitting.settings import CloneSettings
from oneiro.algorithms.grpo.experience import gather_experience
from oneiro.algorithms.grpo.settings import GrpoSettings
from oneiro.algorithms.grpo.update import Grpo
from oneiro.backend.noise import Place, derive_seed
from oneiro.backend.weights import CPU
from oneiro.core.interfaces import Observation, Scene
from oneiro.core.records import from_plain
from oneiro.data.episode import Episode
from oneiro.envs.real import RealEnv
from oneiro.envs.registry import find_env
from oneiro.policies.loading import load_policy
from oneiro.policies.mini import MiniPolicy
from oneiro.rollout.actors import with_noise
from oneiro.rollout.recording import play
from oneiro.training.parallel import Alone
from oneiro.training.ranks import Ranks
from oneiro.workflows.demo import STARTER

BASELINE = STARTER / "baseline"
BATCH = 32


class OneRankEnv(RealEnv):
    def reset(self, starts: Any, group_size: int, seed: int, _place: Place) -> Any:
        return super().reset(starts, group_size, seed)


def clone_successes(
    settings: dict[str, Any],
    episodes: int,
    seed: int,
    folder: Path,
    workers: int,
    device: torch.device,
) -> Path:
    """In rounds: play the latest policy with noise, and clone the successes."""
    how = from_plain(CloneSettings, settings["fit"], "methods.toml")
    policy, rounds, successes = load_policy(BASELINE, CPU), settings["rounds"], []
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)
    with closing(RealEnv(find_env("tabletop"), policy.spec.cameras, workers)) as env:
        for number in range(rounds):
            count = (episodes + number) // rounds
            scenes = [Scene(_scenes(seed, number), scene) for scene in range(count)]
            successes.append(
                [
                    episode
                    for first in range(0, count, BATCH)
                    for episode in _successes(policy, env, scenes[first : first + BATCH], settings)
                ]
            )
            successes = successes[-settings["remembered"] :]
            if any(successes):
                shown = list(chain(*successes))
                imitate(policy.to(device), shown, [how.every] * len(shown), how, device)
                policy.to(CPU)
    policy.save(folder / "policy")
    return folder / "policy"


def _successes(
    policy: MiniPolicy, env: RealEnv, scenes: list[Scene], settings: dict[str, Any]
) -> list[Episode]:
    """Only the frames that the policy sees are rendered, since it is cloned at no others."""
    seen = defaultdict(list)

    def act(observation: Observation[np.ndarray]) -> np.ndarray:
        for row, frame in zip(observation.rows, observation.frames, strict=True):
            seen[row] += [frame] * policy.chunk
        return policy.act(observation.narrowed(env.spec, policy.spec))

    generators = [np.random.default_rng([*scene, 1]) for scene in scenes]
    noisy = with_noise(
        act, env.spec.action, settings["noise"], 0, generators, np.zeros(len(scenes))
    )
    played = enumerate(play(env, scenes, noisy, record=False))
    return [replace(e, frames=np.stack(seen[row])) for row, e in played if e.succeeded]


def real_grpo(
    settings: dict[str, Any], episodes: int, seed: int, folder: Path, workers: int
) -> Path:
    """The rollouts and the update of `train`, with the simulator in the world's place."""
    how = from_plain(GrpoSettings, settings["grpo"], "methods.toml")
    batch = how.groups * how.group_size
    iterations, unspent = divmod(episodes, batch)
    assert not unspent, f"Batches of {batch} would leave {unspent} episodes unused."
    how = replace(how, decay=(round(settings["decay_from"] * iterations), iterations + 1))
    policy = load_policy(BASELINE, CPU)
    grpo = Grpo(policy, how, Alone(policy.log_prob), Ranks(CPU))
    with closing(OneRankEnv(find_env("tabletop"), policy.spec.cameras, workers)) as env:
        for iteration in range(1, iterations + 1):
            scenes = [Scene(_scenes(seed, iteration), group) for group in range(how.groups)]
            rollout, update = (derive_seed(seed, part, iteration) for part in ("rollout", "update"))
            experience = gather_experience(
                policy, env, scenes, how, policy.chunk, rollout, Place(0, batch)
            )
            grpo.update(experience, iteration, update)
    policy.save(folder / "policy")
    return folder / "policy"


def _scenes(seed: int, number: int) -> int:
    return derive_seed(seed, "rival", number) % 2**32
