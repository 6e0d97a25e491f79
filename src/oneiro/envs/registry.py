"""Finding a real environment by name."""

from __future__ import annotations

from oneiro.core.errors import OneiroError
from oneiro.envs.kind import EnvKind
from oneiro.envs.options import DEFAULT_OPTIONS, SimulatorOptions
from oneiro.envs.process import Launch
from oneiro.wire.urls import is_url


def find_env(name: str, options: SimulatorOptions = DEFAULT_OPTIONS) -> EnvKind:
    if is_url(name):
        from oneiro.envs.remote import remote_env

        return remote_env(name, options)
    if name.casefold() == "tabletop":
        return _tabletop(options)
    raise OneiroError(f"There is no environment '{name}'. Choose from: tabletop.")


def _tabletop(options: SimulatorOptions) -> EnvKind:
    try:
        import mujoco

        from oneiro.envs.tabletop.simulator import Tabletop
    except ImportError as error:
        raise OneiroError(f"tabletop needs MuJoCo ({error}). Install mujoco-core.") from None
    from oneiro.envs.tabletop.spec import MAX_STEPS, SCENE_VERSION, SPEC

    versions = {"mujoco": mujoco.__version__, "scene": str(SCENE_VERSION)}
    launch = Launch("oneiro.envs.tabletop.simulator:Tabletop", timeout=options.simulator_timeout)
    meta = {"suite": "tabletop", "task": 0}
    return EnvKind("tabletop", SPEC, MAX_STEPS, Tabletop, versions, launch, meta=meta)
