"""Telling a video model that takes no actions from a world model, by its file names alone."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import PurePosixPath

from oneiro.core import codeworld
from oneiro.core.errors import OneiroError
from oneiro.core.spec import WORLD_FILE

STOCK_WAN = "Wan-AI/Wan2.2-TI2V-5B"
STOCK_DIT_FILES, WOVR_DIT_FILE = "diffusion_pytorch_model*.safetensors", "model-00001.safetensors"
DIFFUSERS_FILE = "model_index.json"


class VideoModelError(OneiroError):
    """The name was found, so there is no point in looking for it among datasets."""


def takes_no_actions(name: object) -> VideoModelError:
    return VideoModelError(
        f"{name} is a video model that takes no actions. Make a world of it with "
        f"`oneiro fit world DATASET --init {name}`."
    )


def refuse_video_model(name: object, files: Sequence[str], as_start: bool) -> None:
    """Only stock Wan2.2 is of any use, and only `as_start` of a fit."""
    names = {PurePosixPath(file).name for file in files}
    is_video = DIFFUSERS_FILE in files or any(fnmatch(one, STOCK_DIT_FILES) for one in names)
    if not is_video or names & {WORLD_FILE, WOVR_DIT_FILE, codeworld.DIT_FILE}:
        return
    if codeworld.VAE_FILE not in files or not any(fnmatch(f, STOCK_DIT_FILES) for f in files):
        kind = "in Diffusers' layout" if DIFFUSERS_FILE in files else "other than Wan2.2-TI2V-5B"
        raise VideoModelError(
            f"{name} is a diffusion model {kind}, which Oneiro does not read. Begin with Wan's "
            f"own release: `oneiro fit world DATASET --init {STOCK_WAN}`."
        )
    if not as_start:
        raise takes_no_actions(name)
