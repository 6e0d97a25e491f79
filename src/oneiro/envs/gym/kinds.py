"""From a Gymnasium id or `module:factory` to an environment."""

from __future__ import annotations

import os
import sys

from oneiro.core.records import from_plain
from oneiro.core.spec import Spec
from oneiro.envs.graphics import default_backend, with_graphics
from oneiro.envs.gym.making import GYM_ID
from oneiro.envs.installed import ask
from oneiro.envs.kind import EnvKind
from oneiro.envs.options import SimulatorOptions
from oneiro.envs.process import Launch


def find_gym(name: str, options: SimulatorOptions) -> EnvKind:
    python = str(options.python or sys.executable)
    paths = [os.getcwd(), *(() if options.python else map(os.path.abspath, sys.path))]
    target, instruction = "oneiro.envs.gym.simulator:GymEnv", options.instruction
    arguments = {"name": name, "paths": paths, "instruction": instruction}
    launch = Launch(target, arguments, python, timeout=options.simulator_timeout)
    warnings: tuple[str, ...] = ()
    if options.cuda_device is not None:  # Otherwise a factory's variables are the user's affair.
        launch, warnings = with_graphics(launch, options.cuda_device)
    elif GYM_ID.fullmatch(name) and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        # MuJoCo would try to open a window, and an id has no factory in which to say otherwise.
        launch.environ["MUJOCO_GL"] = os.environ.get("MUJOCO_GL") or default_backend()
    described = ask(launch, target, **arguments)
    launch.arguments["spec"] = described["spec"]
    return EnvKind(
        f"{name} ({instruction})" if instruction else name,  # Another wording is another task.
        from_plain(Spec, described["spec"], name),
        described["max_steps"],
        None,
        described["versions"] | ({"instruction": instruction} if instruction else {}),
        launch,
        has_expert=described["has_expert"],
        has_pose=described["has_pose"],
        imported=True,
        meta={"suite": name, "task": 0},
        warnings=(*warnings, *described["warnings"]),
    )
