"""Reading and checking a LeRobot checkpoint before LeRobot does, since its files can name code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_json
from oneiro.core.spec import CAMERA_PREFIX
from oneiro.data.layout import ACTION, STATE
from oneiro.policies.config import POLICY_WEIGHTS
from oneiro.policies.folders import weight_files
from oneiro.policies.lerobot.names import (
    CONFIG_FILE,
    NORMALISE,
    POSTPROCESSOR_FILE,
    PROCESSOR_FILE,
    RENAME,
    RESTORE,
)
from oneiro.policies.lerobot.processors import (
    FROZEN_REMEDY,
    Normalising,
    Processors,
    Renaming,
    listed_steps,
)
from oneiro.policies.lerobot.settings import Settings, known_part


@dataclass(frozen=True)
class _Listed:
    input_features: dict[str, dict[str, Any]]
    output_features: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class _Feature:
    shape: tuple[int, ...]


class Features:
    """What a checkpoint takes and gives, by its `config.json` and its vetted processors.

    A key is a feature's name as the preprocessor takes it, before it renames any.
    """

    def __init__(self, folder: Path, known_steps: Sequence[str] | None = None) -> None:
        self._folder, self._path = folder, folder / CONFIG_FILE
        listed = known_part(_Listed, read_json(self._path), self._path)
        self.inputs, self._outputs = listed.input_features, listed.output_features
        self.pictures = Settings(input_features=self.inputs).cameras

        before, after = folder / PROCESSOR_FILE, folder / POSTPROCESSOR_FILE
        self.before, self.after = (
            vetted_steps(before, known_steps),
            vetted_steps(after, known_steps),
        )
        self._steps = Processors(
            renaming=known_part(Renaming, self.before.get(RENAME, {}), before),
            normalising=known_part(Normalising, self.before.get(NORMALISE, {}), before),
        )
        self.restoring = known_part(Normalising, self.after.get(RESTORE, {}), after)
        _require_statistics(self.restoring, ACTION, "ACTION", after)
        self.picture_keys = [self._steps.renaming.source(name) for name in self.pictures]
        self.state_key = self._steps.renaming.source(STATE)

    def trained_cameras(self) -> tuple[str, ...]:
        return self._steps.cameras(self.pictures)

    def camera_keys(self, cameras: tuple[str, ...]) -> tuple[str, ...]:
        """A camera that it knows keeps its place. The others take the free ones in turn."""
        known = {key.removeprefix(CAMERA_PREFIX).casefold(): key for key in self.picture_keys}
        wanted = [name.casefold() for name in cameras]
        if not 1 <= len(set(wanted)) == len(wanted) <= len(self.pictures):
            raise OneiroError(
                f"{self._folder} has places for the cameras {', '.join(known) or 'of no name'}, "
                f"and cannot take {', '.join(cameras) or 'none'}. Name each at most once in "
                "--vla.cameras."
            )
        free = (key for name, key in known.items() if name not in wanted)
        return tuple(known.get(name) or next(free) for name in wanted)

    def picture_size(self, key: str) -> tuple[int, ...]:
        return self._shape(self.inputs, self.pictures[self.picture_keys.index(key)], axes=3)[1:]

    def state_size(self) -> int:
        normalising = self._steps.normalising
        _require_statistics(normalising, STATE, "STATE", self._folder / PROCESSOR_FILE)
        # After fine-tuning, the config may still give the size of the base model's state.
        seen = max(map(np.size, normalising.statistics.get(STATE, {}).values()), default=0)
        return seen or self._shape(self.inputs, STATE, axes=1)[0]

    def action_size(self) -> int:
        return self._shape(self._outputs, ACTION, axes=1)[0]

    def _shape(self, features: dict[str, dict[str, Any]], name: str, axes: int) -> tuple[int, ...]:
        shape = known_part(_Feature, features[name], self._path).shape if name in features else ()
        if len(shape) != axes or min(shape) < 1:
            raise OneiroError(f"{self._path} gives no size for '{name}'. Restore the file.")
        return shape


def refuse_code(value: Any, path: Path) -> None:
    """These keys make transformers import a file of the folder, or fetch a kernel."""
    for item in value if isinstance(value, list) else ():
        refuse_code(item, path)
    for key, item in value.items() if isinstance(value, dict) else ():
        fetched = key.endswith(("_implementation", "_implementation_internal")) and "/" in str(item)
        if item and (key in ("auto_map", "trust_remote_code", "configuration_files") or fetched):
            raise OneiroError(
                f"{path} asks for code to be run, by its '{key}', and Oneiro runs none from a "
                "checkpoint. Remove that key, or load it with a --plugin of your own."
            )
        refuse_code(item, path)


def vetted_steps(path: Path, known: Sequence[str] | None = None) -> dict[str, dict[str, Any]]:
    """Each processor step's settings, with its files named in full.

    Unless `known` lists them, the steps may be any that LeRobot has registered.
    """
    if not path.is_file():
        raise OneiroError(
            f"{path} is missing. Restore it. A checkpoint from before LeRobot had processors needs "
            "`python -m lerobot.processor.migrate_policy_normalization`."
        )
    configs = {}
    for step, entry in listed_steps(path):
        if "class" in entry:
            raise OneiroError(
                f"{path} has a step that would import {entry['class']!r:.100}, and Oneiro runs no "
                "code from a checkpoint. Remove it, or load it with a --plugin of your own."
            )
        if known is not None and step.registry_name not in known:
            raise OneiroError(
                f"{path} has the step {step.registry_name!r:.100}, which Oneiro does not know. Use "
                f"a checkpoint with no others than {', '.join(known)}. {FROZEN_REMEDY}"
            )
        refuse_code(step.config, path)
        files = step.artifacts | ({"state_file": step.state_file} if step.state_file else {})
        for name in map(Path, files.values()):
            if name.is_absolute() or ".." in name.parts or not (path.parent / name).exists():
                raise OneiroError(f"{path} needs {name}, which is not in its folder. Restore it.")
        places = {key: str((path.parent / name).absolute()) for key, name in files.items()}
        configs[step.registry_name] = step.config | places
    return configs


def _require_statistics(step: Normalising, feature: str, kind: str, path: Path) -> None:
    """Where statistics are missing, LeRobot passes the numbers on as they are, and says nothing."""
    if step.mode(feature, kind) != "IDENTITY" and feature not in step.statistics:
        raise OneiroError(
            f"{path} has no statistics of '{feature}', as in a base model. Fine-tune it on your "
            "robot with lerobot-train first."
        )


def checked_chunk(chunk: int, planned: int, folder: Path) -> int:
    if chunk > planned:
        raise OneiroError(f"{folder} plans {planned} actions, and not {chunk}. Lower --vla.chunk.")
    return chunk


def require_safetensors(folder: Path) -> None:
    """LeRobot saves its weights in no other form."""
    files = weight_files(folder)
    if not files or any(path.suffix != ".safetensors" for path in files):
        raise OneiroError(f"{folder / POLICY_WEIGHTS} is missing. Restore it.")
