"""Checking an env against a recorded success, before its faults can be taken for a policy's."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.files import write_bytes
from oneiro.core.interfaces import Scene
from oneiro.core.monitor import Monitor
from oneiro.core.spec import require_compatible
from oneiro.data.dataset import Dataset
from oneiro.data.episode import Episode
from oneiro.data.media import encode_png, side_by_side
from oneiro.envs.handle import Handle
from oneiro.envs.kind import EnvKind

EPISODES_SEARCHED = 200
CHUNK = 8
# Of the mean pixel. Video coding and another graphics driver both stay far below these.
BRIGHTNESS_TOLERANCE, PIXEL_TOLERANCE = 0.1, 12.0
# A convention is blamed if undoing it leaves at most this share of the difference.
EXPLAINED = 0.6
CONVENTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "turned by 180 degrees": lambda frame: frame[::-1, ::-1],
    "upside down": lambda frame: frame[::-1],
    "mirrored": lambda frame: frame[:, ::-1],
    "in BGR order": lambda frame: frame[..., ::-1],
}


class Fault(NamedTuple):
    finding: str
    recorded: np.ndarray  # [V, H, W, 3]
    seen: np.ndarray  # [V, H, W, 3]


def preflight(kind: EnvKind, name: Path, picture: Path | None, monitor: Monitor) -> None:
    """A fault is an error, and its two frames go to `picture`, or else to a temporary file."""
    dataset = Dataset(name)
    require_compatible(dataset.spec, f"The dataset {name}", kind.spec, kind.name)
    number, origin = _first_success(dataset), dataset.origin
    (episode,), cameras = dataset.stream([number]), dataset.spec.cameras
    scene, recorded_with = episode.scene, origin.settings.get("versions", {}) if origin else {}
    if kind.for_training and recorded_with.get("init_states") == "fresh":
        kind = kind.for_training()
    if origin and origin.env != kind.name and kind.tasks:  # Its scene would be another task's.
        scene = None
    with closing(kind.open()) as simulator:
        first = simulator.reset(scene or Scene(0, 0), cameras).frames[0]
        fault = _looks_differ(episode.frames[0], first, cameras, same_scene=scene is not None)
        if scene and not fault:
            fault = _replay_fails(simulator, kind, scene, episode, cameras)
    if fault:
        picture = picture or Path(tempfile.mkdtemp(prefix="oneiro-")) / "preflight.png"
        write_bytes(picture, encode_png(side_by_side(fault.recorded[None], fault.seen[None])[0]))
        raise OneiroError(
            f"{kind.name} failed the preflight against episode {number} of {name}, so no policy "
            f"was scored. {fault.finding} {picture} shows the recording on the left and the env on "
            "the right."
        )
    if scene:
        monitor.info(f"Preflight: episode {number} of {name} looks the same, and succeeds again.")
    else:
        monitor.warn(
            f"{name} was not collected in {kind.name}, so its actions cannot be replayed. The "
            "preflight checked only the brightness, colour order and orientation of a frame."
        )


def _first_success(dataset: Dataset) -> int:
    numbers = range(min(len(dataset), EPISODES_SEARCHED))
    for number, episode in zip(numbers, dataset.stream(numbers, cameras=()), strict=True):
        if episode.succeeded or not dataset.has_success:  # Unmarked episodes are demonstrations.
            return number
    raise OneiroError(
        f"The first {len(numbers)} episodes of {dataset.root} hold no success to replay. "
        "Give --preflight a dataset that begins with one."
    )


def _looks_differ(
    recorded: np.ndarray, seen: np.ndarray, cameras: tuple[str, ...], same_scene: bool
) -> Fault | None:
    for camera, old, new in zip(cameras, recorded.astype(float), seen.astype(float), strict=True):
        gap, ratio = np.abs(new - old).mean(), (new.mean() + 1) / (old.mean() + 1)
        gaps = {how: np.abs(undo(new) - old).mean() for how, undo in CONVENTIONS.items()}
        if gaps[likeliest := min(gaps, key=gaps.__getitem__)] < EXPLAINED * gap:
            finding = (
                f"The convention differs: its '{camera}' frames are {likeliest}. "
                "Convert them where the env makes its observations."
            )
        elif abs(ratio - 1) > BRIGHTNESS_TOLERANCE:
            finding = (
                f"The env renders differently: its '{camera}' frames are {abs(ratio - 1):.0%} "
                f"{'darker' if ratio < 1 else 'brighter'}. Check its lights, its textures and the "
                "simulator's version."
            )
        elif same_scene and gap > PIXEL_TOLERANCE:
            finding = (
                f"The env shows another scene: its '{camera}' pixels are off by {gap:.0f} of 255. "
                "Check its assets, its seeding and the simulator's version."
            )
        else:
            continue
        return Fault(finding, recorded, seen)
    return None


def _replay_fails(
    simulator: Handle, kind: EnvKind, scene: Scene, episode: Episode, cameras: tuple[str, ...]
) -> Fault | None:
    def replay(actions: np.ndarray, looking: tuple[str, ...]) -> tuple[bool, np.ndarray]:
        """Whether it succeeds, and the frames at its end."""
        simulator.reset(scene, ())
        for start in range(0, len(actions), CHUNK):
            report = simulator.run(actions[start : start + CHUNK], looking)
            if report.success.any() or report.ended:
                break
        return bool(report.success.any()), report.frames[-1]

    if replay(episode.actions, ())[0]:
        return None
    finding = (
        "The env behaves differently: the recorded actions no longer succeed. Check its physics, "
        "its action scale, its success check and the simulator's version."
    )
    action = kind.spec.action
    for index in reversed(range(action.size)):  # A gripper comes late, and is the usual culprit.
        flipped = episode.actions.copy()
        flipped[:, index] = 2 * action.center[index] - flipped[:, index]
        if replay(flipped, ())[0]:
            finding = (
                "The convention differs: the recorded actions succeed only with the sign of "
                f"'{action.names[index]}' (number {index} of an action) flipped. Flip it in the "
                "env; for a gripper, open and closed are swapped."
            )
            break
    return Fault(finding, episode.frames[-1], replay(episode.actions, cameras)[1])
