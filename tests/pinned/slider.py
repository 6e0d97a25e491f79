"""The env of the stored files, `slider:make`. A square must cross to the right, below a wall."""

import gymnasium
import numpy as np

SIDE, SPEED, GOAL, WALL = 32, 0.15, 0.5, 0.4


class Slider(gymnasium.Env):
    def __init__(self):
        self.metadata = {"render_fps": 10, "max_episode_steps": 16, "action_names": ["dx", "dy"]}
        self.action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform((-0.9, -0.4), (-0.1, 0.3))
        return self.observe(), {"instruction": "slide to the right"}

    def step(self, action):
        self.position = np.clip(self.position + SPEED * np.clip(action, -1, 1), -1, 1)
        success = bool(self.position[0] > GOAL)
        info = {"success": success, "cost": {"wall": float(self.position[1] > WALL)}}
        return self.observe(), float(success), False, False, info

    def observe(self):
        frame = np.full((SIDE, SIDE, 3), 40, np.uint8)
        x, y = np.int32((self.position + 1) * 12)
        frame[y : y + 8, x : x + 8] = (255, 160, 0)
        return {"top": frame, "position": np.float32(self.position)}

    def expert_action(self):
        return np.array([0.65, 0.0])


def make():
    return Slider()
