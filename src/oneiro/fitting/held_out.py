"""How a freshly fitted world does on episodes that it never saw."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from oneiro.episodes.corpus import Corpus
from oneiro.fitting.dynamics import episodes_per_pass, replay
from oneiro.fitting.latents import LatentStore
from oneiro.world.config import FRAMES_PER_LATENT, SuccessRule
from oneiro.world.env import replay_succeeds
from oneiro.world.model import World

PICTURE_EPISODES = 8


@torch.no_grad()
def check_held_out(
    world: World, corpus: Corpus, numbers: list[int], workers: int
) -> dict[str, Any]:
    """Replays real actions from the first frame, and compares the outcomes."""
    store = LatentStore(world, corpus.stream(numbers, workers=workers))
    chunks: list[list[Tensor]] = [[] for _ in numbers]
    for episodes in torch.arange(len(store), device=world.device).split(episodes_per_pass(world)):
        for running, windows in replay(world, store, episodes):
            probabilities = world.head(windows.latents[:, :, 1:], windows.text).sigmoid().cpu()
            for number, chunk in zip(episodes[running].tolist(), probabilities, strict=True):
                chunks[number].append(chunk)
    replays = zip(chunks, store.lengths.tolist(), strict=True)
    imagined = torch.tensor([replay_succeeds(torch.cat(c)[:n], SuccessRule()) for c, n in replays])
    real = store.succeeded.cpu()
    return {
        "successes": int(real.sum()),
        "failures": int((~real).sum()),
        "false_successes": int((imagined & ~real).sum()),
        "missed_successes": int((~imagined & real).sum()),
        "codec_psnr": codec_psnr(world, corpus, numbers),
    }


@torch.no_grad()
def codec_psnr(world: World, corpus: Corpus, numbers: list[int]) -> float:
    errors = []
    for episode in corpus.stream(numbers[:PICTURE_EPISODES]):
        length = 1 + (len(episode) - 1) // FRAMES_PER_LATENT * FRAMES_PER_LATENT
        frames = torch.as_tensor(episode.frames[None, :length], device=world.device)
        decoded = world.decode(world.encode(frames), length)
        errors.append((decoded.float() - frames.float()).square().mean().item())
    return 10 * math.log10(255**2 / max(1e-4, sum(errors) / len(errors)))
