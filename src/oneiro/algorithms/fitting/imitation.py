"""Training a policy on the actions that go with recorded frames."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from oneiro.algorithms.fitting.settings import CloneSettings
from oneiro.core.errors import OneiroError
from oneiro.core.monitor import SILENT, Monitor
from oneiro.data.corpus import Corpus
from oneiro.data.episode import Episode
from oneiro.policies.base import TrainablePolicy
from oneiro.training.fit_loop import BatchLoss, FitSummary, Schedule, Setup, fit_what_fits

MAX_FRAME_BYTES = 8 * 2**30


def require_room(corpus: Corpus, every: dict[int, int]) -> None:
    """`every` has, by each episode's number, one frame in how many is taken."""
    frames = sum(-(-corpus.entries[number].length // own) for number, own in every.items())
    if frames * corpus.spec.pixels * 3 > MAX_FRAME_BYTES:
        raise OneiroError(
            f"{corpus} decodes to more than the {MAX_FRAME_BYTES >> 30} GiB that cloning keeps in "
            "memory. Raise --every, or use fewer episodes or fewer --cameras."
        )


def read_every(corpus: Corpus, every: dict[int, int], workers: int) -> list[Episode]:
    """They keep all their actions, but only the frames that are taken."""
    steps = {number: range(0, corpus.entries[number].length, own) for number, own in every.items()}
    return list(corpus.stream(every, workers=workers, steps=steps))


def imitate(
    policy: TrainablePolicy,
    episodes: list[Episode],
    every: Sequence[int],
    settings: CloneSettings,
    device: torch.device,
    muon: bool = False,
    monitor: Monitor = SILENT,
    checkpoint: Path | None = None,
) -> FitSummary:
    examples = examples_of(episodes, policy, every, device)
    loss = partial(imitation_loss, policy, examples, settings)
    schedule = Schedule(settings.steps, settings.rate, muon=muon)
    setup = Setup(checkpoint, graphed=policy.suits_cuda_graphs)
    return fit_what_fits("policy", policy, loss, settings.batch, schedule, monitor, setup)[0]


def _taken_frames(episode: Episode, every: int) -> np.ndarray:
    """To save memory, an episode may hold only these already."""
    return episode.frames[:: every if len(episode.frames) == len(episode) else 1]


def examples_of(
    episodes: list[Episode], policy: TrainablePolicy, every: Sequence[int], device: torch.device
) -> dict[str, Tensor]:
    """For each frame taken, the policy's inputs and its targets for the actions that followed."""
    action, horizon = policy.spec.action, policy.horizon
    spaced = list(zip(episodes, every, strict=True))
    taken = [(episode, np.arange(0, len(episode), own)) for episode, own in spaced]
    following = [
        action.pad(e.actions, len(e) + horizon)[steps[:, None] + np.arange(horizon)]
        for e, steps in taken
    ]
    instructions = [episode.instruction for episode, steps in taken for _ in steps]
    states = np.concatenate([e.states[steps] for e, steps in taken]) if policy.spec.state else None
    examples = policy.trim_padding(policy.encode_inputs(instructions, states))
    examples["frames"] = torch.from_numpy(np.concatenate([_taken_frames(*pair) for pair in spaced]))
    examples["targets"] = policy.cloning_targets(np.concatenate(following))
    return {name: values.to(device) for name, values in examples.items()}


def imitation_loss(
    policy: TrainablePolicy, examples: dict[str, Tensor], settings: CloneSettings, batch: int
) -> BatchLoss:
    def loss(done: Tensor) -> Tensor:
        rows = torch.randint(len(examples["frames"]), (batch,), device=done.device)
        inputs = {name: values.index_select(0, rows) for name, values in examples.items()}
        frames = _shift(inputs["frames"], settings.shift).float()
        inputs["frames"] = frames.add_(torch.randn_like(frames), alpha=settings.pixel_noise)
        targets = inputs.pop("targets")
        return policy.cloning_loss(inputs, targets)

    return loss


def _shift(frames: Tensor, limit: int) -> Tensor:
    """Move each [V, H, W, 3] example's pictures by a random offset, repeating their edges."""
    images, device = frames.flatten(0, 1), frames.device
    rows, columns = (
        torch.arange(side, device=device)
        .add(torch.randint(-limit, limit + 1, (len(images), 1), device=device))
        .clamp(0, side - 1)
        for side in images.shape[1:3]
    )
    # One axis at a time, which a CPU does several times faster than both at once.
    lines = rows + images.shape[1] * torch.arange(len(images), device=device)[:, None]
    moved = images.flatten(0, 1).index_select(0, lines.flatten()).view(images.shape).flatten(2)
    levels = (3 * columns[:, :, None] + torch.arange(3, device=device)).flatten(1)
    return moved.gather(2, levels[:, None].expand_as(moved)).view(frames.shape)
