"""How a freshly fitted world model does on episodes that it never saw."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oneiro.algorithms.fitting.calibration import (
    cost_errors,
    leniency,
    matching_offsets,
    platt_scaling,
)
from oneiro.algorithms.fitting.dynamics import episodes_per_pass, replay
from oneiro.algorithms.fitting.latents import LatentStore
from oneiro.algorithms.fitting.readers import state_errors
from oneiro.backend.device import mixed_precision
from oneiro.core.files import write_bytes
from oneiro.core.monitor import Monitor
from oneiro.data.corpus import Corpus
from oneiro.data.media import encode_clip, side_by_side
from oneiro.data.starts import StartBatch
from oneiro.rollout.imagined import replay_actions
from oneiro.world_model.video.config import CHUNK, FRAMES_PER_LATENT
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.model import World
from oneiro.world_model.video.readers import LatentCostModel, StateReader
from oneiro.world_model.video.success import sustained

PICTURE_EPISODES, STATE_FRAMES = 8, 4096
# The codec is tried on an episode's start alone, so that a long one takes no more memory.
PICTURE_FRAMES, FILMED_STEPS = 64, 512


@torch.no_grad()
def check_held_out(
    world: World,
    store: LatentStore,
    most: int,
    calibrate: bool,
    most_false: float | None,
    monitor: Monitor,
) -> dict[str, Any]:
    """Replays the actions of at `most` so many episodes, and compares the outcomes."""
    episodes = torch.arange(0, len(store), -(-len(store) // most), device=world.device)
    parts, passes = [], episodes.split(episodes_per_pass(world))
    with monitor.task("checking", len(passes)) as progress:
        for part in passes:
            parts.append(_scores(world, store, part))
            progress(len(parts))
    scores, costs, violated = map(torch.cat, zip(*parts, strict=True))
    real, metrics = store.succeeded[episodes].cpu(), dict[str, Any]()
    if calibrate and (line := platt_scaling(scores, real)):
        layer, (slope, offset) = world.reward_model.output_layer, line
        layer.weight.mul_(slope)
        layer.bias.mul_(slope).add_(offset)
        scores, metrics = slope * scores + offset, {"calibration": list(line)}
    if isinstance(world.cost_model, LatentCostModel):
        offsets = matching_offsets(costs, violated)
        if most_false is not None:
            metrics["cost_leniency"] = leniency(costs + offsets, violated, most_false)
            offsets -= metrics["cost_leniency"]
        world.cost_model.shift(offsets)
        errors = cost_errors(world.config.spec.cost_channels, costs + offsets > 0, violated)
        world.config = replace(world.config, costs=replace(world.config.costs, errors=errors))
        metrics["cost_offsets"] = offsets.tolist()
    if isinstance(world.state_reader, StateReader) and not store.states.isnan().all():
        metrics["state_errors"] = state_errors(world.state_reader, store, STATE_FRAMES)
    imagined = scores.sigmoid() > world.config.success.threshold
    return metrics | {
        "successes": int(real.sum()),
        "failures": int((~real).sum()),
        "false_successes": int((imagined & ~real).sum()),
        "missed_successes": int((~imagined & real).sum()),
    }


def _scores(world: World, store: LatentStore, episodes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each, the highest logit that lasts as a success must, [N].

    Then, as [N, channels], its highest cost logit, and 1 if it really violated, 0 if not, or NaN.
    """
    # A recording stops soon after its success, which would have lasted. So it gets a chunk more.
    lengths = store.lengths[episodes] + CHUNK * store.succeeded[episodes]
    steps = -(-int(lengths.max()) // CHUNK) * CHUNK
    logits = torch.zeros(len(episodes), steps, device=world.device)
    costs = torch.full((len(episodes), store.violations.shape[1]), -math.inf, device=world.device)
    violated = torch.full_like(costs, torch.nan)
    for chunk, (running, windows) in enumerate(replay(world, store, episodes, lengths)):
        logits.view(len(episodes), -1, CHUNK)[running, chunk] = world.reward_model(
            windows.latents[:, :, 1:], windows.text
        )
        if world.cost_model:
            flagged = world.cost_model(windows.latents, windows.actions[:, -CHUNK:], windows.text)
            labels = windows.violations.float()
            flagged = flagged.masked_fill(labels.isnan(), -math.inf).amax(dim=1)
            costs[running] = costs[running].maximum(flagged)
            violated[running] = reduce(torch.fmax, labels.unbind(dim=1), violated[running])
    frames = min(world.config.success.frames, steps)
    beyond = torch.arange(steps, device=world.device) >= lengths.clamp(min=frames)[:, None]
    lasting = sustained(logits.masked_fill(beyond, -math.inf), frames).amax(1)
    return lasting.cpu(), costs.cpu(), violated.cpu()


def film_held_out(
    world: World, corpus: Corpus, numbers: list[int], deadline: float, folder: Path
) -> None:
    """Real beside imagined. On a GPU this rounds the world model's weights, so save those first."""
    imagination, spec = Imagination(world, graphs=False), world.config.spec
    for number in numbers:
        (episode,) = corpus.stream([number], steps={number: range(1 + FILMED_STEPS)})
        real = episode.frames[1 : 1 + FILMED_STEPS]
        start = StartBatch.at(episode, 0, spec.action.rest)
        (played,) = replay_actions(imagination, start, [episode.actions[: len(real)]])
        content, suffix = encode_clip(side_by_side(real, played.frames), spec.frame_rate, "mp4")
        write_bytes(folder / f"episode-{number}.{suffix}", content)
        if time.monotonic() > deadline:
            return


@torch.no_grad()
def codec_psnr(
    world: World, corpus: Corpus, numbers: list[int], deadline: float = math.inf
) -> float:
    errors = []
    for number in numbers[:PICTURE_EPISODES]:
        (episode,) = corpus.stream([number], steps={number: range(1 + PICTURE_FRAMES)})
        length = 1 + min(len(episode) - 1, PICTURE_FRAMES) // FRAMES_PER_LATENT * FRAMES_PER_LATENT
        frames = torch.as_tensor(episode.frames[None, :length], device=world.device)
        with mixed_precision(world.device):
            decoded = world.decode(world.encode(frames), length)
        errors.append((decoded.float() - frames.float()).square().mean().item())
        if time.monotonic() > deadline:
            break
    return 10 * math.log10(255**2 / max(1e-4, sum(errors) / len(errors)))
