"""Any LeRobot checkpoint, read and vetted without importing LeRobot."""

from __future__ import annotations

import shutil
import sys
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np

from oneiro.backend.weights import non_finite, refuse_faults
from oneiro.core.errors import OneiroError, install_advice, require_range
from oneiro.core.files import fingerprint, read_json
from oneiro.core.interfaces import MOST_HISTORY
from oneiro.core.libero import LIBERO
from oneiro.core.residual import BaseRecord
from oneiro.core.spec import ActionSpec, Spec
from oneiro.core.units import require_units_of_robot
from oneiro.core.vla import VlaOptions
from oneiro.data.framing import shared_frame
from oneiro.data.layout import ACTION, STATE
from oneiro.policies.base import needed_of
from oneiro.policies.config import PolicyConfig
from oneiro.policies.folders import lerobot_type, own_config
from oneiro.policies.in_lerobot.vetting import (
    Features,
    checked_chunk,
    refuse_code,
    require_safetensors,
)
from oneiro.policies.inventory import (
    IDLE_FOLDERS,
    processor_states,
    read_weights,
    require_accounted,
)
from oneiro.policies.lerobot.names import (
    ABSOLUTE,
    ADAPTER_WEIGHTS,
    CONFIG_FILE,
    PROCESSOR_FILES,
    RESTORE,
    TRAINING_RECORDS,
    WITHOUT_EFFECT,
)
from oneiro.policies.lerobot.settings import known_part
from oneiro.policies.registry import LEROBOT

SETTINGS_FILES = (CONFIG_FILE, *PROCESSOR_FILES)
DENOISING_KEYS = ("num_inference_steps", "num_steps")


@dataclass(frozen=True)
class _Config:
    type: str
    n_obs_steps: int = 1
    n_action_steps: int | None = None
    chunk_size: int | None = None
    action_chunk_size: int | None = None
    """VQ-BeT's name for both of the two above."""
    horizon: int | None = None
    """Diffusion Policy's. It begins at the oldest observation."""
    temporal_ensemble_coeff: float | None = None
    vision_backbone: str | None = None
    """A policy that has one takes pictures at the size that it was trained on."""

    def __post_init__(self) -> None:
        require_range(self, "n_obs_steps", low=1, high=MOST_HISTORY)
        sizes = ("n_action_steps", "chunk_size", "action_chunk_size", "horizon")
        require_range(self, *sizes, low=1, high=1024)

    @property
    def usual_chunk(self) -> int:
        return self.n_action_steps or self.action_chunk_size or self.chunk_size or 1

    @property
    def longest_chunk(self) -> int:
        ahead = self.horizon and self.horizon - self.n_obs_steps + 1
        return max(self.usual_chunk, self.chunk_size or ahead or 1)


@dataclass(frozen=True)
class LeRobotCheckpoint:
    folder: Path
    kind: str
    """LeRobot's `type`, such as `act`."""
    config: PolicyConfig
    settings: dict[str, Any]
    """What LeRobot is given in place of `config.json`."""
    history: int
    camera_keys: tuple[str, ...]
    state_key: str
    """These keys are as the preprocessor takes them, before it renames any."""
    picture_sizes: tuple[tuple[int, ...], ...]
    """For each camera. There are none if the policy brings pictures to its own size."""
    is_ensembled: bool
    """It plans at every step, and averages the plans: ACT's temporal ensembling."""

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.folder)

    def as_base(self) -> BaseRecord:
        assert self.config.vla is not None
        place, settings = str(self.folder.resolve()), fingerprint(self.folder, SETTINGS_FILES)
        return BaseRecord(place, self.fingerprint, self.config.chunk, self.config.vla, settings)

    @property
    def warnings(self) -> tuple[str, ...]:
        """So that a plan or a dry run says what a run would lack."""
        if "lerobot" in sys.modules or find_spec("lerobot"):
            return ()
        return (f"{self.folder} runs only with lerobot. {install_advice('lerobot')}",)

    def describe(self) -> dict[str, Any]:
        stored = read_weights(self.folder)
        refuse_faults(self.folder, non_finite(stored))
        parameters = sum(tensor.numel() for tensor in stored.values())
        facts = {"type": self.kind, "parameters": parameters, "history": self.history}
        facts["temporal_ensembling"] = self.is_ensembled
        return facts | ({"warnings": list(self.warnings)} if self.warnings else {})

    def export(self, out: Path) -> None:
        """Its own files stay as they are. `policy.json` adds the robot and the options."""
        for path in self.folder.rglob("*"):
            inside = path.relative_to(self.folder)
            idle = path.name[0] == "." or any(map(IDLE_FOLDERS.fullmatch, inside.parent.parts))
            if path.is_file() and not idle and path.name not in TRAINING_RECORDS:
                (out / inside).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, out / inside)
        self.config.save(out)


def open_checkpoint(folder: Path, options: VlaOptions, robot: Spec | None) -> LeRobotCheckpoint:
    """Its files give only cameras and sizes, so the rest is taken to be `robot`'s."""
    own = own_config(folder)
    options = options.over(own.vla) if own and own.vla else options
    table = read_json(path := folder / CONFIG_FILE)
    _require_whole_weights(folder)
    config = known_part(_Config, table, path)
    for other in folder.rglob("*config*.json"):
        if other.name not in TRAINING_RECORDS:
            refuse_code(read_json(other), other)
    features = Features(folder)
    _require_known_inputs(features, path)

    cameras = options.cameras or features.trained_cameras()
    keys = features.camera_keys(cameras)
    sizes: tuple[tuple[int, ...], ...] = ()
    if config.vision_backbone:
        _require_every_camera(keys, features.picture_keys, folder)
        sizes = tuple(map(features.picture_size, keys))

    state_size = features.state_size() if STATE in features.inputs else 0
    action_size = features.action_size()
    fitted = _fitted_actions(features, action_size)
    if robot and fitted:
        require_units_of_robot(fitted, folder, robot.action)
    known = robot or (own.spec if own else None)
    spec = needed_of(known or LIBERO, cameras, state_size, action_size)
    spec = _framed(spec if known else replace(spec, action=fitted or spec.action), sizes, known)

    chunk = checked_chunk(options.chunk or config.usual_chunk, config.longest_chunk, folder)
    filled = VlaOptions(cameras=cameras, chunk=chunk, flow_steps=options.flow_steps)
    return LeRobotCheckpoint(
        folder,
        config.type,
        PolicyConfig(LEROBOT, spec, vla=filled),
        _settings(table, config, filled, path),
        config.n_obs_steps,
        keys,
        features.state_key,
        sizes,
        config.temporal_ensemble_coeff is not None and chunk == 1,
    )


def _require_whole_weights(folder: Path) -> None:
    if (folder / ADAPTER_WEIGHTS).is_file():
        raise OneiroError(
            f"{folder} is a PEFT adapter for the type {lerobot_type(folder)!r:.40}, and Oneiro "
            "merges only those of pi0.5 and SmolVLA. Merge it with PEFT's merge_and_unload(), and "
            "save the result beside copies of its processors' files."
        )
    require_safetensors(folder)
    require_accounted(folder, processor_states(folder))


def _require_known_inputs(features: Features, path: Path) -> None:
    for name in features.inputs:
        if name not in (*features.pictures, STATE) and "empty_camera" not in name:
            raise OneiroError(
                f"{path} has the input {name!r:.80}, and Oneiro gives a policy only pictures and "
                f"'{STATE}'. Train it without that feature."
            )


def _require_every_camera(keys: tuple[str, ...], sources: list[str], folder: Path) -> None:
    if len(keys) < len(sources):
        raise OneiroError(
            f"{folder} needs {len(sources)} cameras: {', '.join(sources)}. Name one of the robot's "
            "for each in --vla.cameras."
        )


def _framed(spec: Spec, sizes: tuple[tuple[int, ...], ...], robot: Spec | None) -> Spec:
    """With the frames of the dataset that it was trained on, unless the robot's hold them too."""
    if not sizes:
        return spec
    (height, width), padded = shared_frame(dict(zip(spec.cameras, sizes, strict=True)))
    own = replace(spec, height=height, width=width, padded=padded, robot_size=())
    if robot is None:
        return own
    # A robot's frames are larger where it has a further camera of a larger size or another shape.
    pictures = [
        tuple(side.stop - side.start for side in spec.picture_of(name)) for name in spec.cameras
    ]
    return spec if pictures == list(sizes) else own


def _fitted_actions(features: Features, size: int) -> ActionSpec | None:
    """The range that it was trained on. None unless that is also what the robot is sent."""
    after, statistics = features.after, features.restoring.statistics.get(ACTION, {})
    further = after.keys() - {RESTORE, ABSOLUTE, *WITHOUT_EFFECT}
    low, high = (tuple(np.ravel(statistics.get(key, ())).tolist()) for key in ("min", "max"))
    if further or after.get(ABSOLUTE, {}).get("enabled") or not len(low) == len(high) == size:
        return None
    names = tuple(map(str, range(size)))
    kinds: list[Literal["delta"]] = ["delta"] * size
    return ActionSpec(names, tuple(kinds), (0.0,) * size, low, high, assumed=True)


def _settings(
    table: dict[str, Any], config: _Config, options: VlaOptions, path: Path
) -> dict[str, Any]:
    changes = {
        "n_action_steps": max(options.chunk or 1, config.usual_chunk),
        "temporal_ensemble_coeff": config.temporal_ensemble_coeff if options.chunk == 1 else None,
        # The checkpoint holds every weight, so none is fetched only to be overwritten.
        "pretrained_backbone_weights": None,
        "load_vlm_weights": False,
        "compile_model": False,
        "rtc_config": None,
        "use_amp": False,
    }
    if options.flow_steps:
        if not table.keys() & DENOISING_KEYS:
            raise OneiroError(f"{path} has no denoising steps. Leave out --vla.flow-steps.")
        changes |= dict.fromkeys(DENOISING_KEYS, options.flow_steps)
    return {key: changes.get(key, value) for key, value in table.items() if key != "type"}
