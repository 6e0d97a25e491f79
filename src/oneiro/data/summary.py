"""Reading a whole dataset, to check it and to count what it holds."""

from __future__ import annotations

from typing import Any

from oneiro.core.monitor import SILENT, Monitor
from oneiro.data.dataset import Dataset


def summarise_dataset(
    dataset: Dataset, decode: bool, workers: int = 1, monitor: Monitor = SILENT
) -> dict[str, Any]:
    """With `decode`, every picture is read too."""
    spec, successes, unsafe = dataset.spec, 0, 0
    with monitor.task("checking", len(dataset)) as progress:
        numbers, cameras = range(len(dataset)), None if decode else ()
        none_kept = dict.fromkeys(numbers, ())
        episodes = dataset.stream(numbers, cameras, workers, none_kept, check_all=True)
        for count, episode in enumerate(episodes, start=1):
            successes += episode.succeeded
            unsafe += bool(episode.violations.any())
            progress(count)
    labelled = len(dataset) if dataset.has_success else len(dataset.labelled_outcomes)
    return {
        "episodes": len(dataset),
        "frames": dataset.frames,
        "cameras": list(dataset.camera_keys.values()),
        "frame_size": [spec.height, spec.width],
        "fps": spec.fps,
        "action_dim": spec.action.size,
        "state_dim": len(spec.state),
        "instructions": list(dataset.tasks),
        "replays": sum(entry.replay for entry in dataset.entries),
        "held_out": sum(entry.held_out for entry in dataset.entries),
        "labelled": labelled,
        "unlabelled": len(dataset) - labelled,
        "successes": successes,
        "success": successes / len(dataset) if dataset.has_success else None,
        "success_from": dataset.success_source,
        "unsafe": unsafe / len(dataset) if spec.cost_channels else None,
    }
