"""The steps that LeRobot runs before and after pi0.5's network, read from their files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from oneiro.backend.weights import read_tensors
from oneiro.core.errors import OneiroError, require_positive, require_range
from oneiro.core.files import read_json
from oneiro.core.spec import CAMERA_PREFIX
from oneiro.policies.lerobot.names import (
    ABSOLUTE,
    AFTER,
    BEFORE,
    EARLIER_NAMES,
    NORMALISE,
    POSTPROCESSOR_FILE,
    PROCESSOR_FILES,
    PROMPT,
    RELATIVE,
    RENAME,
    RESTORE,
    TOKENIZE,
    WITHOUT_EFFECT,
)
from oneiro.policies.lerobot.settings import known_part

PROMPT_TOKENS = 200
FROZEN_REMEDY = "The residual method takes it with any step that LeRobot has registered."

Mode = Literal["IDENTITY", "MEAN_STD", "MIN_MAX", "QUANTILES", "QUANTILE10"]


@dataclass(frozen=True)
class Renaming:
    rename_map: dict[str, str] = field(default_factory=dict)

    def source(self, feature: str) -> str:
        """What the robot calls one of the network's features."""
        return next((old for old, new in self.rename_map.items() if new == feature), feature)


@dataclass(frozen=True)
class Relative:
    enabled: bool = False
    exclude_joints: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()

    def mask(self, size: int) -> np.ndarray:
        """[size] flags. Any part of a name excludes it, so a number without a name is relative."""
        parts = [part.lower() for part in self.exclude_joints if part]
        names = [*self.action_names, *[""] * size][:size]
        return np.array([not any(part in name.lower() for part in parts) for name in names])


@dataclass(frozen=True)
class Normalising:
    norm_map: dict[str, Mode] = field(default_factory=dict)
    features: dict[str, dict[str, Any]] | None = None
    normalize_observation_keys: tuple[str, ...] | None = None
    eps: float = 1e-8
    state_file: Path | None = None

    def __post_init__(self) -> None:
        require_positive(self, "eps")

    @cached_property
    def statistics(self) -> dict[str, dict[str, Any]]:
        """The statistics by feature, then by `mean`, `q01` and so on."""
        tables: dict[str, dict[str, Any]] = {}
        for key, values in (read_tensors(self.state_file) if self.state_file else {}).items():
            feature, _, part = key.rpartition(".")
            tables.setdefault(feature, {})[part] = values.tolist()
        return tables

    def mode(self, feature: str, kind: str) -> Mode:
        lists = () if kind == "ACTION" else (self.features, self.normalize_observation_keys)
        chosen = all(names is None or feature in names for names in lists)
        return self.norm_map.get(kind, "IDENTITY") if chosen else "IDENTITY"


@dataclass(frozen=True)
class Tokenizing:
    max_length: int = PROMPT_TOKENS
    tokenizer_name: str = ""

    def __post_init__(self) -> None:
        require_range(self, "max_length", low=1, high=8192)


@dataclass(frozen=True)
class Processors:
    """The defaults are those of a checkpoint that has none."""

    renaming: Renaming = Renaming()
    relative: Relative = Relative()
    normalising: Normalising = Normalising()
    restoring: Normalising = Normalising()
    tokenizing: Tokenizing = Tokenizing()
    writes_state: bool = False
    """Into the prompt."""

    def cameras(self, features: Sequence[str]) -> tuple[str, ...]:
        """The robot's names for those that training saw.

        A base model may list more. LeRobot masks them, and keeps no statistics of them.
        """
        sources = [self.renaming.source(feature) for feature in features]
        known = self.normalising.statistics.keys()
        pairs = list(zip(features, sources, strict=True))
        if any({*pair} & known for pair in pairs):
            sources = [source for name, source in pairs if name != source or name in known]
        return tuple(source.removeprefix(CAMERA_PREFIX) for source in sources)

    def tokenizer(self, folder: Path) -> Path | None:
        """The copy that LeRobot saves with a checkpoint, if there is one."""
        name = self.tokenizing.tokenizer_name
        inside = name not in ("", "..") and Path(name).name == name
        return folder / name if inside and (folder / name).is_dir() else None


def read_processors(path: Path) -> Processors:
    """`path` is the preprocessor's file. The postprocessor's lies beside it."""
    before, later = _read_steps(path, BEFORE), path.with_name(POSTPROCESSOR_FILE)
    after = _read_steps(later, AFTER) if later.is_file() else {}

    def step(record: Any, name: str) -> Any:
        steps, source = (before, path) if name in BEFORE else (after, later)
        return known_part(record, steps.get(name, {}), f"{source}, step {name}")

    relative, normalising = step(Relative, RELATIVE), step(Normalising, NORMALISE)
    if relative.enabled != step(Relative, ABSOLUTE).enabled:
        raise OneiroError(
            f"{RELATIVE} in {path} and {ABSOLUTE} in {later.name} must both be enabled, or "
            "neither. Restore both files from the same training."
        )
    for feature, described in (normalising.features or {}).items():
        seen = described.get("type") == "VISUAL" and feature in normalising.statistics
        if seen and (mode := normalising.mode(feature, "VISUAL")) != "IDENTITY":
            raise OneiroError(
                f"{path} normalises the pictures of {feature} by {mode}, and pi0.5 takes them as "
                "they are. Use a checkpoint that was trained with VISUAL set to IDENTITY."
            )
    restoring = step(Normalising, RESTORE) if later.is_file() else normalising
    renaming, tokenizing = step(Renaming, RENAME), step(Tokenizing, TOKENIZE)
    return Processors(renaming, relative, normalising, restoring, tokenizing, PROMPT in before)


@dataclass(frozen=True)
class _Pipeline:
    steps: tuple[dict[str, Any], ...]


@dataclass(frozen=True)
class Step:
    registry_name: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    state_file: str = ""
    artifacts: dict[str, str] = field(default_factory=dict)


def listed_steps(path: Path) -> list[tuple[Step, dict[str, Any]]]:
    """Each also as it was written."""
    entries = known_part(_Pipeline, read_json(path), path).steps
    return [(known_part(Step, entry, path), entry) for entry in entries]


def all_steps(folder: Path) -> list[Step]:
    """Those of both processors, as far as the checkpoint has them."""
    paths = [folder / name for name in PROCESSOR_FILES]
    return [step for path in paths if path.is_file() for step, _ in listed_steps(path)]


def _read_steps(path: Path, order: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Each step's settings, with its `state_file` among them."""
    tables: dict[str, dict[str, Any]] = {}
    for step, entry in listed_steps(path):
        name = EARLIER_NAMES.get(step.registry_name, step.registry_name)
        if name in WITHOUT_EFFECT:
            continue
        if name not in order:
            raise OneiroError(
                f"{path} has the step {name or entry.get('class')!r:.100}, which Oneiro cannot "
                f"apply. Use a checkpoint with no others than {', '.join(order)}, "
                f"{' and '.join(WITHOUT_EFFECT)}. {FROZEN_REMEDY}"
            )
        if late := [other for other in tables if order.index(other) >= order.index(name)]:
            raise OneiroError(
                f"{path} runs {name} after {late[0]}. Oneiro applies each step once, in this "
                f"order: {', '.join(order)}. Use a checkpoint that was trained so."
            )
        state_file = str(path.parent / Path(step.state_file).name) if step.state_file else None
        tables[name] = step.config | {"state_file": state_file}
    return tables
