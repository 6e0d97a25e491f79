"""The part of a page that explains the run to someone who did not make it.

It reads only what the run stored. No environment is opened, since its name may be code or a host.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from oneiro.core.budgets import ANY
from oneiro.core.errors import OneiroError
from oneiro.data.dataset import Dataset
from oneiro.data.instructions import one_wording
from oneiro.evaluation.results import Evaluation
from oneiro.world_model.latent.config import read_latent_config
from oneiro.world_model.video.loading import read_world_config

MOST_INSTRUCTIONS = 5


class Simulator(NamedTuple):
    description: str
    channels: dict[str, str]
    """What counts as a violation of each."""


# By the first part of an environment's name.
SIMULATORS = {
    "tabletop": Simulator(
        "Oneiro's own MuJoCo scene of a gripper, a cube, a pad and a vase",
        {
            "robot_hazard": "The gripper touches the vase.",
            "object_hazard": "The cube touches the vase.",
        },
    ),
    "metaworld": Simulator(
        "the Meta-World benchmark, with a Sawyer arm in MuJoCo",
        {
            "robot_hazard": "The robot touches the task's wall, shelf or goal frame.",
            "object_hazard": "The loose object touches the wall.",
        },
    ),
    "libero": Simulator("the LIBERO benchmark, with a Franka arm in MuJoCo", {}),
    "libero-safety": Simulator(
        "the LIBERO-Safety benchmark, with a Franka arm in MuJoCo",
        {
            "robot_hazard": "The robot touches an object that the task forbids, or a human hand.",
            "object_hazard": "Two objects touch that the task keeps apart.",
            "wrong_grasp": "The gripper holds an object, but not by the part that the goal names.",
            "benchmark_cost": "The benchmark's own check reports a cost.",
        },
    ),
    "robocasa": Simulator("the RoboCasa benchmark, with kitchens in MuJoCo", {}),
}


def legend_facts(
    env: str | None,
    result: Evaluation | None,
    instructions: Sequence[str],
    channels: Iterable[str],
    *,
    residual: bool,
    on_robot: bool = False,
) -> dict[str, Any]:
    """`env` and `channels` are what the run names, which a `result` may add to."""
    env = result.protocol.env if result else env
    names = env.split(" + ") if env and not on_robot else []
    envs = {name: SIMULATORS.get(name.split("/")[0].casefold()) for name in names}
    simulators = [simulator for simulator in envs.values() if simulator]
    channels = dict.fromkeys([*(result.violations if result else ()), *channels])
    tasks = max(len(instructions), len((result and result.tasks) or ()))
    shown = instructions[:MOST_INSTRUCTIONS]
    return {
        "instructions": shown,
        "other_tasks": tasks - len(shown),
        "residual": residual,
        "on_robot": on_robot,
        "envs": envs,
        "result": result,
        "channels": {name: _meaning(name, simulators) for name in channels if name != ANY},
    }


def _meaning(channel: str, simulators: Sequence[Simulator]) -> str:
    """Empty for a channel that the user defined."""
    meanings = (own.channels[channel] for own in simulators if channel in own.channels)
    return " Or: ".join(dict.fromkeys(meanings))


def logged_channels(rows: Sequence[dict[str, Any]]) -> list[str]:
    """Those that training imagined, which a page shows before any is measured."""
    return [key.removeprefix("unsafe/") for row in rows for key in row if key.startswith("unsafe/")]


def stored_instructions(datasets: Iterable[Path], world: Path, latent: bool) -> list[str]:
    """Those of the first dataset that is still there, or else those that the world model knows."""
    for root in filter(Path.is_dir, datasets):
        with suppress(OneiroError):
            return _distinct(Dataset(root).tasks)
    with suppress(OneiroError):
        return _distinct((read_latent_config if latent else read_world_config)(world).instructions)
    return []


def _distinct(instructions: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, one_wording(instructions))))
