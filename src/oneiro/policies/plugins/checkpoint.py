"""Building the plug-in that a policy's name or folder stands for, and checking its interface."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from oneiro.backend.weights import CPU
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Plugin
from oneiro.core.libero import LIBERO
from oneiro.core.monitor import Monitor
from oneiro.core.spec import Spec
from oneiro.core.vla import VlaOptions
from oneiro.policies.base import PolicyCheckpoint, needed_of
from oneiro.policies.config import POLICY_FILE, PolicyConfig, Precision
from oneiro.policies.folders import own_config
from oneiro.policies.plugins.naming import factory_in, flagged_plugin, named_factory
from oneiro.policies.plugins.policy import PluginPolicy
from oneiro.policies.plugins.saved import read_saved

METHODS = {
    "act": ("observation", "noise"),
    "sample": ("observation", "steps", "noise"),
    "log_prob": ("trace",),
    "save": ("folder",),
}
SIZES = {"chunk": (1, 1024), "action_size": (1, 4096), "state_size": (0, 4096)}


@dataclass(frozen=True)
class PluginCheckpoint(PolicyCheckpoint):
    """Its `folder` may also be a factory's name."""

    policy: PluginPolicy
    """Only a plug-in itself can say what it needs, so it is already built, on the CPU."""

    @classmethod
    def open(
        cls, folder: Path, architecture: str, options: VlaOptions, robot: Spec | None
    ) -> PluginCheckpoint:
        own = own_config(folder)
        robot = own.spec if own else robot or LIBERO
        factory, plugin, config = cls.build_plugin(folder, architecture, options, robot)
        spec = needed_of(robot, plugin.cameras, plugin.state_size, plugin.action_size)
        config = replace(config, spec=spec, seen_scenes=own.seen_scenes if own else ())
        return cls(folder, config, PluginPolicy(plugin, config, factory))

    @staticmethod
    def build_plugin(
        folder: Path, architecture: str, options: VlaOptions, robot: Spec
    ) -> tuple[str | None, Plugin, PolicyConfig]:
        """Gives the factory's name first, which is None for a plug-in that comes with Oneiro."""
        bare = factory_in(folder)
        name = read_saved(folder).factory if own_config(folder) else bare or flagged_plugin()
        if name is None:
            raise OneiroError(f"{folder} does not name its plug-in. Restore its files.")
        factory = named_factory(name, folder)
        _require_arguments(factory, ("folder", "robot"), name, name.partition(":")[2])
        plugin = checked_plugin(lambda: factory(None if bare else folder, robot), name)
        return name, plugin, PolicyConfig(architecture, robot, vla=VlaOptions(chunk=plugin.chunk))

    def load(self, device: torch.device, whole: bool = False) -> PluginPolicy:
        self.policy.config, self.policy.spec = self.config, self.config.spec
        return self.policy.to(device)

    def export(self, out: Path, precision: Precision, monitor: Monitor) -> dict[str, Any]:
        self.load(CPU).save(out)
        return {"layout": read_saved(out).layout}

    def require_cloning_loss(self) -> None:
        self.policy.require_loss()

    @property
    def fingerprint(self) -> str:
        if self.policy.factory and not (self.folder / POLICY_FILE).is_file():
            return self.policy.weights_hash()  # It may have no folder, or files of any kind.
        return super().fingerprint


def checked_plugin(make: Callable[[], Any], name: str) -> Plugin:
    # Every rank, and a later `eval --baseline`, must get the same new weights.
    with torch.random.fork_rng(devices=[]), redirect_stdout(sys.stderr):
        torch.default_generator.manual_seed(0)
        plugin: Any = make()

    def fault(message: str) -> OneiroError:
        return OneiroError(f"In the plug-in {name}, {message}")

    if not isinstance(plugin, nn.Module) or not list(plugin.parameters()):
        raise fault(
            f"the factory gave a {type(plugin).__name__}. Return a torch.nn.Module with weights."
        )
    if missing := [n for n in (*METHODS, *SIZES, "cameras") if not hasattr(plugin, n)]:
        raise fault(f"the policy has no {', '.join(missing)}. Add what docs/plugins.md lists.")
    for method, arguments in METHODS.items():
        _require_arguments(getattr(plugin, method), arguments, name, method)
    for key, (low, high) in (SIZES | {"horizon": SIZES["chunk"]}).items():
        if type(size := getattr(plugin, key, low)) is not int or not low <= size <= high:
            raise fault(f"{key} is {size!r}. Make it a whole number from {low} to {high}.")
    cameras: Any = plugin.cameras
    if not (isinstance(cameras, (tuple, list)) and {*map(type, cameras)} == {str}):
        raise fault(f"cameras is {cameras!r}. Make it a tuple of one or more names.")
    return cast(Plugin, plugin)


def _require_arguments(function: Any, arguments: tuple[str, ...], name: str, called: str) -> None:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        raise OneiroError(
            f"In the plug-in {name}, {called} takes other arguments. Write it as "
            f"{called}({', '.join(arguments)})."
        ) from None
