"""The checkpoint of OpenVLA-OFT or pi0.5: a whole one, or what training changed in another."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oneiro.backend.device import fast_dtype
from oneiro.backend.weights import load_module, non_finite, read_tensors, refuse_faults
from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.libero import LIBERO
from oneiro.core.monitor import Monitor
from oneiro.core.records import to_plain
from oneiro.core.residual import BaseRecord
from oneiro.core.spec import Spec
from oneiro.core.vla import VlaOptions
from oneiro.policies.base import NewPolicy, PolicyCheckpoint, needed_of
from oneiro.policies.config import (
    CHANGES_FILE,
    POLICY_FILE,
    POLICY_WEIGHTS,
    Base,
    PolicyConfig,
    Precision,
)
from oneiro.policies.folders import NORM_STATS_FILE, own_config, weight_files
from oneiro.policies.footprint import Footprint
from oneiro.policies.inventory import checkpoint_fingerprint, require_accounted
from oneiro.policies.lerobot.names import PROCESSOR_FILE
from oneiro.policies.vla import adapters
from oneiro.policies.vla.conventions import questions, require_plausible, targets_of
from oneiro.policies.vla.export import write_changed
from oneiro.policies.vla.merging import deployed_weights
from oneiro.policies.vla.policy import VlaPolicy
from oneiro.policies.vla.shapes import Shapes, shapes_of_views
from oneiro.policies.vla.spec import CheckpointSpec
from oneiro.policies.vla.stored import read_file, read_shapes

QUANTILES = (0.01, 0.99)


@dataclass(frozen=True)
class VlaCheckpoint(PolicyCheckpoint):
    checkpoint_spec: CheckpointSpec
    """It describes another folder if `folder` holds only changes."""
    unstated: tuple[str, ...] = ()
    """The flags that it still needs. Without them it can be described, but not run."""

    resizes = True

    @staticmethod
    @abstractmethod
    def read_spec(
        folder: Path, shapes: Shapes, given: VlaOptions, action_size: int | None, is_base: bool
    ) -> CheckpointSpec:
        """`is_base` says that the policy is a run's changes to `folder`."""

    @staticmethod
    @abstractmethod
    def write_spec(folder: Path, new: NewPolicy, ranges: dict[str, np.ndarray]) -> CheckpointSpec:
        """Writes all but the weights. `ranges` has the [2, D] quantiles of `new.examples`."""

    @staticmethod
    @abstractmethod
    def further_files(folder: Path) -> list[Path]:
        """The files of tensors that are read besides the main weights."""

    @abstractmethod
    def build(self) -> VlaPolicy:
        """The policy with random weights in fp32."""

    @classmethod
    def open(
        cls, folder: Path, architecture: str, options: VlaOptions, robot: Spec | None
    ) -> VlaCheckpoint:
        own, names_statistics = own_config(folder), bool(options.statistics)
        source = _base_folder(folder, own.base) if own and own.base else folder
        options = cls.anchored(options, Path())
        if own and own.vla:
            options = options.over(cls.anchored(own.vla, folder))
        if not (paths := weight_files(source)):
            raise OneiroError(f"{source / POLICY_WEIGHTS} is missing. Restore it.")
        robot = own.spec if own else robot
        action_size = robot.action.size if robot else None
        spec = cls.read_spec(source, read_shapes(paths), options, action_size, source != folder)
        if not own:
            require_accounted(folder, cls.further_files(folder))
        elif own.base and not names_statistics and own.base.statistics != spec.statistics_hash:
            raise OneiroError(
                f"The action statistics in {source}, or its relative actions or its adapter's "
                f"base, are no longer those that {folder} was trained with. Restore them."
            )
        config = PolicyConfig(
            architecture,
            _needs(spec, robot or LIBERO),
            seen_scenes=own.seen_scenes if own else (),
            vla=spec.options,
            base=Base(str(source.resolve()), checkpoint_fingerprint(source), spec.statistics_hash),
        )
        if own:  # It was checked before Oneiro wrote it, and it records the answers.
            return cls(folder, config, spec)
        checkpoint = cls(folder, config, spec, tuple(questions(spec.conventions, robot)))
        # For a robot of another size, comparing the specs names that first.
        if robot and action_size == spec.action_size:
            checkpoint._require_conventions()
            require_plausible(spec.conventions, robot, folder)
        return checkpoint

    @classmethod
    def create(cls, folder: Path, architecture: str, new: NewPolicy) -> VlaCheckpoint:
        ranges = {name: np.quantile(rows, QUANTILES, axis=0) for name, rows in new.examples.items()}
        options = replace(new.options, cameras=new.robot.cameras, tokenizer=None, statistics=None)
        spec = cls.write_spec(folder, replace(new, options=options), ranges)
        config = PolicyConfig(architecture, _needs(spec, new.robot), vla=spec.options)
        return cls(folder, config, spec)

    def random_policy(self, device: torch.device, whole: bool = True) -> VlaPolicy:
        with device:
            policy = self.build()
        dtype_of = self._dtypes(device, whole)
        for name, weight in policy.named_parameters():
            weight.data = weight.data.to(dtype_of(name))
        return policy.to(device)

    def load(self, device: torch.device, whole: bool = False) -> VlaPolicy:
        self._require_conventions()
        spec, changes = self.checkpoint_spec, self.changes()
        unmerged = {} if whole else {n: t for n, t in changes.items() if adapters.is_adapter(n)}
        merged = {name: tensor for name, tensor in changes.items() if name not in unmerged}
        weights = {
            name: view
            for stored, tensor in spec.stored_tensors()
            for name, view in spec.views(stored, spec.adapted(stored, tensor)).items()
        }
        replaced = {
            name: new
            for name, old in weights.items()
            if (new := adapters.changed_weight(merged, name, old)) is not None
        }
        policy = self._with_weights(weights | replaced, device, whole)
        if unmerged:
            adapters.load_adapters(policy.network, unmerged)
        policy.changed = {*replaced, *unmerged}
        return policy

    def deploy(self, device: torch.device) -> VlaPolicy:
        self._require_conventions()
        weights = deployed_weights(self.checkpoint_spec, self.changes())
        return self._with_weights(weights, device, whole=False)

    def changes(self) -> dict[str, Tensor]:
        """What training changed in the base. A whole checkpoint has no changes."""
        if (spec := self.checkpoint_spec).folder == self.folder:
            return {}
        changes = read_tensors(self.folder / CHANGES_FILE)
        expected = adapters.with_adapter_shapes(shapes_of_views(spec.shapes, spec.views), changes)
        misfits = [name for name, tensor in changes.items() if tensor.shape != expected.get(name)]
        faults = [f"{name} does not fit its base" for name in misfits] + non_finite(changes)
        refuse_faults(self.folder / CHANGES_FILE, faults)
        return changes

    def export(self, out: Path, precision: Precision, monitor: Monitor) -> dict[str, Any]:
        self._require_conventions()
        spec = self.checkpoint_spec
        exported = write_changed(spec, self.config, self.changes(), out, precision, monitor)
        if spec.outside_statistics and (spec.folder / PROCESSOR_FILE).exists():
            monitor.warn(
                f"Training used the statistics in the export's {NORM_STATS_FILE}, and LeRobot will "
                f"read those of {PROCESSOR_FILE}. Make them the same."
            )
        return {"layout": spec.layout} | exported

    def describe(self) -> dict[str, Any]:
        spec, warnings = self.checkpoint_spec, self.warnings
        self.changes()
        if spec.folder == self.folder:
            for path in weight_files(spec.weights_folder):
                refuse_faults(path, non_finite(read_file(path)))
        try:
            spec.tokenizer()
        except OneiroError as error:
            warnings.append(str(error))
        facts = {
            "layout": spec.layout,
            "parameters": sum(map(math.prod, spec.shapes.values())),
            "base": None if spec.folder == self.folder else str(spec.folder),
            "options": {k: v for k, v in to_plain(self.config.vla).items() if v is not None},
        }
        return facts | ({"warnings": warnings} if warnings else {})

    def require_trainable(self, adapter_rank: int = 0) -> None:
        self.checkpoint_spec.tokenizer()
        if adapter_rank and self.footprint.adapter_weights_per_rank:
            rank = adapters.rank_of(self.changes())
            if rank not in (0, adapter_rank):
                raise OneiroError(
                    f"{self.folder} has adapters of rank {rank}, which would be trained on. "
                    "Pass that as --adapter-rank, or export the policy first."
                )

    @property
    def fingerprint(self) -> str:
        return checkpoint_fingerprint(self.folder)

    def further_fingerprints(self) -> dict[str, str]:
        return self.checkpoint_spec.fingerprints()

    def as_base(self, place: str) -> BaseRecord:
        spec = self.checkpoint_spec
        return replace(super().as_base(place), vla=spec.options, statistics=spec.statistics_hash)

    @property
    def warnings(self) -> list[str]:
        return self.checkpoint_spec.warnings + ([self._question()] if self.unstated else [])

    @property
    def footprint(self) -> Footprint:
        return self.checkpoint_spec.footprint

    def other_folders(self) -> list[Path]:
        return [self.checkpoint_spec.folder, self.checkpoint_spec.weights_folder]

    def resolved_options(self, given: VlaOptions) -> VlaOptions:
        return self.checkpoint_spec.options

    def with_state_of(self, robot: Spec) -> VlaCheckpoint:
        seen = self.checkpoint_spec.conventions.state
        if seen is None or seen.shape[1] != len(robot.state) or not targets_of(robot.action).any():
            return self
        needs = replace(self.config.spec, state=robot.state)
        return replace(self, config=replace(self.config, spec=needs))

    def _question(self) -> str:
        return (
            f"The files of {self.folder} do not say how it was trained, and a guess could send "
            f"wrong actions. Give {'; and '.join(self.unstated)}."
        )

    def _require_conventions(self) -> None:
        if self.unstated:
            raise OneiroError(self._question())

    def _dtypes(self, device: torch.device, whole: bool) -> Callable[[str], torch.dtype]:
        rounded = fast_dtype(device) if self.footprint.is_large and not whole else torch.float32
        keeps_fp32 = self.checkpoint_spec.keeps_fp32
        return lambda name: torch.float32 if keeps_fp32(name.partition(".")[2]) else rounded

    def _with_weights(
        self, weights: dict[str, Tensor], device: torch.device, whole: bool
    ) -> VlaPolicy:
        spec = self.checkpoint_spec
        named = {f"network.{name}": t for name, t in (weights | spec.further_weights()).items()}
        return load_module(self.build, spec.folder, device, self._dtypes(device, whole), named)


def _needs(spec: CheckpointSpec, robot: Spec) -> Spec:
    if not (cameras := spec.options.cameras):
        raise OneiroError("--vla.cameras names no camera. Name at least the main one.")
    return needed_of(robot, cameras, spec.state_size, spec.action_size)


def _base_folder(folder: Path, base: Base) -> Path:
    place = folder / base.path
    # The first release left a regression head's files out of the fingerprint.
    known = (measure(place) for measure in (checkpoint_fingerprint, fingerprint))
    if not place.is_dir() or base.fingerprint not in known:
        fault = "has changed" if place.is_dir() else "is gone"
        raise OneiroError(
            f"{folder} holds only what training changed in {place}, which {fault}. Restore it, or "
            f"give its new place as base.path in {folder / POLICY_FILE}."
        )
    return place
