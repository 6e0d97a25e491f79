"""Two ways to improve the demo's baseline with real episodes and no world."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from oneiro.backend.noise import Place, derive_seed
from oneiro.backend.weights import CPU
from oneiro.core.interfaces import Scene
from oneiro.core.records import from_plain
from oneiro.envs.real import RealEnv
from oneiro.envs.registry import find_env
from oneiro.policies.loading import load_policy
from oneiro.rl.experience import gather_experience
from oneiro.rl.grpo import Grpo
from oneiro.rl.settings import GrpoSettings
from oneiro.training.parallel import Alone
from oneiro.training.ranks import Ranks
from oneiro.workflows.demo import STARTER
from oneiro.workflows.starter import Command

BASELINE = STARTER / "baseline"


class OneRankEnv(RealEnv):
    def reset(self, starts: Any, group_size: int, seed: int, _place: Place) -> Any:
        return super().reset(starts, group_size, seed)


def clone_successes(
    settings: dict[str, Any], episodes: int, seed: int, folder: Path, command: Command
) -> Path:
    """In rounds: record the latest policy with noise, and clone the successes."""
    policy, datasets, rounds = BASELINE, [], settings["rounds"]
    for number in range(rounds):
        datasets.append(folder / f"episodes-{number}")
        command(
            "collect", "tabletop", "--policy", policy, "--out", datasets[-1], "--resume",
            "--episodes", (episodes + number) // rounds, "--noise", *settings["noise"],
            "--seed", _scenes(seed, number), "--cameras", "front", "--frames", "png",
        )  # fmt: skip
        earlier, policy = policy, folder / f"clone-{number}"
        flags = [word for key, value in settings["fit"].items() for word in (f"--{key}", value)]
        if not policy.exists():
            command(
                "fit", "policy", *datasets[-settings["remembered"] :], "--init", earlier,
                "--successes-only", "--seed", seed, "--out", policy, *flags,
            )  # fmt: skip
    return policy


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
