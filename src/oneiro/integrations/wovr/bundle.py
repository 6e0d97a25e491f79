"""WoVR's released bundles and stock Wan2.2, read as they are. Sizes come from the tensors."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from oneiro.backend.weights import read_pickled_tensors, read_tensors
from oneiro.core import codeworld
from oneiro.core.errors import OneiroError, require_positive
from oneiro.core.files import read_json
from oneiro.core.records import from_known
from oneiro.core.wan import takes_no_actions
from oneiro.integrations.wovr import released
from oneiro.integrations.wovr.reference import WovrPath
from oneiro.integrations.wovr.released import (
    DIT_FILE,
    PLAIN_REWARD_FILE,
    TASK_REWARD_FILE,
    VAE_FILE,
)
from oneiro.world_model.video.bundles import Bundle, Part
from oneiro.world_model.video.codecs.config import WanConfig
from oneiro.world_model.video.config import WorldConfig

CONFIG_FILE = "config.json"
# The names that Wan's own configs, diffusers' and ours give to the same two numbers.
HEAD_COUNT_KEYS = ("heads", "num_heads", "num_attention_heads")
HEAD_SIZE_KEYS = ("head_size", "head_dim", "attention_head_dim")


@dataclass(frozen=True)
class _Overrides:
    fps: float = released.LIBERO.fps
    instructions: tuple[str, ...] = released.GOAL_TASKS

    def __post_init__(self) -> None:
        require_positive(self, "fps")


class WovrBundle(Bundle):
    reference_path = WovrPath

    @staticmethod
    def recognises(folder: Path) -> bool:
        return any((folder / n).exists() for n in released.BUNDLE_FILES) or is_stock_wan(folder)

    @staticmethod
    def starts(folder: Path) -> Path:
        return folder / released.START_FILES_FOLDER

    @staticmethod
    def open(folder: Path) -> tuple[WorldConfig, dict[str, Part]]:
        if is_stock_wan(folder):
            raise takes_no_actions(folder)
        extras = _extras(folder)
        dit = Part(folder / DIT_FILE, read_tensors(folder / DIT_FILE))
        vae = read_vae(folder / VAE_FILE)
        knows_tasks = (folder / TASK_REWARD_FILE).exists()
        if not knows_tasks and not (folder / PLAIN_REWARD_FILE).exists():
            raise OneiroError(
                f"{folder} has neither {PLAIN_REWARD_FILE} nor {TASK_REWARD_FILE}, so it has "
                "no reward model. Download the whole bundle."
            )
        path = folder / (TASK_REWARD_FILE if knows_tasks else PLAIN_REWARD_FILE)
        reward = Part(path, read_pickled_tensors(path, "model_state_dict"))

        given = from_known(_Overrides, extras, folder / CONFIG_FILE)
        tasks = given.instructions if knows_tasks else ()
        if knows_tasks and (rows := reward.size("task_embedding.weight", 0)) != len(tasks):
            raise OneiroError(
                f"{path} knows {rows} tasks, not {len(tasks)}. List them in order under "
                f"'instructions' in {folder / CONFIG_FILE}."
            )
        config = config_of(folder, dit, vae, tasks)
        config = replace(config, spec=replace(config.spec, fps=given.fps))
        return config, {"codec": vae, "dynamics": dit, "reward_model": reward}


def is_stock_wan(folder: Path) -> bool:
    trained = any((folder / name).exists() for name in (DIT_FILE, codeworld.DIT_FILE))
    return any(folder.glob(released.STOCK_DIT_FILES)) and not trained


def open_stock_wan(folder: Path) -> tuple[WorldConfig, dict[str, Part]]:
    """The codec, and dynamics that lack their action layers."""
    paths = sorted(folder.glob(released.STOCK_DIT_FILES))
    tensors = {
        name: tensor
        for path in paths
        for name, tensor in read_tensors(path).items()
        if not name.startswith(released.STOCK_TEXT_LAYERS)
    }
    dit, vae = Part(folder / released.STOCK_DIT_FILES, tensors), read_vae(folder / VAE_FILE)
    return config_of(folder, dit, vae, ()), {"codec": vae, "dynamics": dit}


def _extras(folder: Path) -> dict[str, Any]:
    return read_json(folder / CONFIG_FILE) if (folder / CONFIG_FILE).is_file() else {}


def config_of(folder: Path, dit: Part, vae: Part, tasks: tuple[str, ...]) -> WorldConfig:
    widths = vae.size("encoder.conv1.weight", 0), vae.size("decoder.head.2.weight", 1)
    width = dit.size("patch_embedding.weight", 0)
    blocks = {name.split(".")[1] for name in dit.tensors if name.startswith("blocks.")}
    dynamics = released.dynamics_config(
        width=width,
        heads=_head_count(width, folder),
        blocks=len(blocks),
        ffn=dit.size("blocks.0.ffn.0.weight", 0),
        time_features=dit.size("time_embedding.0.weight", 1),
    )
    return released.world_config(dynamics, WanConfig(len(released.WAN_MEAN), *widths), tasks)


def read_vae(path: Path) -> Part:
    statistics = {"latent_mean": released.WAN_MEAN, "latent_scale": released.WAN_STD}
    constants = {name: torch.tensor(values)[:, None, None] for name, values in statistics.items()}
    return Part(path, read_pickled_tensors(path, "model_state") | constants)


def _head_count(width: int, folder: Path) -> int:
    extras, config_file = _extras(folder), folder / CONFIG_FILE
    key = next((key for key in (*HEAD_COUNT_KEYS, *HEAD_SIZE_KEYS) if key in extras), None)
    value = extras[key] if key else released.HEAD_SIZE
    if type(value) is not int or value < 1 or width % value:
        given = f"'{key}' is {value!r:.40}" if key else f"heads are taken to be {value} wide"
        raise OneiroError(
            f"The dynamics are {width} wide, and {given}, which does not divide that. "
            f'Give their number of attention heads in {config_file}, as in {{"num_heads": 2}}.'
        )
    return value if key in HEAD_COUNT_KEYS else width // value
