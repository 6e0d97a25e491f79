"""Opening a policy that will only act: a folder, a plug-in, a server or a residual over any."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.hub import local_folder
from oneiro.core.interfaces import Policy
from oneiro.core.naming import require_named
from oneiro.core.residual import BaseRecord
from oneiro.core.spec import Spec, require_compatible
from oneiro.core.units import require_units_of_robot
from oneiro.core.vla import NO_OPTIONS, VlaOptions
from oneiro.policies.config import PolicyConfig
from oneiro.policies.detection import EXPERT, RANDOM, find_architecture
from oneiro.policies.folders import checkpoint_of, own_config
from oneiro.policies.in_lerobot.choice import runs_in_lerobot
from oneiro.policies.plugins.naming import factory_in
from oneiro.policies.registry import ARCHITECTURES
from oneiro.policies.remote.policy import RemotePolicy
from oneiro.policies.residual.naming import missing_base, named_base, recorded_place
from oneiro.wire.urls import is_url

MOST_STACKED = 8


@dataclass(frozen=True)
class FrozenPolicy:
    """A policy that has been checked, but whose weights are not loaded."""

    title: str
    """How messages name it."""
    spec: Spec
    record: BaseRecord
    load: Callable[[str], Policy]
    """Loads it onto the device of that name."""
    seen_scenes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    resizes: bool = False
    """It brings pictures to its own size."""
    history: int = 1
    """The consecutive steps whose observations it reads. All but the last are in `earlier`."""
    remembers: bool | None = False
    """Its actions depend on the episode's earlier calls. Another's server does not say."""
    splits_chunks: bool = False
    """Another's server may ask for frames within a chunk, which is then run in pieces."""
    served: bool = False
    """It, or its base, is behind a server, which may be asked by several threads at once."""
    tiny: bool = False
    """It acts about as soon for one episode after another as for a batch."""

    @property
    def chunk(self) -> int:
        return self.record.chunk

    @property
    def fingerprint(self) -> str:
        return self.record.fingerprint or self.record.policy


def open_frozen(
    name: str, options: VlaOptions = NO_OPTIONS, offered: Spec | None = None, depth: int = 0
) -> FrozenPolicy:
    """A policy that does not know its robot takes it to be the `offered` one."""
    if is_url(name):
        assert offered is not None
        return _served(name, options, offered)
    folder = checkpoint_of(local_folder(Path(name)))
    own = own_config(folder)
    if own and own.residual:
        if offered:
            require_units_of_robot(own.spec.action, name, offered.action)
        return _residual(name, folder, own, options, depth)
    if runs_in_lerobot(folder):
        return _in_lerobot(name, folder, options, offered)
    return _local(name, folder, options, offered)


def open_base(name: str, options: VlaOptions, robot: Spec, named: object) -> FrozenPolicy:
    """The policy that a residual is to be trained over, on the robot that is `named`."""
    if name.casefold() == EXPERT:
        raise OneiroError(
            "The scripted expert reads the simulator and no frame, so it cannot be a base policy. "
            "Clone it with `oneiro collect --policy expert` and `oneiro fit policy`."
        )
    if name.casefold() == RANDOM and not (Path(name).is_dir() and find_architecture(Path(name))):
        raise OneiroError(
            "The random policy ignores what it sees, so a small correction to it cannot do a task, "
            "and it cannot be a base policy. Give one that sometimes succeeds, such as a clone "
            "from `oneiro fit policy`."
        )
    base = open_frozen(name, options, robot)
    require_compatible(base.spec, base.title, robot, named)
    if base.splits_chunks:
        raise OneiroError(
            f"{base.title} reads frames from within its last chunk, which the residual method "
            "does not record. Serve it with a history of one frame."
        )
    return base


def find_base(
    record: BaseRecord, owner: Path, robot: Spec, options: VlaOptions = NO_OPTIONS, depth: int = 0
) -> FrozenPolicy:
    """The base that the residual or the world model in `owner` was made for."""
    place = recorded_place(record, owner)
    # Under a stack of residuals, --base names the policy at the bottom.
    is_stacked = place and (config := own_config(Path(place))) and config.residual
    name = place if is_stacked else named_base() or place
    if name is None:
        raise missing_base(record, owner)
    if depth >= MOST_STACKED:
        raise OneiroError(f"{owner} is its own base, or over {MOST_STACKED} residuals deep.")
    base = open_frozen(name, options.over(record.vla), robot, depth + 1)
    if not base.record.is_same(record):
        fault = "has changed since" if name == place else "is not the base policy with which"
        raise OneiroError(
            f"{base.title} {fault} {owner} was made. Restore the one that was at "
            f"{record.policy}, pass --base with a copy of it, or improve the new one afresh."
        )
    require_compatible(base.spec, base.title, robot, owner)
    return base


def _served(url: str, options: VlaOptions, offered: Spec) -> FrozenPolicy:
    require_named(url, "contact", "--policy, --baseline or --base")
    policy = RemotePolicy(url, offered, options)
    require_units_of_robot(policy.spec.action, url, offered.action)
    ours = policy.description
    return FrozenPolicy(
        f"The policy at {url}",
        policy.spec,
        BaseRecord(url, ours.fingerprint if ours else None, policy.chunk, options),
        lambda device: policy,
        ours.seen_scenes if ours else (),
        history=ours.history if ours else 1,
        remembers=ours.remembers if ours else None,
        splits_chunks=policy.reads_history,
        served=True,
    )


def _local(name: str, folder: Path, options: VlaOptions, offered: Spec | None) -> FrozenPolicy:
    # A server's client needs no torch, which takes seconds to import.
    from oneiro.backend.device import pick_device
    from oneiro.policies.loading import open_policy

    checkpoint = open_policy(Path(name), options, offered)
    if offered and not own_config(folder):
        checkpoint = checkpoint.with_state_of(offered)
    return FrozenPolicy(
        f"The policy {name}",
        checkpoint.config.spec,
        checkpoint.as_base(factory_in(folder) or str(folder.resolve())),
        lambda device: checkpoint.deploy(pick_device(device)),
        checkpoint.config.seen_scenes,
        tuple(checkpoint.warnings),
        resizes=checkpoint.resizes,
        tiny=ARCHITECTURES[checkpoint.config.architecture].tiny,
    )


def _in_lerobot(name: str, folder: Path, options: VlaOptions, offered: Spec | None) -> FrozenPolicy:
    from oneiro.backend.device import pick_device
    from oneiro.policies.in_lerobot.checkpoint import open_checkpoint
    from oneiro.policies.in_lerobot.policy import LeRobotPolicy

    checkpoint = open_checkpoint(folder, options, offered)
    return FrozenPolicy(
        f"The policy {name}",
        checkpoint.config.spec,
        checkpoint.as_base(),
        lambda device: LeRobotPolicy(checkpoint, pick_device(device)),
        warnings=checkpoint.warnings,
        history=checkpoint.history,
        remembers=checkpoint.is_ensembled,
    )


def _residual(
    name: str, folder: Path, config: PolicyConfig, options: VlaOptions, depth: int
) -> FrozenPolicy:
    from oneiro.backend.device import pick_device
    from oneiro.policies.residual.policy import ResidualPolicy

    assert config.residual is not None
    base = find_base(config.residual.base, folder, config.spec, options, depth)
    return FrozenPolicy(
        f"The policy {name}",
        config.spec,
        BaseRecord(str(folder.resolve()), fingerprint(folder), config.chunk),
        lambda device: ResidualPolicy(config, base.load(device), folder, pick_device(device)),
        config.seen_scenes,
        base.warnings,
        history=base.history,
        remembers=base.remembers,
        served=base.served,
    )
