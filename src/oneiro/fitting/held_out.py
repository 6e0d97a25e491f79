"""How a freshly fitted world does on episodes that it never saw."""

from __future__ import annotations

import math
from typing import Any

import torch

from oneiro.episodes.corpus import Corpus
from oneiro.fitting.dynamics import replay
from oneiro.fitting.heads import EPISODES_PER_PASS
from oneiro.fitting.latents import LatentStore
from oneiro.world.config import FRAMES_PER_LATENT, SUCCESS_FRAMES
from oneiro.world.env import lasting_success
from oneiro.world.model import World

PICTURE_EPISODES = 8


@torch.no_grad()
def check_held_out(
    world: World, corpus: Corpus, numbers: list[int], workers: int
) -> dict[str, Any]:
    """Replays real actions from the first frame, and compares the outcomes."""
    store = LatentStore(world, corpus.stream(numbers, workers=workers))
    imagined = torch.zeros_like(store.succeeded)
    for episodes in torch.arange(len(store), device=world.device).split(EPISODES_PER_PASS):
        recent = torch.zeros(len(episodes), SUCCESS_FRAMES - 1, device=world.device)
        for running, windows in replay(world, store, episodes):
            chunk = world.head(windows.latents[:, :, 1:], windows.text).sigmoid()
            probabilities = torch.cat([recent[running], chunk], dim=1)
            imagined[episodes[running]] |= lasting_success(probabilities, SUCCESS_FRAMES).any(dim=1)
            recent[running] = probabilities[:, chunk.shape[1] :]
    real = store.succeeded
    return {
        "successes": int(real.sum()),
        "failures": int((~real).sum()),
        "false_successes": int((imagined & ~real).sum()),
        "missed_successes": int((~imagined & real).sum()),
        "codec_psnr": _codec_psnr(world, corpus, numbers[:PICTURE_EPISODES]),
    }


def _codec_psnr(world: World, corpus: Corpus, numbers: list[int]) -> float:
    errors = []
    for episode in corpus.stream(numbers):
        length = 1 + (len(episode) - 1) // FRAMES_PER_LATENT * FRAMES_PER_LATENT
        frames = torch.as_tensor(episode.frames[None, :length], device=world.device)
        decoded = world.decode(world.encode(frames), length)
        errors.append((decoded.float() - frames.float()).square().mean().item())
    return 10 * math.log10(255**2 / max(1e-4, sum(errors) / len(errors)))
