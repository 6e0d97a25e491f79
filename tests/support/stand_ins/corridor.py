"""A user's env, which environment variables can give faults. It imports only NumPy.

A hand walks right. Success is to have the gripper closed at the far wall, which odd seeds put out
of reach. Walking left falls off the edge.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from oneiro.core.interfaces import Scene
from oneiro.envs.scenes import simulator_seed


class Corridor:
    def __init__(self):
        self.metadata = {
            "render_fps": 10,
            "max_episode_steps": 12,
            "action_names": ["dx", "grip"],
            "action_kinds": ["delta", "absolute"],
        }
        self.action_space = SimpleNamespace(low=-np.ones(2), high=np.ones(2), dtype=np.float32)
        self.fault = os.environ.get("CORRIDOR_FAULT", "")

    def reset(self, seed):
        self.seed, self.place, self.steps = seed, 0.0, 0
        if self.fault == "exits once, unseeded":
            self.place = os.getpid() / 2**22  # Any finer, and fp32 would round two pids alike.
        return {"hand": {"place": np.float32([self.place])}}, {"instruction": "hold the wall"}

    def step(self, action):
        self.steps += 1
        if (self.seed, self.steps) == (simulator_seed(Scene(0, 3)), 3):
            self.misbehave()
        if self.fault == "slow":
            time.sleep(0.05)
        self.place += float(action[0]) * (self.fault != "stuck")
        closed = action[1] < 0 if self.fault == "flipped gripper" else action[1] > 0
        info = {"cost": {"bump": self.place > 6}}
        if self.fault != "no verdict":
            info["is_success"] = closed and self.place >= (99 if self.seed % 2 else 4)
        return {"hand": {"place": np.float32([self.place])}}, 0.0, self.place < -2, False, info

    def render(self):
        if log := os.environ.get("CORRIDOR_RENDERS"):
            with open(log, "a") as file:
                file.write(".")
        frame = np.full((16, 16, 3), 90, np.uint8)
        frame[:6, :9] = 250, 60, 20
        frame[12:, int(np.clip(self.place, 0, 15))] = 255
        changed = {"dark": frame * 0.7, "upside down": frame[::-1]}
        return changed.get(self.fault, frame).astype(np.uint8)

    def expert_action(self):
        return [1, 1 if self.place >= 2 else -1]

    def misbehave(self):
        print("the wall has gone", file=sys.stderr)
        if "once" in self.fault:
            if (mark := Path(os.environ["CORRIDOR_MARK"])).exists():
                return
            mark.touch()
        if self.fault.startswith("exits"):
            os._exit(3)
        if self.fault == "crashes":
            os.kill(os.getpid(), signal.SIGSEGV)
        if self.fault == "raises":
            raise RuntimeError("no floor")
        if self.fault == "stalls":
            helper = subprocess.Popen(["sleep", "600"])
            Path(os.environ["CORRIDOR_MARK"]).write_text(f"{os.getpid()} {helper.pid}\n")
            ctypes.PyDLL(None).sleep(600)  # In native code that holds the interpreter's lock.


def make():
    return Corridor()


def wrapped():
    """With Gymnasium's own base class and time limit, two cameras and no state."""
    import gymnasium

    class Seen(gymnasium.Env):
        action_space = gymnasium.spaces.Box(-2, 2, (2,))

        def reset(self, seed=None, options=None):
            self.inner = Corridor()
            self.inner.reset(seed)
            return self.look(), {}

        def step(self, action):
            _, reward, fell, _, info = self.inner.step(action)
            return self.look(), reward, fell, False, {"success": info["is_success"]}

        def look(self):
            frame = self.inner.render()
            return {"pixels": {"top": frame, "side": frame // 2}, "task": "hold on"}

        def expert_action(self):
            return self.inner.expert_action()

    return gymnasium.wrappers.TimeLimit(Seen(), 7)


def blind():
    env = Corridor()
    env.render = lambda: None
    return env
