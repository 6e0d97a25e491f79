"""What a LeRobot checkpoint's settings and processor steps mean for our pi0.5."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_json
from oneiro.core.spec import CAMERA_PREFIX
from oneiro.core.vla import VlaOptions
from oneiro.data.layout import STATE, STATE_KEYS
from oneiro.policies.lerobot.names import PROCESSOR_FILE
from oneiro.policies.lerobot.processors import Processors, read_processors
from oneiro.policies.lerobot.settings import Settings
from oneiro.policies.pi05.statistics import Range


def defaults(settings: Settings, steps: Processors) -> VlaOptions:
    return VlaOptions(
        cameras=steps.cameras(settings.cameras) or None,
        prompt="state",
        horizon=settings.chunk_size,
        flow_steps=settings.num_inference_steps,
    )


def features(
    settings: Settings, steps: Processors, cameras: Sequence[str]
) -> dict[str, dict[str, Any]] | None:
    """With these inputs LeRobot sees just `cameras`, in order. All cameras share their weights."""
    old, listed = settings.input_features, settings.cameras
    if not old or not listed or tuple(cameras) == steps.cameras(listed):
        return old
    known = {steps.renaming.source(name).removeprefix(CAMERA_PREFIX): name for name in listed}
    names = [known.get(camera, CAMERA_PREFIX + camera) for camera in cameras]
    others = {name: feature for name, feature in old.items() if name not in listed}
    return {name: old.get(name, old[listed[0]]) for name in names} | others


def differences(
    folder: Path, settings: Settings, steps: Processors, given: VlaOptions, options: VlaOptions
) -> list[str]:
    """Warnings of where LeRobot runs this checkpoint otherwise than the `options` do."""
    warnings = []
    theirs = [name.casefold() for name in steps.cameras(settings.cameras)]
    ours = [name.casefold() for name in options.cameras or ()]
    if [name for name in theirs if name in ours] != [name for name in ours if name in theirs]:
        warnings.append(
            f"LeRobot shows {folder} its cameras in the order {', '.join(theirs)}. Give "
            "--vla.cameras in that order."
        )
    if steps.writes_state and options.prompt == "plain":
        warnings.append(
            f"LeRobot writes the state into the prompt of {folder}, so with --vla.prompt plain it "
            "acts otherwise here than there."
        )
    if (source := steps.renaming.source(STATE)) not in STATE_KEYS:
        warnings.append(
            f"{folder} was trained with {source} as its state, and Oneiro reads a dataset's "
            f"{STATE}. Make sure that they hold the same numbers."
        )
    if not given.chunk and settings.n_action_steps not in (None, options.chunk):
        warnings.append(
            f"LeRobot runs {settings.n_action_steps} actions from each call of {folder}, and "
            f"Oneiro {options.chunk} unless --vla.chunk or a world's --robot.chunk says otherwise."
        )
    return warnings


def relative_mask(
    folder: Path, steps: Processors, statistics: Path, actions: Range, state: Range | None
) -> np.ndarray | None:
    """[D] flags, or None if actions do not count from the state."""
    borrowed = statistics != folder / PROCESSOR_FILE and "steps" in read_json(statistics)
    if borrowed and read_processors(statistics).relative.enabled != steps.relative.enabled:
        raise OneiroError(
            f"Only one of {statistics} and {folder} has actions that are relative to the state. "
            "Give --vla.statistics of the same kind."
        )
    if not steps.relative.enabled:
        return None
    if state is None or len(state) < len(actions):
        raise OneiroError(
            f"{folder} has actions of {len(actions)} numbers that are relative to the state, but "
            f"{statistics} is for a state of {len(state or ())}. Restore its own statistics."
        )
    return steps.relative.mask(len(actions))
