"""Opening a world's folder: one of ours, one of WoVR's bundles, or CodeWorld-Safe's."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from oneiro.backend.weights import load_module
from oneiro.core.codeworld import KEYFRAMES_FOLDER, find
from oneiro.core.errors import OneiroError
from oneiro.core.files import read_document
from oneiro.core.residual import is_latent_world
from oneiro.core.wan import takes_no_actions
from oneiro.episodes.starts import StartPool
from oneiro.world.bundle import Part, is_bundle, is_stock_wan, open_bundle
from oneiro.world.classifiers import task_rows
from oneiro.world.codeworld.bundle import open_codeworld
from oneiro.world.codeworld.downloads import is_codeworld
from oneiro.world.config import STARTS_FOLDER, WORLD_FILE, WorldConfig
from oneiro.world.model import World, part_builders
from oneiro.world.released import DIT_FILE, START_FILES_FOLDER

READERS = ("cost_head", "state_reader")
PARTS = ("codec", "dynamics", "head", *READERS)


def own_starts(folder: Path) -> Path:
    """Where the world keeps its starts, if it has any."""
    if (folder / STARTS_FOLDER).exists() or (folder / WORLD_FILE).exists():
        return folder / STARTS_FOLDER
    if is_codeworld(folder):
        return find(folder, KEYFRAMES_FOLDER) or folder / KEYFRAMES_FOLDER
    return folder / (START_FILES_FOLDER if is_bundle(folder) else STARTS_FOLDER)


def require_known_tasks(config: WorldConfig, starts: StartPool) -> None:
    """Refuse now what would otherwise stop a run when some start is first drawn."""
    model, lists_tasks = config.cost_model, config.judge == "frames_and_task"
    tasks = starts.tasks() if lists_tasks or model or config.costs.masks else []
    if lists_tasks:
        task_rows(config.instructions, [text for text, _ in tasks], str(starts.folder))
    config.counted_channels([cell.name if cell else text for text, cell in tasks])
    for _, cell in tasks:
        if model and cell:
            model.row_of(*cell)


def read_world_config(folder: Path) -> WorldConfig:
    """What the world offers, without loading its weights."""
    return open_world(folder)[0]


def open_world(folder: Path) -> tuple[WorldConfig, dict[str, Part]]:
    """The config, and the tensors that had to be mapped to learn it."""
    if is_latent_world(folder):
        raise OneiroError(
            f"{folder} is a latent world model, which draws no frames. Give a video one, as "
            "`oneiro fit world` makes without --kind latent."
        )
    if (folder / WORLD_FILE).is_file():
        return read_document(folder / WORLD_FILE, "world", WorldConfig), {}
    if is_stock_wan(folder):
        raise takes_no_actions(folder)
    if is_codeworld(folder):
        return open_codeworld(folder)
    if is_bundle(folder):
        return open_bundle(folder)
    raise OneiroError(
        f"{folder} is not a world: it has no {WORLD_FILE} or {DIT_FILE}. "
        "Give a folder written by `oneiro fit world`, one of WoVR's bundles or CodeWorld-Safe's."
    )


def load_world(
    folder: Path,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    sampling_steps: int | None = None,
) -> World:
    config, parts = load_parts(folder, dict.fromkeys(PARTS, dtype), device)
    return World(config.with_sampling_steps(sampling_steps), **parts).to(device)


def load_parts(
    folder: Path, dtypes: dict[str, torch.dtype], device: torch.device
) -> tuple[WorldConfig, dict[str, Any]]:
    """Those of the named networks that it has. A classifier of frames and the readers stay fp32."""
    config, given = open_world(folder)
    build, parts = part_builders(config), {}
    for name in filter(build.__contains__, dtypes):
        path, tensors = given.get(name, (folder / f"{name}.safetensors", None))
        exact = name in READERS or (name == "head" and config.judge != "latents")
        precision = torch.float32 if exact else dtypes[name]
        parts[name] = load_module(build[name], path, device, precision, tensors)
    return config, parts
