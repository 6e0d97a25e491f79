"""A scripted expert. It reads the true state and keeps no memory, so it recovers from noise."""

from __future__ import annotations

import numpy as np

from oneiro.envs.tabletop.physics import CUBE_HALF, STEP_LENGTH, Physics

OPEN, CLOSED = -1.0, 1.0
CARRY_HEIGHT = 0.085
# Close to the goal the gripper slows down; under 1 keeps it from overshooting.
GAIN = 0.8


def expert_action(physics: Physics, goal: np.ndarray | None = None) -> np.ndarray:
    """`goal` is where the cube's centre is to lie; by default on the pad."""
    gripper, cube = physics.gripper, physics.cube
    goal = np.array([*physics.pad, CUBE_HALF]) if goal is None else goal
    to_cube, to_goal = cube[:2] - gripper[:2], goal[:2] - cube[:2]
    cube_gap, goal_gap = np.hypot(*to_cube), np.hypot(*to_goal)

    if goal_gap < 0.015 and cube[2] < goal[2] + 0.008:
        clear = physics.opening > 0.06
        return _move(np.zeros(2), 0.01 if clear else 0.0, OPEN)
    if {"left", "right"} <= physics.touching("cube"):
        height = min(CARRY_HEIGHT, goal[2] + 1.6 * max(0.0, goal_gap - 0.006))
        # Rise before setting off, to clear the vase.
        pace = np.clip(1 - (height - cube[2] - 0.015) / 0.04, 0, 1)
        return _move(to_goal, height - cube[2], CLOSED, pace)
    if cube_gap < 0.01 and gripper[2] < cube[2] + 0.008:
        return _move(to_cube, cube[2] - gripper[2], CLOSED)
    height = min(CARRY_HEIGHT, cube[2] + 2.5 * max(0.0, cube_gap - 0.01))
    return _move(to_cube, height - gripper[2], OPEN)


def _move(across: np.ndarray, up: float, grip: float, pace: float = 1.0) -> np.ndarray:
    horizontal = GAIN * across / STEP_LENGTH
    horizontal *= pace / max(1.0, np.abs(horizontal).max())
    vertical = np.clip(GAIN * up / STEP_LENGTH, -1, 1)
    return np.array([*horizontal, vertical, grip], np.float32)
