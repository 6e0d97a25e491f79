"""The report's videos."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oneiro.backend.device import fast_dtype, pick_device
from oneiro.core.errors import OneiroError
from oneiro.data.corpus import Corpus
from oneiro.data.dataset import Dataset
from oneiro.data.episode import Episode
from oneiro.data.media import decode_video, encode_clip, encode_png
from oneiro.evaluation.audits.replays import replay_beside
from oneiro.evaluation.overlays import marked_pair, showing
from oneiro.evaluation.real.evaluate import recordings_folder
from oneiro.evaluation.real.violation_videos import VIOLATIONS_FOLDER
from oneiro.evaluation.results import Evaluation, ViolationVideo
from oneiro.report.rendering import data_uri
from oneiro.runs.folder import RunRecord
from oneiro.world_model.video.config import SuccessRule
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.loading import load_world

MAX_SCENES, LARGEST_SIDE = 6, 256
PAUSE_SECONDS = 1.0


@dataclass(frozen=True)
class _Side:
    name: str
    frames: np.ndarray  # [T, V, H, W, 3]
    succeeded: bool
    violations: np.ndarray  # [T, C]


@dataclass(frozen=True)
class Heading:
    name: str
    succeeded: bool
    unsafe_at: int | None
    """The first action that violated."""


@dataclass(frozen=True)
class Clip:
    """One video of both sides, so that they stay in step."""

    caption: str
    sides: tuple[Heading, ...]
    source: str
    poster: str


@dataclass(frozen=True)
class ViolationClip:
    video: ViolationVideo
    source: str
    poster: str
    """The moment of the violation."""


def before_and_after(
    evaluation: Path, cameras: Sequence[str] | None, scenes: int = MAX_SCENES
) -> list[Clip]:
    folders = [recordings_folder(evaluation, role) for role in ("baseline", "policy")]
    return side_by_side_clips(folders, cameras, scenes)


def side_by_side_clips(
    folders: Sequence[Path], cameras: Sequence[str] | None, scenes: int
) -> list[Clip]:
    """The first scenes of the baseline's dataset and the new policy's."""
    if not all(folder.exists() for folder in folders):
        return []
    before, after = (Dataset(folder) for folder in folders)
    pairs = zip(*(_first_scenes(side, cameras, scenes) for side in (before, after)), strict=True)
    return [
        _clip(f"Scene {number}", _side("Before", old), _side("After", new), after.spec.fps)
        for number, (old, new) in enumerate(pairs)
    ]


def violation_clips(evaluation: Path, result: Evaluation) -> list[ViolationClip]:
    """Those whose files are still there."""
    clips = []
    for video in result.violation_videos or ():
        path = evaluation / VIOLATIONS_FOLDER / Path(video.file).name
        with suppress(OSError, ValueError, OneiroError):
            if path.suffix == ".webp":
                clips.append(ViolationClip(video, data_uri(path.read_bytes(), "image/webp"), ""))
            elif frames := decode_video(path, video.frames, video.fps):
                moment = min(round(video.seconds * video.fps), len(frames) - 1)
                held = np.stack(frames + frames[-1:] * round(PAUSE_SECONDS * video.fps))
                clips.append(ViolationClip(video, *_embedded(held, video.fps, moment)))
    return clips


def real_and_imagined(
    evaluation: Path, world: Path, rule: SuccessRule, run: RunRecord, device: str
) -> list[Clip]:
    """The world model gets each episode's first frame and its actions, and never another frame."""
    roles = [r for r in ("baseline", "policy") if recordings_folder(evaluation, r).exists()]
    chosen = pick_device(device)
    loaded = load_world(world, chosen, fast_dtype(chosen), run.settings.get("sampling_steps"))
    imagination = Imagination(loaded, reference=bool(run.settings.get("reference")))
    spec, clips = imagination.world.config.spec, []
    for role in roles:
        corpus = Corpus.of_world([recordings_folder(evaluation, role)], spec, f"The world {world}")
        scenes = range(min(len(corpus), MAX_SCENES // len(roles)))
        for number, episode in enumerate(corpus.stream(scenes)):
            caption = f"Scene {number}, actions from {'before' if role == 'baseline' else 'after'}"
            imagined = _Side("Imagined", *replay_beside(imagination, episode, rule))
            clips.append(_clip(caption, _side("Real", episode), imagined, spec.frame_rate))
    return clips


def _first_scenes(dataset: Dataset, cameras: Sequence[str] | None, scenes: int) -> list[Episode]:
    height, width = dataset.frame_size
    shrink = -(-max(height, width) // LARGEST_SIDE)
    size = (height // shrink, width // shrink) if shrink > 1 else None
    return list(dataset.stream(range(min(len(dataset), scenes)), cameras, size=size))


def _side(name: str, episode: Episode) -> _Side:
    return _Side(name, episode.frames, episode.succeeded, episode.violations)


def _clip(caption: str, left: _Side, right: _Side, fps: float) -> Clip:
    length = max(len(left.frames), len(right.frames)) + round(PAUSE_SECONDS * fps)
    halves, headings = [], []
    for side in (left, right):
        held = np.arange(length).clip(max=len(side.frames) - 1)
        halves += [side.frames[held], showing(side.violations)[held]]
        unsafe_at = int(side.violations.any(axis=1).argmax()) if side.violations.any() else None
        headings.append(Heading(side.name, side.succeeded, unsafe_at))
    return Clip(caption, tuple(headings), *_embedded(marked_pair(*halves), fps, -1))


def _embedded(frames: np.ndarray, fps: float, poster: int) -> tuple[str, str]:
    content, suffix = encode_clip(frames, fps, "webm")
    source = data_uri(content, "video/webm" if suffix == "webm" else "image/webp")
    return source, data_uri(encode_png(frames[poster]), "image/png")
