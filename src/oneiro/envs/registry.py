"""Finding a real environment by name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Simulator
from oneiro.core.spec import Spec


@dataclass(frozen=True)
class EnvKind:
    name: str
    spec: Spec
    max_steps: int
    make_simulator: Callable[[], Simulator]
    versions: dict[str, str]
    """Everything installed that decides how an episode unfolds."""


def find_env(name: str) -> EnvKind:
    if name.casefold() != "tabletop":
        raise OneiroError(f"There is no environment '{name}'. Choose from: tabletop.")
    try:
        import mujoco

        from oneiro.envs.tabletop.simulator import Tabletop
    except ImportError as error:
        raise OneiroError(f"tabletop needs MuJoCo ({error}). Install mujoco-core.") from None
    from oneiro.envs.tabletop.spec import MAX_STEPS, SCENE_VERSION, SPEC

    versions = {"mujoco": mujoco.__version__, "scene": str(SCENE_VERSION)}
    return EnvKind("tabletop", SPEC, MAX_STEPS, Tabletop, versions)
