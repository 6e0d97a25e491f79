"""`oneiro.make_env`"""

from __future__ import annotations

import inspect
import warnings
from pathlib import Path

import torch
from gymnasium.vector import AutoresetMode

from oneiro.api.arguments import PathLike, as_integer, as_text
from oneiro.api.failures import explained_failures
from oneiro.api.latent_episodes import LatentEpisodes
from oneiro.api.vector_env import Episodes, Reward, WorldModelEnv
from oneiro.api.video_episodes import VideoEpisodes
from oneiro.backend.device import fast_dtype, pick_device
from oneiro.core.errors import OneiroError
from oneiro.core.hub import local_folder
from oneiro.core.residual import is_latent_world
from oneiro.evaluation.audits.cross_validation import cross_validate
from oneiro.evaluation.audits.evidence import read_evidence
from oneiro.integrations.initial_states import open_starts
from oneiro.world_model.latent.config import read_latent_config
from oneiro.world_model.latent.folder import load_latent_world
from oneiro.world_model.video.config import FRAMES_PER_LATENT
from oneiro.world_model.video.env import ImaginedEnv
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.loading import (
    load_world,
    own_starts,
    read_world_config,
    require_known_tasks,
)

AUTORESET_MODES = (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP)


@explained_failures()
def make_env(
    world: PathLike,
    num_envs: int = 1,
    reward: Reward | None = None,
    *,
    chunk: int | None = None,
    starts: PathLike | None = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    device: str | torch.device = "auto",
) -> WorldModelEnv:
    """Open a world model as a `gymnasium.vector.VectorEnv`.

    A video world model observes frames and state, and takes the robot's actions. A latent one
    observes its latent state, and takes residuals.

    Args:
        world: The world model's folder or Hugging Face id.
        num_envs: How many episodes are imagined at once.
        reward: `reward(observation, action, next_observation, info)` gives one reward for each
            environment. By default a success is worth 1, and every other step 0.
        chunk: The robot's actions in one step; by default the fewest that the model can imagine.
        starts: A folder of initial states for a video world model; by default its own.
        autoreset_mode: Gymnasium's "NextStep" or "SameStep".
        device: "auto", "cpu", "cuda" or "cuda:N".
    """
    name, num_envs = as_text(world, "world"), as_integer(num_envs, "num_envs", least=1)
    chunk = None if chunk is None else as_integer(chunk, "chunk", least=1)
    pool = None if starts is None else Path(as_text(starts, "starts"))
    if reward is not None:
        _check_reward(reward)
    if not any(autoreset_mode in (mode, mode.value) for mode in AUTORESET_MODES):
        raise OneiroError(f"autoreset_mode is {autoreset_mode}. Give 'NextStep' or 'SameStep'.")
    place, folder = pick_device(str(device)), local_folder(Path(name))
    open_episodes = _open_latent if is_latent_world(folder) else _open_video
    episodes, failed_audit = open_episodes(folder, f"The world model {name}", chunk, pool, place)
    if failed_audit:
        warnings.warn(
            f"The world model {name} failed its audit, so what is learned in it may not hold on "
            "the robot. `oneiro audit` says why.",
            stacklevel=2,
        )
    return WorldModelEnv(episodes, num_envs, reward, AutoresetMode(autoreset_mode))


def _check_reward(reward: Reward) -> None:
    parameters = "observation", "action", "next_observation", "info"
    try:
        inspect.signature(reward).bind(*parameters)
    except (TypeError, ValueError):
        raise OneiroError(
            f"reward is {reward!r:.80}. Give a function reward({', '.join(parameters)}) that "
            "returns one number for each environment."
        ) from None


def _open_video(
    folder: Path, title: str, chunk: int | None, starts: Path | None, device: torch.device
) -> tuple[Episodes, bool]:
    """The episodes, and whether the world model failed its audit."""
    config = read_world_config(folder)
    least = FRAMES_PER_LATENT * config.spec.frame_stride
    if chunk and chunk % least:
        raise OneiroError(
            f"{title} imagines {least} actions at a time. Give a chunk that is a multiple of "
            f"{least}, not {chunk}."
        )
    pool = open_starts(starts or own_starts(folder), config.spec, title)
    require_known_tasks(config, pool)
    if not len(pool.initial):
        raise OneiroError(f"{pool.folder} holds only keyframes. Add the starts of whole episodes.")
    env = ImaginedEnv(Imagination(load_world(folder, device, fast_dtype(device))), config.success)
    faults = read_evidence(folder).faults(config.success)
    return VideoEpisodes(env, pool, chunk or least), bool(faults)


def _open_latent(
    folder: Path, title: str, chunk: int | None, starts: Path | None, device: torch.device
) -> tuple[Episodes, bool]:
    """The episodes, and whether the world model failed its audit."""
    config = read_latent_config(folder)
    if config.base is None:
        raise OneiroError(
            f"{title} was fitted without a base policy, so it has never seen a residual. Fit it "
            "again with `oneiro fit world --kind latent --policy POLICY`."
        )
    if chunk not in (None, config.chunk):
        raise OneiroError(f"{title} always steps by {config.chunk} actions. Leave chunk out.")
    if starts:
        raise OneiroError(f"{title} begins as its own recorded episodes did. Leave starts out.")
    world = load_latent_world(folder, device)
    return LatentEpisodes(world.model, world.data), cross_validate(world.model, world.data).failed
