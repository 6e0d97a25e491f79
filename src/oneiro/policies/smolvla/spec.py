"""A SmolVLA's folder, vetted before LeRobot reads any of it, since its files can name code."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from oneiro.core.errors import OneiroError, require_range
from oneiro.core.files import read_json
from oneiro.core.hub import is_hub_id, local_folder
from oneiro.core.spec import CAMERA_PREFIX
from oneiro.core.vla import VlaOptions
from oneiro.data.layout import ACTION, STATE
from oneiro.policies.config import POLICY_WEIGHTS
from oneiro.policies.folders import weight_files
from oneiro.policies.lerobot import processors as steps
from oneiro.policies.lerobot.names import CONFIG_FILE, POSTPROCESSOR_FILE, PROCESSOR_FILE
from oneiro.policies.lerobot.settings import Settings, known_part
from oneiro.policies.vla.peft_adapter import Adapter, find_adapter

# Those that LeRobot writes for SmolVLA, and its pair for relative actions.
KNOWN_STEPS = (
    steps.RENAME, "to_batch_processor", "smolvla_new_line_processor", steps.TOKENIZE,
    "device_processor", steps.RELATIVE, steps.NORMALISE, steps.RESTORE, steps.ABSOLUTE,
)  # fmt: skip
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
            raise OneiroError("Oneiro cannot apply adapt_to_pi_aloha. Fine-tune without it.")


@dataclass(frozen=True)
class _Feature:
    shape: tuple[int, ...]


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
    before, after = _read_steps(folder / PROCESSOR_FILE), _read_steps(folder / POSTPROCESSOR_FILE)
    renaming = known_part(steps.Renaming, before.get(steps.RENAME, {}), folder / PROCESSOR_FILE)
    normalising = _normalising(before, steps.NORMALISE, folder / PROCESSOR_FILE, STATE)
    _normalising(after, steps.RESTORE, folder / POSTPROCESSOR_FILE, ACTION)
    if steps.TOKENIZE not in before:
        raise OneiroError(f"{folder / PROCESSOR_FILE} has no {steps.TOKENIZE}. Restore the file.")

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
        _weights(adapter.base if adapter else folder),
        replace(filled, flow_steps=options.flow_steps or config.num_steps),
        _camera_keys(cameras, keys, folder),
        renaming.source(STATE),
        seen_state or _size(config.input_features, STATE, path),
        _size(config.output_features, ACTION, path),
        config.vlm_model_name,
        str(before[steps.TOKENIZE].get("tokenizer_name") or config.vlm_model_name),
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
        _refuse_code(read_json(path), path)
    if model_type and (actual := read_json(folder / CONFIG_FILE).get("model_type")) != model_type:
        raise OneiroError(
            f"{folder} is a {actual!r:.60}, and SmolVLA needs a {model_type}. Correct "
            f"vlm_model_name in {checkpoint / CONFIG_FILE}."
        )
    return folder


def _refuse_code(value: Any, path: Path) -> None:
    """These keys make transformers import a file of the folder, or fetch a kernel."""
    for key, item in value.items() if isinstance(value, dict) else ():
        fetched = key.endswith(("_implementation", "_implementation_internal")) and "/" in str(item)
        if item and (key in ("auto_map", "trust_remote_code", "configuration_files") or fetched):
            raise OneiroError(
                f"{path} asks for code to be run, by its '{key}', and Oneiro runs none from a "
                "checkpoint. Remove that key, or load it with a --plugin of your own."
            )
        _refuse_code(item, path)


def _read_steps(path: Path) -> dict[str, dict[str, Any]]:
    """Each step's settings, with its files named in full."""
    if not path.is_file():
        raise OneiroError(
            f"{path} is missing. Restore it. A checkpoint from before LeRobot had processors needs "
            "`python -m lerobot.processor.migrate_policy_normalization`."
        )
    configs = {}
    for step, entry in steps.listed_steps(path):
        if "class" in entry:
            raise OneiroError(
                f"{path} has a step that would import {entry['class']!r:.100}, and Oneiro runs no "
                "code from a checkpoint. Remove it, or load it with a --plugin of your own."
            )
        if step.registry_name not in KNOWN_STEPS:
            raise OneiroError(
                f"{path} has the step {step.registry_name!r:.100}, which Oneiro does not know. Use "
                f"a checkpoint with no others than {', '.join(KNOWN_STEPS)}."
            )
        _refuse_code(step.config, path)
        files = step.artifacts | ({"state_file": step.state_file} if step.state_file else {})
        for name in map(Path, files.values()):
            if name.is_absolute() or ".." in name.parts or not (path.parent / name).exists():
                raise OneiroError(f"{path} needs {name}, which is not in its folder. Restore it.")
        places = {key: str((path.parent / name).absolute()) for key, name in files.items()}
        configs[step.registry_name] = step.config | places
    return configs


def _normalising(
    configs: dict[str, dict[str, Any]], name: str, path: Path, feature: str
) -> steps.Normalising:
    """Where statistics are missing, LeRobot passes the numbers on as they are, and says nothing."""
    step = known_part(steps.Normalising, configs.get(name, {}), path)
    kind = "ACTION" if feature == ACTION else "STATE"
    if step.mode(feature, kind) != "IDENTITY" and feature not in step.statistics:
        raise OneiroError(
            f"{path} has no statistics of '{feature}', as in a base model. Fine-tune it on your "
            "robot with lerobot-train first."
        )
    return step


def _size(features: dict[str, dict[str, Any]], name: str, path: Path) -> int:
    shape = known_part(_Feature, features[name], path).shape if name in features else ()
    if len(shape) != 1:
        raise OneiroError(f"{path} gives no size for '{name}'. Restore the file.")
    return shape[0]


def _camera_keys(cameras: tuple[str, ...], keys: list[str], folder: Path) -> tuple[str, ...]:
    """A camera that the checkpoint knows keeps its place. The others take the free ones in turn."""
    known = {key.removeprefix(CAMERA_PREFIX).casefold(): key for key in keys}
    wanted = [name.casefold() for name in cameras]
    if not 1 <= len(set(wanted)) == len(wanted) <= len(keys):
        raise OneiroError(
            f"{folder} has places for the cameras {', '.join(known) or 'of no name'}, and cannot "
            f"take {', '.join(cameras) or 'none'}. Name each at most once in --vla.cameras."
        )
    free = (key for name, key in known.items() if name not in wanted)
    return tuple(known.get(name) or next(free) for name in wanted)


def _weights(folder: Path) -> list[Path]:
    files = weight_files(folder)
    if not files or any(path.suffix != ".safetensors" for path in files):
        raise OneiroError(f"{folder / POLICY_WEIGHTS} is missing. Restore it.")
    return files
