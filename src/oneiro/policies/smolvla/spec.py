"""A SmolVLA's folder, vetted before LeRobot reads any of it, since its files can name code."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from oneiro.core.errors import OneiroError, require_range
from oneiro.core.files import read_json
from oneiro.core.hub import is_hub_id, local_folder
from oneiro.core.vla import VlaOptions
from oneiro.data.layout import ACTION, STATE
from oneiro.policies.in_lerobot.vetting import (
    normalising_step,
    refuse_code,
    safetensors_files,
    vetted_steps,
)
from oneiro.policies.lerobot import processors as steps
from oneiro.policies.lerobot.features import camera_keys, feature_shape
from oneiro.policies.lerobot.names import (
    CONFIG_FILE,
    NORMALISE,
    OWN_STEPS,
    POSTPROCESSOR_FILE,
    PROCESSOR_FILE,
    RENAME,
    RESTORE,
    TOKENIZE,
)
from oneiro.policies.lerobot.settings import Settings, known_part
from oneiro.policies.vla.peft_adapter import Adapter, find_adapter

TEXT_FILES = ("*.json", "*.txt", "*.model", "*.jinja")


@dataclass(frozen=True)
class _Config:
    input_features: dict[str, dict[str, Any]]
    output_features: dict[str, dict[str, Any]]
    vlm_model_name: str = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    num_steps: int = 10
    adapt_to_pi_aloha: bool = False

    def __post_init__(self) -> None:
        require_range(self, "num_steps", low=1, high=1024)
        if self.adapt_to_pi_aloha:
            raise OneiroError(
                "Oneiro cannot train with adapt_to_pi_aloha. Use the residual method, or fine-tune "
                "without it."
            )


@dataclass(frozen=True)
class SmolVlaSpec:
    folder: Path
    adapter: Adapter | None
    weights: list[Path]
    """These are its base's if it has an adapter."""
    options: VlaOptions
    """The cameras, chunk, horizon and flow steps are filled in."""
    camera_keys: tuple[str, ...]
    state_key: str
    """These keys are as the preprocessor takes them, before it renames any."""
    state_size: int
    action_size: int
    backbone: str
    tokenizer: str
    """Each is a folder or Hugging Face id, for `text_folder`."""
    steps: dict[str, tuple[str, ...]]
    """The names in each processor's file."""


def read_spec(folder: Path, options: VlaOptions) -> SmolVlaSpec:
    table = read_json(path := folder / CONFIG_FILE)
    config, settings = known_part(_Config, table, path), known_part(Settings, table, path)
    before, after = (
        vetted_steps(folder / name, OWN_STEPS["smolvla"])
        for name in (PROCESSOR_FILE, POSTPROCESSOR_FILE)
    )
    renaming = known_part(steps.Renaming, before.get(RENAME, {}), folder / PROCESSOR_FILE)
    normalising = normalising_step(before, NORMALISE, folder / PROCESSOR_FILE, STATE)
    normalising_step(after, RESTORE, folder / POSTPROCESSOR_FILE, ACTION)
    if TOKENIZE not in before:
        raise OneiroError(f"{folder / PROCESSOR_FILE} has no {TOKENIZE}. Restore the file.")

    keys = [renaming.source(feature) for feature in settings.cameras]
    trained = steps.Processors(renaming, normalising=normalising).cameras(settings.cameras)
    cameras, chunk = options.cameras or trained, options.chunk or settings.n_action_steps
    if (chunk := chunk or settings.chunk_size) > settings.chunk_size:
        raise OneiroError(
            f"{folder} plans {settings.chunk_size} actions, and not {chunk}. Lower --vla.chunk."
        )
    filled = VlaOptions(cameras=cameras, chunk=chunk, horizon=settings.chunk_size)
    # After fine-tuning, the config may still give the size of the base model's state.
    seen_state = max(map(np.size, normalising.statistics.get(STATE, {}).values()), default=0)
    adapter = find_adapter(folder)
    return SmolVlaSpec(
        folder,
        adapter,
        safetensors_files(adapter.base if adapter else folder),
        replace(filled, flow_steps=options.flow_steps or config.num_steps),
        camera_keys(cameras, keys, folder),
        renaming.source(STATE),
        seen_state or feature_shape(config.input_features, STATE, 1, path)[0],
        feature_shape(config.output_features, ACTION, 1, path)[0],
        config.vlm_model_name,
        str(before[TOKENIZE].get("tokenizer_name") or config.vlm_model_name),
        {PROCESSOR_FILE: tuple(before), POSTPROCESSOR_FILE: tuple(after)},
    )


def text_folder(name: str, checkpoint: Path, model_type: str | None = None) -> Path:
    """The settings and tokenizer of the language model. Its weights are in the checkpoint."""
    plain, _, revision = name.partition("@")
    folder = next((place for place in (checkpoint / name, Path(name)) if place.is_dir()), None)
    if folder is None and not is_hub_id(Path(plain)):
        raise OneiroError(
            f"{checkpoint} needs the language model's files in {name}, which is gone. Give their "
            f"place as vlm_model_name in {CONFIG_FILE}, and tokenizer_name in {PROCESSOR_FILE}."
        )
    folder = folder or local_folder(Path(plain), TEXT_FILES, revision or None)
    for path in folder.glob("*config*.json"):
        refuse_code(read_json(path), path)
    if model_type and (actual := read_json(folder / CONFIG_FILE).get("model_type")) != model_type:
        raise OneiroError(
            f"{folder} is a {actual!r:.60}, and SmolVLA needs a {model_type}. Correct "
            f"vlm_model_name in {checkpoint / CONFIG_FILE}."
        )
    return folder
