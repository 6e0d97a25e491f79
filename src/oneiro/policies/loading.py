"""Opening a policy: one of ours, a maker's checkpoint, or changes to such a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from oneiro.backend.device import fast_dtype
from oneiro.backend.weights import load_module, non_finite, read_tensors, refuse_faults
from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.hub import local_folder
from oneiro.core.libero import LIBERO
from oneiro.core.spec import Spec
from oneiro.core.vla import NO_OPTIONS, VlaOptions
from oneiro.policies.config import (
    CHANGES_FILE,
    PLUGINS,
    POLICY_FILE,
    POLICY_WEIGHTS,
    Base,
    PolicyConfig,
)
from oneiro.policies.folders import architecture_of, checkpoint_of, own_config, weight_files
from oneiro.policies.inventory import checkpoint_fingerprint, require_accounted
from oneiro.policies.mini import MiniPolicy
from oneiro.policies.needs import needed_of
from oneiro.policies.openvla import checkpoint as openvla
from oneiro.policies.pi05 import checkpoint as pi05
from oneiro.policies.plugins.opening import build_plugin
from oneiro.policies.plugins.policy import PluginPolicy
from oneiro.policies.vla import lora
from oneiro.policies.vla.blueprint import Blueprint
from oneiro.policies.vla.conventions import questions, require_plausible, targets_of
from oneiro.policies.vla.merging import deployed_weights
from oneiro.policies.vla.policy import VlaPolicy
from oneiro.policies.vla.stored import read_file, read_shapes

AnyPolicy = MiniPolicy | VlaPolicy | PluginPolicy


@dataclass(frozen=True)
class PolicyFiles:
    """A policy that has been checked, but whose weights are not loaded."""

    folder: Path
    config: PolicyConfig
    blueprint: Blueprint | None = None
    """The checkpoint of a large policy. It lies elsewhere if `folder` holds only changes."""
    plugin: PluginPolicy | None = None
    """Only a plug-in itself can say what it needs, so it is already built. `load` hands it over."""
    unstated: tuple[str, ...] = ()
    """The flags that it still needs. Without a robot it can be described, but not run."""

    @property
    def fingerprint(self) -> str:
        if self.plugin and self.plugin.factory and not (self.folder / POLICY_FILE).is_file():
            return self.plugin.weights_hash()  # It may have no folder, or files of any kind.
        return (checkpoint_fingerprint if self.blueprint else fingerprint)(self.folder)

    @property
    def warnings(self) -> list[str]:
        own = self.blueprint.warnings if self.blueprint else []
        return [*own, self._question] if self.unstated else own

    @property
    def _question(self) -> str:
        return (
            f"The files of {self.folder} do not say how it was trained, and a guess could send "
            f"wrong actions. Give {'; and '.join(self.unstated)}."
        )

    def require_conventions(self) -> None:
        if self.unstated:
            raise OneiroError(self._question)

    def watching(self, robot: Spec) -> PolicyFiles:
        """On an arm that takes targets it is given the state, to compare with its statistics."""
        seen = self.blueprint.conventions.state if self.blueprint else None
        if seen is None or seen.shape[1] != len(robot.state) or not targets_of(robot.action).any():
            return self
        spec = replace(self.config.spec, state=robot.state)
        return replace(self, config=replace(self.config, spec=spec))

    def changes(self) -> dict[str, Tensor]:
        if self.blueprint is None or self.blueprint.folder == self.folder:
            return {}
        changes = read_tensors(self.folder / CHANGES_FILE)
        _check_changes(changes, self.blueprint.our_shapes(), self.folder)
        return changes

    def load(self, device: torch.device, whole: bool = False) -> AnyPolicy:
        """With `whole`, every weight can be trained: all are fp32, and adapters are merged."""
        self.require_conventions()
        if self.plugin:
            self.plugin.config, self.plugin.spec = self.config, self.config.spec
            return self.plugin.to(device)
        if self.blueprint is None:
            return load_module(
                lambda: MiniPolicy(self.config), self.folder / POLICY_WEIGHTS, device
            )
        return _load_large(self.blueprint, self.config, self.changes(), device, whole)

    def deploy(self, device: torch.device) -> AnyPolicy:
        """To be measured: with the very weights that its maker's code will run after an export."""
        if self.blueprint is None:
            return self.load(device)
        self.require_conventions()
        weights = deployed_weights(self.blueprint, self.changes())
        return _built(self.blueprint, self.config, weights, device, whole=False)


def open_policy(
    name: Path,
    options: VlaOptions = NO_OPTIONS,
    offered: Spec | None = None,
) -> PolicyFiles:
    """A maker's checkpoint does not know its robot, and takes it to be the `offered` one."""
    folder = checkpoint_of(local_folder(name))
    architecture, own = architecture_of(folder), own_config(folder)
    if architecture == "residual":
        raise OneiroError(
            f"{name} is a residual over a frozen base, so it cannot be fine-tuned or cloned into. "
            "Give its base, or improve it further with the residual method."
        )
    if own and architecture == "mini":
        return PolicyFiles(folder, own)
    if architecture in PLUGINS:
        if architecture == "smolvla" and not own:
            require_accounted(folder, architecture)
        plugin = build_plugin(folder, options, offered)
        return PolicyFiles(folder, plugin.config, plugin=plugin)
    source = _base_folder(folder, own.base) if own and own.base else folder
    options, chosen = _anchored(options, Path(), architecture), options.statistics
    if own and own.vla:
        options = options.over(_anchored(own.vla, folder, architecture))
    known = own.spec if own else offered
    describe: Callable[..., Blueprint] = pi05.describe
    if architecture == "openvla_oft":
        describe = partial(openvla.describe, trained_tokens=source != folder)
    if not (paths := weight_files(source)):
        raise OneiroError(f"{source / POLICY_WEIGHTS} is missing. Restore it.")
    blueprint = describe(source, read_shapes(paths), options, known.action.size if known else None)
    if not own:
        require_accounted(folder, architecture)
    if own and own.base and not chosen and own.base.statistics != blueprint.statistics_hash:
        raise OneiroError(
            f"The action statistics in {source}, or its relative actions or its adapter's base, "
            f"are no longer those that {folder} was trained with. Restore them."
        )
    config = PolicyConfig(
        architecture,
        needs(blueprint, known or LIBERO),
        seen_scenes=own.seen_scenes if own else (),
        vla=blueprint.options,
        base=Base(str(source.resolve()), checkpoint_fingerprint(source), blueprint.statistics_hash),
    )
    files = PolicyFiles(folder, config, blueprint)
    return files if own else _checked(files, blueprint, offered)


def _checked(files: PolicyFiles, blueprint: Blueprint, robot: Spec | None) -> PolicyFiles:
    """A maker's checkpoint. What Oneiro wrote went through this, and remembers the answers."""
    files = replace(files, unstated=tuple(questions(blueprint.conventions, robot)))
    # For a robot of another size, comparing the specs names that first.
    if robot and robot.action.size == blueprint.action_size:
        files.require_conventions()
        require_plausible(blueprint.conventions, robot, files.folder)
    return files


def options_of_training(trained: Path, other: Path) -> VlaOptions:
    """Those with which `other` was run, if it is the checkpoint that `trained` was trained from."""
    own = own_config(folder := local_folder(trained))
    if not (own and (own.residual or own.vla)):
        return NO_OPTIONS
    theirs = checkpoint_fingerprint(checkpoint_of(local_folder(other)))
    if own.residual:
        return own.residual.base.vla if own.residual.base.fingerprint == theirs else NO_OPTIONS
    origin = own.base.fingerprint if own.base else own.trained_from
    if own.vla and origin == theirs:
        return _anchored(own.vla, folder, own.architecture)
    return NO_OPTIONS


def load_policy(folder: Path, device: torch.device) -> AnyPolicy:
    return open_policy(folder).deploy(device)


def needs(blueprint: Blueprint, robot: Spec) -> Spec:
    """What the policy needs of that robot. Where it differs, comparing the two names how."""
    if not (cameras := blueprint.options.cameras):
        raise OneiroError("--vla.cameras names no camera. Name at least the main one.")
    return needed_of(robot, cameras, blueprint.state_size, blueprint.action_size)


def _anchored(options: VlaOptions, folder: Path, architecture: str) -> VlaOptions:
    """Files are named in full, so that a trained policy finds them from anywhere."""
    keys = ("tokenizer", "statistics") if architecture == "pi05" else ("tokenizer",)
    given = {
        key: folder / Path(value).expanduser() for key in keys if (value := getattr(options, key))
    }
    return replace(options, **{k: os.path.abspath(p) for k, p in given.items() if p.exists()})  # type: ignore[arg-type]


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


def weight_dtypes(
    blueprint: Blueprint, device: torch.device, whole: bool
) -> Callable[[str], torch.dtype]:
    rounded = fast_dtype(device) if blueprint.is_large and not whole else torch.float32
    return lambda name: torch.float32 if blueprint.keeps_fp32(name.partition(".")[2]) else rounded


def _load_large(
    blueprint: Blueprint,
    config: PolicyConfig,
    changes: dict[str, Tensor],
    device: torch.device,
    whole: bool,
) -> VlaPolicy:
    adapters = {} if whole else {n: t for n, t in changes.items() if lora.is_adapter(n)}
    applied = {name: tensor for name, tensor in changes.items() if name not in adapters}
    weights = {
        name: view
        for path in weight_files(blueprint.folder)
        for stored, tensor in read_file(path).items()
        if stored in blueprint.shapes
        for name, view in blueprint.views(stored, tensor).items()
    }
    replaced = {
        name: new
        for name, old in weights.items()
        if (new := lora.changed_weight(applied, name, old)) is not None
    }
    policy = _built(blueprint, config, weights | replaced, device, whole)
    if adapters:
        lora.add_adapters(policy.network, lora.rank_of(adapters))
        policy.network.load_state_dict(adapters, strict=False)
    policy.changed = {*replaced, *adapters}
    return policy


def _built(
    blueprint: Blueprint,
    config: PolicyConfig,
    weights: dict[str, Tensor],
    device: torch.device,
    whole: bool,
) -> VlaPolicy:
    named = {f"network.{name}": t for name, t in (weights | blueprint.further_weights()).items()}
    dtypes = weight_dtypes(blueprint, device, whole)
    return load_module(lambda: blueprint.make(config), blueprint.folder, device, dtypes, named)


def _check_changes(
    changes: dict[str, Tensor], shapes: dict[str, tuple[int, ...]], folder: Path
) -> None:
    expected, rank = dict(shapes), lora.rank_of(changes)
    for name, shape in shapes.items():
        layer = name.removesuffix(".weight")
        if len(shape) == 2 and {layer + lora.DOWN, layer + lora.UP} <= changes.keys():
            expected |= {layer + lora.DOWN: (rank, shape[1]), layer + lora.UP: (shape[0], rank)}
    faults = [
        f"{n} does not fit its base" for n, t in changes.items() if t.shape != expected.get(n)
    ]
    faults += non_finite(changes)
    refuse_faults(folder / CHANGES_FILE, faults)
