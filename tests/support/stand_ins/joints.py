"""A user's envs whose two joints go straight to their targets. Importing it registers some."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box

TARGETS = {"action_kinds": ["absolute"] * 2, "action_names": ["lift", "elbow"]}
TARGETS["state_names"] = TARGETS["action_names"]


class Joints(gymnasium.Env):
    metadata = {"render_fps": 10, "render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, low=-1, high=1, start=0.5, goal_step=99, render_mode=None, **metadata):
        self.action_space, self.render_mode = Box(low, high, (2,)), render_mode
        self.start, self.goal_step = start, goal_step
        self.metadata = self.metadata | metadata

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.pose, self.steps = np.float32(self.start * self.np_random.uniform(1, 1.1, 2)), 0
        return self.pose, {}

    def step(self, action):
        self.pose, self.steps = action, self.steps + 1
        return self.pose, self.steps / 8, False, False, {"success": self.steps == self.goal_step}

    def render(self):
        return np.full((16, 16, 3), self.steps, np.uint8) if self.render_mode else None

    def expert_action(self):
        return self.pose + 0.05 * np.sin(self.steps / 2 + np.arange(2))


def make(**arguments):
    return Joints(render_mode="rgb_array", max_episode_steps=12, **arguments)


def overreaching():
    """It declares -1 to 1, and takes more."""
    return make(start=1.5, **TARGETS)


def pixels():
    return make(low=0, high=512, start=400)


def vector():
    return gymnasium.vector.SyncVectorEnv([make] * 2)


gymnasium.register("joints/Joints-v0", Joints, max_episode_steps=6)
gymnasium.register("Bare-v1", Joints, max_episode_steps=5)
