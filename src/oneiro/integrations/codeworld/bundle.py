"""CodeWorld-Safe's bundle, read as it is. Sizes come from the tensors and their configs."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from oneiro.backend.weights import read_tensors
from oneiro.core import codeworld
from oneiro.core.errors import OneiroError
from oneiro.core.files import read_json
from oneiro.integrations.codeworld.checkpoints import Checkpoint
from oneiro.integrations.codeworld.config import (
    CODEWORLD_CHANNELS,
    CostModelConfig,
    UsualCell,
    as_codeworld,
)
from oneiro.integrations.codeworld.cost_model import STEM_STRIDE, TransformerCostModel
from oneiro.integrations.codeworld.downloads import needed
from oneiro.integrations.codeworld.keyframe_index import INDEX_FILE, read_index
from oneiro.integrations.codeworld.regressor import StateRegressor
from oneiro.integrations.wovr import released
from oneiro.integrations.wovr.bundle import CONFIG_FILE, config_of, read_vae
from oneiro.integrations.wovr.reference import WanPipelinePath
from oneiro.world_model.video.bundles import Bundle, Part
from oneiro.world_model.video.codecs.config import WAN_STRIDE
from oneiro.world_model.video.config import CostConfig, TaskMask, WorldConfig

LATENTS_READ = {"B0": 0, "B1": 2, "B2": 4}
# It was trained beside the cost, and nothing reads it.
UNUSED_LAYER = "prox_head."
# Its reward model is WoVR's task classifier, but for this name.
THEIR_FUSION, OUR_FUSION = "head.", "fusion_layer."


@dataclass(frozen=True)
class _CostSettings:
    variant: Literal["B0", "B1", "B2"] = "B2"
    views: Literal[1, 2] = 2
    num_tasks: int = CostModelConfig.tasks
    dim: int = CostModelConfig.width
    heads: int = CostModelConfig.heads
    layers: int = CostModelConfig.layers


@dataclass(frozen=True)
class _RewardSettings:
    instructions: tuple[str, ...]
    views: Literal[1] = 1


class CodeWorldBundle(Bundle):
    reference_path = WanPipelinePath
    cost_model = TransformerCostModel
    state_regressor = StateRegressor

    @staticmethod
    def recognises(folder: Path) -> bool:
        """Its VAE may have come with the rest of a WoVR bundle, or of stock Wan2.2."""
        if (folder / released.DIT_FILE).exists() or any(folder.glob(released.STOCK_DIT_FILES)):
            return (folder / codeworld.DIT_FILE).exists()
        marks = codeworld.DIT_FILE, codeworld.MASK_FILE
        return any(codeworld.find(folder, name, codeworld.RECOGNISED_DEPTH) for name in marks)

    @staticmethod
    def starts(folder: Path) -> Path:
        name = codeworld.KEYFRAMES_FOLDER
        return codeworld.find(folder, name) or folder / name

    @staticmethod
    def open(folder: Path) -> tuple[WorldConfig, dict[str, Part]]:
        names = codeworld.DIT_FILE, codeworld.VAE_FILE, *codeworld.SCORING_FILES
        paths = {name: needed(folder, name) for name in names}
        dit = Part(paths[codeworld.DIT_FILE], read_tensors(paths[codeworld.DIT_FILE]))
        vae = read_vae(paths[codeworld.VAE_FILE])
        instructions, reward_model = read_reward_model(paths[codeworld.SUCCESS_FILE])
        size, cost_model = read_cost_model(paths[codeworld.COST_FILE])
        described = dit.path.parent if (dit.path.parent / CONFIG_FILE).is_file() else folder
        config = config_of(described, dit, vae, instructions)
        config = as_codeworld(config, replace(size, cells=_cells(folder)))
        if size.latents:  # The one network that is tied to a size of frame.
            side = math.isqrt(cost_model.size("pos_emb", 0)) * STEM_STRIDE * WAN_STRIDE
            config = replace(config, spec=replace(config.spec, height=side, width=side))
        config = replace(config, costs=CostConfig(_masks(paths[codeworld.MASK_FILE])))
        return config, {
            "codec": vae,
            "dynamics": dit,
            "reward_model": reward_model,
            "cost_model": cost_model,
            "state_reader": read_regressor(paths[codeworld.STATE_FILE]),
        }


def read_cost_model(path: Path) -> tuple[CostModelConfig, Part]:
    checkpoint = Checkpoint(path)
    given, stored = checkpoint.settings(_CostSettings), checkpoint.weights("model_state_dict")
    sizes = given.views, given.num_tasks, given.dim, given.heads, given.layers
    try:
        size = CostModelConfig(LATENTS_READ[given.variant], *sizes)
    except OneiroError as error:
        raise OneiroError(f"The config in {path}: {error} Download it again.") from None
    used = {name: t for name, t in stored.tensors.items() if not name.startswith(UNUSED_LAYER)}
    return size, Part(path, used)


def read_regressor(path: Path) -> Part:
    checkpoint = Checkpoint(path)
    statistics = {name: checkpoint.numbers(name) for name in ("mu", "sd")}
    return Part(path, {**checkpoint.weights("model").tensors, **statistics})


def read_reward_model(path: Path) -> tuple[tuple[str, ...], Part]:
    checkpoint = Checkpoint(path)
    instructions = tuple(map(str.strip, checkpoint.settings(_RewardSettings).instructions))
    stored = checkpoint.weights("model_state_dict")
    if (rows := stored.size("task_embedding.weight", 0)) != len(instructions) or not rows:
        raise OneiroError(
            f"{path} knows {rows} tasks, but lists {len(instructions)} instructions. "
            "Download it again."
        )

    def ours(name: str) -> str:
        return name.replace(THEIR_FUSION, OUR_FUSION, 1) if name.startswith(THEIR_FUSION) else name

    return instructions, Part(path, {ours(name): t for name, t in stored.tensors.items()})


def _masks(path: Path) -> tuple[TaskMask, ...]:
    channels, masks = CODEWORLD_CHANNELS, []
    for cell, flags in read_json(path).items():
        has_all_channels = isinstance(flags, list) and len(flags) == len(channels)
        if not has_all_channels or any(flag not in (0, 1) for flag in flags):
            raise OneiroError(
                f"{path}: the mask of {cell!r:.80} is {flags!r:.60}. Give {len(channels)} flags, "
                "for c_obj, c_robot and c_grasp, as in [true, true, false]."
            )
        counted = (name for name, flag in zip(channels, flags, strict=True) if flag)
        masks.append(TaskMask(cell.strip(), tuple(counted)))
    if not masks:
        raise OneiroError(f"{path} has no cell's mask. Download it again.")
    return tuple(masks)


def _cells(folder: Path) -> tuple[UsualCell, ...]:
    keyframes = codeworld.find(folder, codeworld.KEYFRAMES_FOLDER)
    if not keyframes or not (keyframes / INDEX_FILE).exists():
        return ()
    usual = read_index(keyframes).usual_cells()
    return tuple(UsualCell(instruction, *usual[instruction]) for instruction in sorted(usual))
