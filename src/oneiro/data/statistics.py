"""LeRobot's `stats.json`, which its own trainers normalise with."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from oneiro.data import layout
from oneiro.data.dataset import Dataset
from oneiro.data.episode import Episode

QUANTILES = (1, 10, 50, 90, 99)
# Like LeRobot, estimate the cameras' statistics from a sample.
SAMPLED_EPISODES, SAMPLED_PIXELS = 8, 100_000
MOST_DECODED_PIXELS = 2**23
# Starting a process takes about as long as reading this many without their frames.
EPISODES_PER_READER = 500


def dataset_statistics(dataset: Dataset, workers: int = 1) -> dict[str, Any]:
    numbers = range(len(dataset))
    readers = min(workers, len(numbers) // EPISODES_PER_READER)
    episodes = list(dataset.stream(numbers, cameras=(), workers=readers))
    statistics = {layout.ACTION: _summarise(np.concatenate([e.actions for e in episodes]))}
    if dataset.spec.state:
        statistics[layout.STATE] = _summarise(np.concatenate([e.states for e in episodes]))
    chosen = numbers[:: -(-len(numbers) // SAMPLED_EPISODES)]
    frames = sum(dataset.entries[number].length for number in chosen)
    every = -(-frames * dataset.spec.pixels // MOST_DECODED_PIXELS)

    def sampled(number: int) -> Episode:
        steps = range(0, dataset.entries[number].length, every)
        (episode,) = dataset.stream([number], steps={number: steps})
        return episode

    with ThreadPoolExecutor(max(1, workers)) as threads:  # Decoding frees the interpreter's lock.
        sample = list(threads.map(sampled, chosen))
    for view, camera in enumerate(dataset.spec.cameras):
        pixels = np.concatenate([episode.frames[:, view].reshape(-1, 3) for episode in sample])
        drawn = pixels[np.random.default_rng(0).integers(len(pixels), size=SAMPLED_PIXELS)]
        statistics[dataset.camera_keys[camera]] = _summarise(drawn.reshape(-1, 3, 1, 1) / 255) | {
            "count": [sum(len(episode.frames) for episode in sample)]
        }
    return statistics


def _summarise(values: np.ndarray) -> dict[str, Any]:
    values = values.astype(np.float64)
    summary = {name: getattr(values, name)(axis=0) for name in ("min", "max", "mean", "std")}
    summary |= {f"q{q:02d}": np.percentile(values, q, axis=0) for q in QUANTILES}
    return {name: value.tolist() for name, value in summary.items()} | {"count": [len(values)]}
