"""A finished round's videos. They are encoded once, since its page is written after every round."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_document, write_document
from oneiro.evaluation.results import Evaluation
from oneiro.evaluation.rounds import RoundFolder
from oneiro.report import clips

SCENES_PER_ROUND = 3


@dataclass(frozen=True)
class RoundClips:
    scenes: tuple[clips.Clip, ...] = ()
    violations: tuple[clips.ViolationClip, ...] = ()


def round_clips(
    folder: RoundFolder, result: Evaluation | None, cameras: Sequence[str], trials: Sequence[Path]
) -> RoundClips:
    """`trials` are the datasets that a person recorded, if any."""
    if result is None:
        return RoundClips()
    with suppress(OneiroError):  # One that is missing or damaged is made again.
        return read_document(folder.clips, "clips", RoundClips)
    scenes = clips.before_and_after(folder.evaluation, cameras, SCENES_PER_ROUND)
    with suppress(OneiroError):  # They are the user's, to move or edit.
        scenes = scenes or clips.side_by_side_clips(trials, cameras, SCENES_PER_ROUND)
    violations = clips.violation_clips(folder.evaluation, result)
    encoded = RoundClips(tuple(scenes), tuple(violations))
    if scenes or violations:
        write_document(folder.clips, "clips", encoded)
    return encoded
