"""Opening or creating a policy's checkpoint, whatever its architecture."""

from __future__ import annotations

import pkgutil
from pathlib import Path

import torch

from oneiro.core.errors import OneiroError
from oneiro.core.hub import local_folder
from oneiro.core.spec import Spec
from oneiro.core.units import require_units_of_robot
from oneiro.core.vla import NO_OPTIONS, VlaOptions
from oneiro.policies.base import NewPolicy, PolicyCheckpoint, TrainablePolicy
from oneiro.policies.detection import architecture_of, find_architecture
from oneiro.policies.folders import checkpoint_of, lerobot_type, own_config
from oneiro.policies.inventory import checkpoint_fingerprint
from oneiro.policies.plugins.checkpoint import PluginCheckpoint
from oneiro.policies.plugins.policy import PluginPolicy
from oneiro.policies.registry import ARCHITECTURES, LEROBOT, RESIDUAL


def open_policy(
    name: Path, options: VlaOptions = NO_OPTIONS, offered: Spec | None = None
) -> PolicyCheckpoint:
    """A checkpoint that does not record its robot takes it to be the `offered` one."""
    folder = checkpoint_of(local_folder(name))
    if (architecture := architecture_of(folder)) == RESIDUAL:
        raise OneiroError(
            f"{name} is a residual over a frozen base, so it cannot be fine-tuned or cloned into. "
            "Give its base, or improve it further with the residual method."
        )
    if architecture == LEROBOT:
        raise _only_frozen(folder)
    checkpoint = _checkpoint_class(architecture).open(folder, architecture, options, offered)
    if offered:
        require_units_of_robot(checkpoint.config.spec.action, name, offered.action)
    return checkpoint


def create_policy(folder: Path, architecture: str, new: NewPolicy) -> PolicyCheckpoint:
    """The checkpoint of a new policy. Its `random_policy` gives the weights to train."""
    return _checkpoint_class(architecture).create(folder, architecture, new)


def load_policy(folder: Path, device: torch.device) -> TrainablePolicy:
    return open_policy(folder).deploy(device)


def load_plugin(folder: Path, options: VlaOptions, robot: Spec) -> PluginPolicy:
    """Loads it on the CPU, and refuses any other kind of policy."""
    architecture = architecture_of(folder)
    if architecture in ARCHITECTURES:
        checkpoint_class = _checkpoint_class(architecture)
        if issubclass(checkpoint_class, PluginCheckpoint):
            return checkpoint_class.open(folder, architecture, options, robot).policy
    raise OneiroError(f"{folder} is no plug-in, but one of Oneiro's own. Use `oneiro inspect`.")


def require_log_probs(folder: Path) -> None:
    """Call this before `open_policy` for a policy that will be trained."""
    if (architecture := find_architecture(folder)) == LEROBOT:
        raise _only_frozen(folder)
    if architecture and architecture != RESIDUAL:
        _checkpoint_class(architecture).require_log_probs(folder)


def options_of_training(trained: Path, other: Path) -> VlaOptions:
    """The options that `other` ran with, if `trained` was trained from that checkpoint."""
    own = own_config(folder := local_folder(trained))
    if not (own and (own.residual or own.vla)) or own.architecture == LEROBOT:
        return NO_OPTIONS
    theirs = checkpoint_fingerprint(checkpoint_of(local_folder(other)))
    if own.residual:
        return own.residual.base.vla if own.residual.base.fingerprint == theirs else NO_OPTIONS
    origin = own.base.fingerprint if own.base else own.trained_from
    if own.vla and origin == theirs:
        return _checkpoint_class(own.architecture).anchored(own.vla, folder)
    return NO_OPTIONS


def _only_frozen(folder: Path) -> OneiroError:
    return OneiroError(
        f"{folder} is a LeRobot policy of the type {lerobot_type(folder)!r:.40}, which Oneiro runs "
        "only with its weights frozen. Improve it with the residual method: `oneiro improve "
        "--method residual`, or `oneiro train` in a world from `oneiro fit world --kind latent`. "
        "To train its weights, use lerobot-train, or wrap it with --plugin module:factory."
    )


def _checkpoint_class(architecture: str) -> type[PolicyCheckpoint]:
    return pkgutil.resolve_name(ARCHITECTURES[architecture].checkpoint)
