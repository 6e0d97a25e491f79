"""The names `tabletop`, `tabletop/arm` and `tabletop/arm/TASK`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from oneiro.core.errors import OneiroError
from oneiro.envs.kind import EnvKind, Task
from oneiro.envs.options import SimulatorOptions
from oneiro.envs.process import Launch
from oneiro.envs.tabletop import spec

ARM = "tabletop/arm"
REINSTALL = "Run `pip uninstall mujoco mujoco-core`, and then `pip install 'mujoco<4'`."


def find_tabletop(parts: Sequence[str], options: SimulatorOptions) -> EnvKind:
    name = "/".join(["tabletop", *parts]).casefold()
    arms = {ARM: list(spec.ARM_TASKS)} | {f"{ARM}/{task}": [task] for task in spec.ARM_TASKS}
    if parts and name not in arms:
        raise OneiroError(
            f"There is no environment '{name}'. Choose from: tabletop, {', '.join(arms)}."
        )
    try:
        import mujoco

        from oneiro.envs.tabletop.arm import Arm
        from oneiro.envs.tabletop.simulator import Tabletop
    except (ImportError, OSError) as error:  # The second, if two releases' files are mixed.
        raise OneiroError(f"tabletop needs MuJoCo ({error}). {REINSTALL}") from None

    versions = {"mujoco": mujoco.__version__, "scene": str(spec.SCENE_VERSION)}
    timeout, meta = options.simulator_timeout, {"suite": "tabletop", "task": 0}
    if not parts:
        launch = Launch("oneiro.envs.tabletop.simulator:Tabletop", timeout=timeout)
        return EnvKind(name, spec.SPEC, spec.MAX_STEPS, Tabletop, versions, launch, meta=meta)
    return EnvKind(
        name,
        spec.ARM_SPEC,
        spec.ARM_MAX_STEPS,
        partial(Arm, arms[name]),
        versions | {"arm": str(spec.ARM_VERSION)},
        Launch("oneiro.envs.tabletop.arm:Arm", {"tasks": arms[name]}, timeout=timeout),
        tasks=tuple(Task(f"{ARM}/{task}", spec.ARM_MAX_STEPS) for task in arms[name]),
        meta=meta,
    )
