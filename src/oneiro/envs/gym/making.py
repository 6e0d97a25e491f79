"""Making a Gymnasium env from `module:factory`, or from its registered id."""

from __future__ import annotations

import importlib
import re
import sys
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.factories import import_factory
from oneiro.envs.gym.known import KNOWN, Known

# Without its version, an id could not be told from a mistyped name of any other kind.
GYM_ID = re.compile(
    r"(?:(?P<module>[^\W\d]\w*(?:\.[^\W\d]\w*)*):)?"
    r"(?P<id>(?:(?P<namespace>[\w-]+)/)?[\w.-]+-v\d+)"
)
IMPORT_REMEDY = (
    "Run from the module's folder, install what is missing, or name another interpreter with "
    "--python."
)


class Made(NamedTuple):
    env: Any
    known: Known = Known()
    packages: tuple[str, ...] = ()
    """Those whose versions decide its episodes."""


def make_env(name: str) -> Made:
    parts = GYM_ID.fullmatch(name)
    made = _registered(name, parts) if parts else Made(import_factory(name, IMPORT_REMEDY)())
    env, kind = made.env, type(made.env).__name__
    if _is_vector(env):
        raise OneiroError(
            f"{name} gives a vector env ({kind}). It must give one env, as `gymnasium.make` does. "
            "Oneiro runs copies of that itself, as many as --workers."
        )
    if not all(hasattr(env, part) for part in ("reset", "step", "action_space")):
        raise OneiroError(f"{name} returned a {kind}. It must return a Gymnasium env.")
    return made


def _registered(name: str, parts: re.Match[str]) -> Made:
    gymnasium, module, namespace = _imported("gymnasium", name), parts["module"], parts["namespace"]
    # As in LeRobot, a namespace is taken for the package that registers it.
    if not module and namespace and parts["id"] not in gymnasium.registry and find_spec(namespace):
        module = namespace
    if module:
        _imported(module, name)
    try:
        registered = gymnasium.spec(parts["id"])
    except gymnasium.error.Error as error:
        raise OneiroError(
            f"Gymnasium in {sys.executable} does not know {parts['id']}. {error} Install its "
            "package there, or name another interpreter with --python. If a module of another "
            f"name registers it, write MODULE:{parts['id']}."
        ) from None
    known = KNOWN.get(registered.id, Known())
    # Oneiro keeps the limit itself, so that --max-steps can also raise it.
    unlimited = replace(registered, max_episode_steps=None, disable_env_checker=True)
    env = gymnasium.make(unlimited, **known.arguments)
    if env.render_mode != "rgb_array" and "rgb_array" in env.metadata.get("render_modes", ()):
        env.close()
        env = gymnasium.make(unlimited, **known.arguments, render_mode="rgb_array")
    limit = registered.max_episode_steps
    metadata = known.metadata | ({"max_episode_steps": limit} if limit else {})
    package = type(env.unwrapped).__module__.partition(".")[0]
    return Made(env, replace(known, metadata=metadata), (package,))


def _imported(module: str, name: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise OneiroError(
            f"{name} cannot be made by {sys.executable}: {error}. {IMPORT_REMEDY}"
        ) from None


def _is_vector(env: Any) -> bool:
    """Gymnasium's, Stable-Baselines3's, or a simulator's own batch."""
    if any(base.__name__ in ("VectorEnv", "VecEnv") for base in type(env).__mro__):
        return True
    low = getattr(getattr(env, "action_space", None), "low", ())
    return np.ndim(low) == 2 and hasattr(getattr(env, "unwrapped", env), "num_envs")
