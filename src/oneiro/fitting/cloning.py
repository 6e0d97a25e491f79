"""Behaviour cloning of the built-in policy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oneiro.backend.inputs import text_features
from oneiro.core.errors import OneiroError
from oneiro.core.files import check_output_folder, staged_folder
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.spec import require_compatible
from oneiro.episodes.corpus import Corpus
from oneiro.episodes.episode import Episode
from oneiro.fitting.settings import CloneSettings
from oneiro.policies.config import POLICY_FILE, POLICY_WEIGHTS, PolicyConfig
from oneiro.policies.loading import load_policy, read_policy_config
from oneiro.policies.mini import MiniPolicy
from oneiro.training.fit_loop import Schedule, fit

MAX_FRAME_BYTES = 8 * 2**30


def clone_policy(
    datasets: Sequence[Path],
    settings: CloneSettings,
    out: Path,
    device: torch.device,
    *,
    workers: int = 1,
    overwrite: bool = False,
    monitor: Monitor = SILENT,
) -> dict[str, Any]:
    check_output_folder(out, (POLICY_FILE, POLICY_WEIGHTS), overwrite)
    if settings.init:
        config = read_policy_config(settings.init)
        corpus = Corpus(datasets, config.spec.cameras, bool(config.spec.state))
        require_compatible(config.spec, f"The policy {settings.init}", corpus.spec, corpus)
    else:
        corpus = Corpus(datasets, settings.cameras, settings.state)
        config = PolicyConfig("mini", corpus.spec, settings.size)
    episodes = list(corpus.stream(_choose_episodes(corpus, settings, monitor), workers=workers))

    torch.manual_seed(settings.seed)
    policy = load_policy(settings.init, device) if settings.init else MiniPolicy(config).to(device)
    policy.config = replace(
        config, seen_scenes=tuple(sorted({*config.seen_scenes, *corpus.seen_scenes}))
    )
    examples = _examples(episodes, config, device)
    if config.spec.state and not settings.init:
        policy.state_mean.copy_(examples["state"].mean(dim=0))
        deviation = examples["state"].std(dim=0, correction=0)
        policy.state_scale.copy_(torch.where(deviation > 1e-6, deviation, 1))

    def batch_loss(_done: Tensor) -> Tensor:
        rows = torch.randint(len(examples["frames"]), (settings.batch,), device=device)
        batch = {name: values[rows] for name, values in examples.items()}
        frames = _shift(batch["frames"], settings.shift).float()
        batch["frames"] = frames + settings.pixel_noise * torch.randn_like(frames)
        targets = batch.pop("targets")
        return torch.nn.functional.smooth_l1_loss(policy(**batch), targets, beta=0.1)

    schedule = Schedule(settings.steps, settings.rate, muon=False)
    summary = fit("policy", policy, batch_loss, schedule, monitor)
    with staged_folder(out) as folder:
        policy.save(folder)
    return {
        "policy": str(out),
        "episodes": len(episodes),
        "frames": len(examples["frames"]),
        "steps": summary.steps,
        "seconds": summary.seconds,
    }


def _choose_episodes(corpus: Corpus, settings: CloneSettings, monitor: Monitor) -> list[int]:
    numbers = list(range(len(corpus)))
    if settings.successes_only:
        corpus.require_success_labels()
        outcomes = corpus.stream(numbers, frames=False)
        numbers = [number for number, episode in enumerate(outcomes) if episode.succeeded]
        if not numbers:
            raise OneiroError(f"{corpus} holds no success. Leave out --successes-only.")
        monitor.info(f"Cloning the {len(numbers)} successes among {len(corpus)} episodes.")
    spec = corpus.spec
    frames = sum(corpus.entries[number].length for number in numbers)
    if frames * spec.pixels * 3 > MAX_FRAME_BYTES:
        raise OneiroError(
            f"{corpus} decodes to more than the {MAX_FRAME_BYTES >> 30} GiB that cloning keeps in "
            "memory. Use fewer episodes or fewer --cameras."
        )
    return numbers


def _examples(
    episodes: list[Episode], config: PolicyConfig, device: torch.device
) -> dict[str, Tensor]:
    """For every frame, the policy's inputs and the [chunk, D] actions that followed."""
    action, chunk = config.spec.action, config.size.chunk
    targets = []
    for episode in episodes:
        actions = (action.pad(episode.actions, len(episode) + chunk) - action.center) / action.scale
        targets.append(actions[np.arange(len(episode))[:, None] + np.arange(chunk)])
    arrays = {"targets": targets, "frames": [episode.frames for episode in episodes]}
    if config.spec.state:
        arrays["state"] = [episode.states for episode in episodes]
    instructions = [episode.instruction for episode in episodes for _ in range(len(episode))]
    examples = {name: torch.from_numpy(np.concatenate(parts)) for name, parts in arrays.items()}
    examples["text"] = text_features(instructions, device)
    return {name: values.to(device) for name, values in examples.items()}


def _shift(frames: Tensor, limit: int) -> Tensor:
    """Move each [V, H, W, 3] example's pictures by a random offset, repeating their edges."""
    images, device = frames.flatten(0, 1), frames.device
    rows, columns = (
        torch.arange(side, device=device)
        .add(torch.randint(-limit, limit + 1, (len(images), 1), device=device))
        .clamp(0, side - 1)
        for side in images.shape[1:3]
    )
    each = torch.arange(len(images), device=device)[:, None, None]
    return images[each, rows[:, :, None], columns[:, None, :]].view(frames.shape)
