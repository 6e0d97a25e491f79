"""A coach: it learns in imagination in a policy's place, and then teaches that policy.

Rewards are too weak a signal to teach a small policy what to look at, and drawn frames would teach
it the wrong looks. A coach reads the world's own points, and names an action for each real frame.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from oneiro.core.errors import OneiroError
from oneiro.core.files import beside, fingerprint, remove, staged_folder
from oneiro.core.monitor import SILENT, Monitor
from oneiro.episodes.corpus import Corpus
from oneiro.fitting.encoding import block_latents
from oneiro.fitting.imitation import examples_of, imitation_loss, read_every, require_room
from oneiro.fitting.material import successes_in
from oneiro.fitting.settings import CloneSettings, CoachSettings, TeachingSettings
from oneiro.policies.config import Coaching, MiniSize, PolicyConfig
from oneiro.policies.loading import load_policy, open_policy
from oneiro.policies.mini import MiniPolicy
from oneiro.training.fit_loop import Schedule, Setup, fit, fit_what_fits
from oneiro.world.coach_env import coach_spec, latest_points
from oneiro.world.config import FRAMES_PER_LATENT, WorldConfig
from oneiro.world.imagination import steps_per_call
from oneiro.world.loading import load_world
from oneiro.world.model import World


def require_coachable(policy: PolicyConfig, world: WorldConfig) -> None:
    if policy.architecture != "mini" or world.codec.kind != "points" or world.spec.robot_size:
        raise OneiroError(
            "[coach] needs the built-in policy, the codec `points`, and frames at the robot's own "
            "size. Leave it out."
        )
    if (steps := steps_per_call(policy.chunk, "The policy", world)) < policy.chunk:
        raise OneiroError(
            f"The world runs only {steps} of the policy's {policy.chunk} actions, so a coach could "
            "not teach the rest. Raise fit.robot.stride, or leave out [coach]."
        )


def clone_coach(
    datasets: Sequence[Path],
    world_folder: Path,
    policy: Path,
    settings: CoachSettings,
    out: Path,
    device: torch.device,
    *,
    seed: int = 0,
    workers: int = 1,
    monitor: Monitor = SILENT,
) -> None:
    """One for that `policy`: it has the same chunk, and keeps the same deltas still."""
    world, pupil = load_world(world_folder, device), open_policy(policy).config
    corpus = Corpus(datasets, world.config.spec.cameras)
    successes = successes_in(corpus)
    every = dict.fromkeys(successes, settings.every)
    require_room(corpus, every, "Raise coach.every.")
    episodes = read_every(corpus, every, workers)

    torch.manual_seed(seed)
    config = PolicyConfig(
        "mini", replace(coach_spec(world.config), cost_channels=()), MiniSize(chunk=pupil.chunk),
        pupil.seen_scenes, still=pupil.still,
        coaching=Coaching(fingerprint(world_folder), settings.noise),
    )  # fmt: skip
    coach = MiniPolicy(config).to(device)
    examples = examples_of(episodes, coach, list(every.values()), device)
    points = _points(world, examples.pop("frames"))
    no_frames = torch.zeros(settings.batch, 0, dtype=torch.uint8, device=device)

    def loss(_done: Tensor) -> Tensor:
        rows = torch.randint(len(points), (settings.batch,), device=device)
        seen = points[rows] + settings.noise * torch.randn_like(points[rows])
        inputs = {"frames": no_frames, "text": examples["text"][rows], "state": seen}
        return coach.cloning_loss(inputs, examples["targets"][rows])

    fit("coach", coach, loss, Schedule(settings.steps, settings.rate, muon=False), monitor)
    with staged_folder(out) as folder:
        coach.save(folder)


def teach_policy(
    datasets: Sequence[Path],
    world_folder: Path,
    coach_folder: Path,
    policy_folder: Path,
    settings: TeachingSettings,
    out: Path,
    device: torch.device,
    *,
    horizon: int | None = None,
    seed: int = 0,
    workers: int = 1,
    monitor: Monitor = SILENT,
) -> None:
    """On real frames alone, of failures too. The coach has never met those past its `horizon`.

    Teaching that was cut short goes on from its checkpoint beside `out`.
    """
    world = load_world(world_folder, device)
    coach = cast(MiniPolicy, load_policy(coach_folder, device))
    policy = cast(MiniPolicy, load_policy(policy_folder, device))
    corpus = Corpus(datasets, world.config.spec.cameras, bool(policy.spec.state))
    every = settings.every
    taken = dict.fromkeys(range(len(corpus)), every)
    require_room(corpus, taken, "Raise coach.teach.every.")
    episodes = read_every(corpus, taken, workers)

    examples = examples_of(episodes, policy, list(taken.values()), device)
    in_time = np.concatenate([np.arange(0, len(e), every) < (horizon or len(e)) for e in episodes])
    examples = {name: values[torch.from_numpy(in_time)] for name, values in examples.items()}
    frames = examples["frames"]
    with torch.no_grad():
        advice = coach(frames[:, :0], examples["text"], _points(world, frames))
    examples["targets"] = advice.clamp(-1, 1)
    examples["frames"] = frames[:, corpus.spec.views(policy.spec.cameras)]

    torch.manual_seed(seed)
    how = CloneSettings(shift=settings.shift, pixel_noise=settings.pixel_noise)
    loss = partial(imitation_loss, policy, examples, how)
    schedule, work = Schedule(settings.steps, settings.rate), beside(out, "fitting")
    setup = Setup(checkpoint=work / "policy.safetensors")
    fit_what_fits("policy", policy, loss, settings.batch, schedule, monitor, setup)
    policy.config = replace(policy.config, seen_scenes=coach.config.seen_scenes)
    with staged_folder(out) as folder:
        policy.save(folder)
    remove(work)


@torch.no_grad()
def _points(world: World, frames: Tensor) -> Tensor:
    """Of [N, V, H, W, 3] frames."""
    alone = torch.arange(len(frames), device=frames.device)[:, None].expand(-1, FRAMES_PER_LATENT)
    return latest_points(torch.cat([*block_latents(world, frames, alone)]))
