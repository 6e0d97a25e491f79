"""Runs in lerobot's interpreter: `lerobot-rollout`, with a toy arm and a person at its keyboard.

It answers each line of JSON, a command and what is to happen, with one that says what did.
"""

import contextlib
import io
import json
import os
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
from lerobot.datasets import LeRobotDataset
from lerobot.robots import Robot, RobotConfig
from lerobot.scripts import lerobot_rollout
from lerobot.utils import robot_utils


class Person(io.StringIO):
    """`keys` has an entry for each episode: what is pressed after `steps`, and then when asked."""

    def __init__(self, keys=(), steps=8, fault=None):
        super().__init__()
        self.keys, self.steps, self.fault = list(keys), steps, fault
        self.pressing, self.sent, self.between, self.running = "", [], [], False
        reading, self.keyboard = os.pipe()
        os.dup2(reading, 0)
        os.close(reading)

    def press(self, key):
        os.write(self.keyboard, key.encode())

    def write(self, text):
        if "Enter starts" in text:
            self.press("\n" if self.keys else "q")
        elif text.startswith("Running"):
            self.pressing, self.running = self.keys.pop(0), True
            self.sent.append([])
        elif text.startswith("Stopped."):
            self.press(self.pressing[-1])
        elif text.startswith("Halted."):
            self.press("q")
        elif "Enter disconnects" in text:
            self.press("\n")
        if text.startswith(("Keep clear", "Saving", "Stopped")):
            self.running = False
        return super().write(text)

    def is_due(self, fault):
        """Faults strike in the last episode."""
        return self.fault == fault and self.running and not self.keys and len(self.sent[-1]) == 5


@RobotConfig.register_subclass("toy_arm")
@dataclass
class ToyArmConfig(RobotConfig):
    joints: str = "x.pos y.pos"
    camera: str = "front"
    side: int = 32
    start: float = 0.0


class ToyArm(Robot):
    config_class, name = ToyArmConfig, "toy_arm"
    is_connected = is_calibrated = True

    def __init__(self, config):
        super().__init__(config)
        self.config, self.pose = config, dict.fromkeys(config.joints.split(), config.start)
        self.generator = np.random.default_rng(time.time_ns())

    @property
    def action_features(self):
        return dict.fromkeys(self.pose, float)

    @property
    def observation_features(self):
        return self.action_features | {self.config.camera: (self.config.side, self.config.side, 3)}

    def get_observation(self):
        picture = np.zeros((self.config.side, self.config.side, 3), np.uint8)
        picture[:, int(np.clip(16 + self.pose.get("x.pos", 0), 0, 15))] = 255
        # As a real sensor's noise does, it keeps episodes from being copies of each other.
        seen = {name: value + self.generator.normal(0, 1e-3) for name, value in self.pose.items()}
        if person.is_due("late"):
            time.sleep(1.1)
        if person.is_due("nan"):
            seen["y.pos"] = float("nan")
        if person.is_due("interrupt"):
            signal.raise_signal(signal.SIGINT)
        return seen if person.is_due("camera") else seen | {self.config.camera: picture}

    def send_action(self, action):
        if person.is_due("connection"):
            raise ConnectionError("no status packet")
        self.pose = {name: (action[name] + value) / 2 for name, value in self.pose.items()}
        targets = [action["x.pos"], action["y.pos"]]
        if not person.running:
            person.between.append(targets)
            if len(person.between) == person.steps and person.fault == "interrupt":
                signal.raise_signal(signal.SIGINT)
            if len(person.between) == person.steps and person.fault == "halt":
                person.press(" ")
            return action
        person.sent[-1].append(targets)
        if len(person.sent[-1]) == person.steps and person.pressing[0] != "-":
            person.press(person.pressing[0])
        return action

    def connect(self, calibrate=True):
        pass

    calibrate = configure = disconnect = connect


def failing_to_save(fault):
    """While it encodes, while its files are moved into the dataset, or before its label."""
    full, replace = OSError("the disk is full"), Path.replace

    def move(path, target):
        if ".ready" in str(path) and path.name == "info.json":
            raise full
        return replace(path, target)

    return {
        "encode": mock.patch.object(LeRobotDataset, "save_episode", side_effect=full),
        "move": mock.patch.object(Path, "replace", move),
        "label": mock.patch("oneiro.data.label_file.LabelFile.save", side_effect=full),
    }.get(fault, contextlib.nullcontext())


def rollout(command, **happening):
    global person
    person, sys.argv, code = Person(**happening), command, 0
    with contextlib.redirect_stdout(person), failing_to_save(person.fault):
        try:
            lerobot_rollout.main()
        except SystemExit as stop:
            code = stop.code
    os.close(person.keyboard)
    return {"code": code, "said": person.getvalue(), "sent": person.sent, "between": person.between}


def read(root):
    dataset = LeRobotDataset("local/episodes", root=root, video_backend="pyav")
    last = dataset[len(dataset) - 1]
    return [dataset.num_episodes, len(dataset), list(last["observation.images.front"].shape)]


if __name__ == "__main__":
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    robot_utils.precise_sleep = sys.modules["lerobot.rollout.strategies.core"].precise_sleep = float
    for line in requests:
        name, arguments = json.loads(line)
        try:
            answer = {"result": {"rollout": rollout, "read": read}[name](**arguments)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)
