"""From a policy's name or folder to its plug-in."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.interfaces import Plugin
from oneiro.core.libero import LIBERO
from oneiro.core.spec import Spec
from oneiro.core.vla import VlaOptions
from oneiro.policies.config import PolicyConfig
from oneiro.policies.folders import architecture_of, own_config
from oneiro.policies.needs import needed_of
from oneiro.policies.plugins.naming import factory_in, flagged_plugin, named_factory
from oneiro.policies.plugins.policy import PluginPolicy
from oneiro.policies.plugins.saved import read_saved
from oneiro.policies.plugins.smolvla.building import build_smolvla
from oneiro.policies.plugins.smolvla.checkpoint import read_checkpoint

METHODS = {
    "act": ("observation", "noise"),
    "sample": ("observation", "steps", "noise"),
    "log_prob": ("trace",),
    "save": ("folder",),
}
SIZES = {"chunk": (1, 1024), "action_size": (1, 4096), "state_size": (0, 4096)}


def build_plugin(folder: Path, options: VlaOptions, offered: Spec | None) -> PluginPolicy:
    """On the CPU. `folder` may also be a factory's name."""
    own = own_config(folder)
    robot = own.spec if own else offered or LIBERO
    if architecture_of(folder) == "smolvla":
        if own:
            read_saved(folder)
        checkpoint = read_checkpoint(folder, options.over(own.vla) if own and own.vla else options)
        name, plugin = None, _made(lambda: build_smolvla(checkpoint, robot), "smolvla")
        origin = own.trained_from if own else fingerprint(folder)
        config = PolicyConfig("smolvla", robot, vla=checkpoint.options, trained_from=origin)
    else:
        name, plugin = _users_plugin(folder, robot, saved=own is not None)
        config = PolicyConfig("plugin", robot, vla=VlaOptions(chunk=plugin.chunk))
    spec = needed_of(robot, plugin.cameras, plugin.state_size, plugin.action_size)
    config = replace(config, spec=spec, seen_scenes=own.seen_scenes if own else ())
    return PluginPolicy(plugin, config, name)


def _users_plugin(folder: Path, robot: Spec, saved: bool) -> tuple[str, Plugin]:
    bare = factory_in(folder)
    name = read_saved(folder).factory if saved else bare or flagged_plugin()
    if name is None:
        raise OneiroError(f"{folder} does not name its plug-in. Restore its files.")
    factory = named_factory(name, folder)
    _require_arguments(factory, ("folder", "robot"), name, name.partition(":")[2])
    return name, _made(lambda: factory(None if bare else folder, robot), name)


def _made(make: Callable[[], Any], name: str) -> Plugin:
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
