"""robosuite 1.4's step, with the same result to the last bit and a third of MuJoCo's work."""

from __future__ import annotations

from typing import Any

import mujoco
import numpy as np

from oneiro.envs.libero.arm import LeanArm

# In earlier versions each solve seeds the next, so leaving one out would change the rounding.
FIRST_EXACT_VERSION = (3, 3, 7)
_EXACT = tuple(map(int, mujoco.__version__.split(".")[:3])) >= FIRST_EXACT_VERSION


def lean_step(env: Any, action: np.ndarray, arm: LeanArm | None) -> Any:
    """`env.step`. For each tick that solves the scene three times: in the env, in the controller
    and in the tick itself. The controller needs only the tick's first half, so it gets that.
    """
    sim = env.sim
    model, data = sim.model._model, sim.data._data
    if not _EXACT or model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4:  # It has no halves.
        return env.step(action)
    begun = False

    def begin_tick() -> None:
        nonlocal begun
        if not begun:
            mujoco.mj_step1(model, data)
        begun = True

    def finish_tick() -> None:
        nonlocal begun
        begin_tick()
        mujoco.mj_step2(model, data)
        begun = False

    sim.forward, sim.step = begin_tick, finish_tick
    env._pre_action = arm.control if arm else env._pre_action
    try:
        return env.step(action)
    finally:
        del sim.forward, sim.step, env._pre_action
