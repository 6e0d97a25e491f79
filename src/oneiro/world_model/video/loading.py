"""Opening a world model's folder: one of ours, or a released bundle."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from oneiro.backend.weights import load_module
from oneiro.core.errors import OneiroError
from oneiro.core.files import read_document, what_is_missing
from oneiro.core.residual import is_latent_world
from oneiro.core.spec import WORLD_FILE
from oneiro.core.wan import WOVR_DIT_FILE
from oneiro.data.starts import StartPool
from oneiro.world_model.video.bundles import Bundle, Part
from oneiro.world_model.video.config import STARTS_FOLDER, WorldConfig
from oneiro.world_model.video.model import PART_FILES, World, part_builders
from oneiro.world_model.video.registry import BUNDLES, registered_class

READERS = ("cost_model", "state_reader")


def own_starts(folder: Path) -> Path:
    """Where the world model keeps its initial states, if it has any."""
    is_ours = (folder / STARTS_FOLDER).exists() or (folder / WORLD_FILE).exists()
    bundle = None if is_ours else _bundle_in(folder)
    return bundle.starts(folder) if bundle else folder / STARTS_FOLDER


def _bundle_in(folder: Path) -> type[Bundle] | None:
    bundles = (registered_class(BUNDLES, name) for name in BUNDLES)
    return next((bundle for bundle in bundles if bundle.recognises(folder)), None)


def require_known_tasks(config: WorldConfig, starts: StartPool) -> None:
    """Refuses now what would otherwise stop a run when some initial state is first drawn."""
    reward_model = config.head.model
    lists_tasks = reward_model.reads_frames and reward_model.reads_instructions
    tasks = starts.tasks() if lists_tasks or config.cost_model or config.costs.masks else []
    reward_model.require_instructions(config, [text for text, _ in tasks], str(starts.folder))
    config.counted_channels([cell.name if cell else text for text, cell in tasks])
    if config.cost_model:
        config.bundle.cost_model.require_cells(config, [cell for _, cell in tasks if cell])


def read_world_config(folder: Path) -> WorldConfig:
    """What the world model offers, without loading its weights."""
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
    if bundle := _bundle_in(folder):
        return bundle.open(folder)
    missing = what_is_missing(folder, f"{WORLD_FILE} or {WOVR_DIT_FILE}")
    raise OneiroError(
        f"{folder} is not a world: {missing}. "
        "Give a folder written by `oneiro fit world`, one of WoVR's bundles or CodeWorld-Safe's."
    )


def load_world(
    folder: Path,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    sampling_steps: int | None = None,
) -> World:
    config, parts = load_parts(folder, dict.fromkeys(PART_FILES, dtype), device)
    return World(config.with_sampling_steps(sampling_steps), **parts).to(device)


def load_parts(
    folder: Path, dtypes: dict[str, torch.dtype], device: torch.device
) -> tuple[WorldConfig, dict[str, Any]]:
    """Those of the named networks that it has. Those that `World.cast` leaves stay in fp32."""
    config, given = open_world(folder)
    build, parts = part_builders(config), {}
    for name, dtype in dtypes.items():
        if name not in build:
            continue
        path, tensors = given.get(name, (folder / PART_FILES[name], None))
        exact = name in READERS or (name == "reward_model" and config.head.model.reads_frames)
        precision = torch.float32 if exact else dtype
        parts[name] = load_module(build[name], path, device, precision, tensors)
    return config, parts
