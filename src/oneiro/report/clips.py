"""The report's side-by-side videos."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from oneiro.backend.device import fast_dtype, pick_device
from oneiro.core.spec import require_compatible
from oneiro.episodes.dataset import Dataset
from oneiro.episodes.episode import Episode
from oneiro.episodes.media import encode_clip, encode_png, side_by_side
from oneiro.episodes.starts import StartBatch
from oneiro.evaluation.evaluate import recordings_folder
from oneiro.world.config import SuccessRule
from oneiro.world.env import replay_succeeds
from oneiro.world.imagination import Imagination, imagine
from oneiro.world.loading import load_world

MAX_SCENES = 6
PAUSE_SECONDS = 1.0


@dataclass(frozen=True)
class Side:
    name: str
    frames: np.ndarray  # [T, V, H, W, 3]
    succeeded: bool


@dataclass(frozen=True)
class Clip:
    """One video of both sides, so that they stay in step."""

    caption: str
    sides: tuple[Side, Side]
    source: str
    poster: str


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def before_and_after(
    evaluation: Path, cameras: Sequence[str] | None, scenes: int = MAX_SCENES
) -> list[Clip]:
    folders = [recordings_folder(evaluation, role) for role in ("baseline", "policy")]
    if not all(folder.exists() for folder in folders):
        return []
    before, after = (Dataset(folder) for folder in folders)
    pairs = zip(*(_first_scenes(side, cameras, scenes) for side in (before, after)), strict=True)
    return [
        _clip(f"Scene {number}", _side("Before", old), _side("After", new), after.spec.fps)
        for number, (old, new) in enumerate(pairs)
    ]


def real_and_imagined(
    evaluation: Path,
    world: Path,
    rule: SuccessRule,
    device: str,
    sampling_steps: int | None,
    reference: bool,
) -> list[Clip]:
    """The world gets each episode's first frame and its actions, and never another frame."""
    roles = [r for r in ("baseline", "policy") if recordings_folder(evaluation, r).exists()]
    chosen = pick_device(device)
    loaded = load_world(world, chosen, fast_dtype(chosen), sampling_steps)
    imagination = Imagination(loaded, reference=reference)
    spec, clips = imagination.world.config.spec, []
    for role in roles:
        dataset = Dataset(recordings_folder(evaluation, role))
        require_compatible(spec, f"The world {world}", dataset.spec, dataset.root)
        scenes = range(min(len(dataset), MAX_SCENES // len(roles)))
        for number, episode in enumerate(dataset.stream(scenes, spec.cameras)):
            start = StartBatch.at(episode, 0, spec.action.rest)
            frames, probabilities = imagine(imagination, start, episode.actions)
            frames = np.concatenate([episode.frames[:1], frames[:-1]])
            caption = f"Scene {number}, actions from {'before' if role == 'baseline' else 'after'}"
            imagined = Side(
                "Imagined", frames, replay_succeeds(torch.from_numpy(probabilities), rule)
            )
            clips.append(_clip(caption, _side("Real", episode), imagined, spec.fps))
    return clips


def _first_scenes(dataset: Dataset, cameras: Sequence[str] | None, scenes: int) -> list[Episode]:
    return list(dataset.stream(range(min(len(dataset), scenes)), cameras))


def _side(name: str, episode: Episode) -> Side:
    return Side(name, episode.frames, episode.succeeded)


def _clip(caption: str, left: Side, right: Side, fps: float) -> Clip:
    length = max(len(left.frames), len(right.frames)) + round(PAUSE_SECONDS * fps)
    frames = side_by_side(
        *(side.frames[np.arange(length).clip(max=len(side.frames) - 1)] for side in (left, right))
    )
    content, suffix = encode_clip(frames, fps, "webm")
    source = data_uri(content, "video/webm" if suffix == "webm" else "image/webp")
    return Clip(caption, (left, right), source, data_uri(encode_png(frames[-1]), "image/png"))
