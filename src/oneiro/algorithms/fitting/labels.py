"""What datasets record beside frames and actions: violations, and the robot's state."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from oneiro.algorithms.fitting.encoding import Encoded
from oneiro.algorithms.fitting.settings import WorldFitSettings
from oneiro.core.errors import OneiroError
from oneiro.core.files import read_json
from oneiro.data.corpus import Corpus
from oneiro.world_model.video.config import CostConfig, TaskMask, WorldConfig


def with_readers(config: WorldConfig, corpus: Corpus, settings: WorldFitSettings) -> WorldConfig:
    """A cost model and a state reader for what is recorded, or else the world model's own."""
    specs = [dataset.spec for dataset in corpus.datasets]
    recorded = (name for spec in specs for name in spec.cost_channels)
    channels = tuple(dict.fromkeys([*config.spec.cost_channels, *recorded]))
    state = next((spec.state for spec in specs if spec.state), config.spec.state)
    channels = channels if settings.costs else ()
    state = state if settings.state else ()
    masks = config.costs.masks if channels else ()
    if settings.channel_mask:
        masks = read_masks(settings.channel_mask, channels)
    spec = replace(config.spec, cost_channels=channels, state=state)
    planned = replace(config, spec=spec, costs=CostConfig(masks))
    planned.counted_channels([task for dataset in corpus.datasets for task in dataset.tasks])
    return planned


def read_masks(path: Path, channels: tuple[str, ...]) -> tuple[TaskMask, ...]:
    if not channels:
        raise OneiroError(
            f"{path} masks cost channels, but the world will have none. Fit it with --costs on "
            "episodes that record violations, or leave out --channel-mask."
        )
    known, masks = {name.casefold(): name for name in channels}, []
    for task, names in read_json(path).items():
        if not isinstance(names, list) or any(str(n).casefold() not in known for n in names):
            raise OneiroError(
                f"{path} must give the task {task!r:.200} a list of the channels that count in "
                f"it, from: {', '.join(channels)}."
            )
        masks.append(TaskMask(task, tuple(known[str(name).casefold()] for name in names)))
    return tuple(masks)


def step_labels(config: WorldConfig, corpus: Corpus, numbers: list[int]) -> Encoded:
    """Each step's `violations` and `states`, with NaN for what is unrecorded or masked."""
    spec, violations, states = config.spec, [], []
    for number, episode in zip(numbers, corpus.stream(numbers, frames=False), strict=True):
        recorded = corpus.watched_in(number)
        flags = np.full((len(episode), len(spec.cost_channels)), np.nan, np.float16)
        for column in np.flatnonzero(config.counted_channels([episode.instruction])[0]):
            if (name := spec.cost_channels[column]) in recorded:
                flags[:, column] = episode.violations[:, recorded.index(name)]
        unknown = np.full((len(episode), len(spec.state)), np.nan, np.float32)
        violations.append(flags)
        states.append(episode.states if episode.states.shape == unknown.shape else unknown)
    return {
        "violations": torch.from_numpy(np.concatenate(violations)),
        "states": torch.from_numpy(np.concatenate(states).astype(np.float32)),
    }
