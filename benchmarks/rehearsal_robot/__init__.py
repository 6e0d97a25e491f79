"""A LeRobot plug-in: the rehearsal's table as a robot, and a teleoperator for it.

It also does what the person at a robot does while `lerobot` runs: it lays out each scene, ends an
episode soon after it succeeds, and gives its outcome.
"""

from __future__ import annotations

import io
import json
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from lerobot.configs import parser
from lerobot.robots import Robot, RobotConfig, sim_robot
from lerobot.rollout.strategies import core, episodic
from lerobot.teleoperators import Teleoperator, TeleoperatorConfig
from lerobot.utils import cycle_timer, robot_utils
from rehearsal_table import TASK_NAMES, Table, demonstration

from oneiro.core.interfaces import Scene
from oneiro.envs.tabletop.spec import ARM_SPEC

JOINTS = dict.fromkeys(ARM_SPEC.action.names, float)
PROMPT = re.compile(r"(Episode|Scene (?P<trial>\d+)).*?'(?P<instruction>.*?)'.*Enter starts")


class Device:
    """What LeRobot asks of any hardware, and a simulator has no use for."""

    action_features = JOINTS
    is_calibrated = True
    is_connected = False

    def connect(self, calibrate: bool = True) -> None:
        self.is_connected = True

    def disconnect(self) -> None:
        self.is_connected = False

    def calibrate(self) -> None:
        pass

    def configure(self) -> None:
        pass


class Person(io.TextIOBase):
    """Reads what Oneiro's strategy prints, and answers at the keyboard."""

    def __init__(self, lay_out: Callable[[str, int | None], None]) -> None:
        self._lay_out = lay_out
        keys, self._keyboard = os.pipe()
        os.dup2(keys, 0)

    def write(self, text: str) -> int:
        if asked := PROMPT.match(text):
            trial = asked["trial"] and int(asked["trial"])
            self._lay_out(asked["instruction"], trial)
        if asked or "Enter disconnects" in text:
            os.write(self._keyboard, b"\n")
        elif text.startswith("Stopped."):  # Its time ran out.
            os.write(self._keyboard, b"s" if TabletopArm.table.succeeded_at is not None else b"f")
        return sys.stderr.write(text)

    def judge(self, success: bool) -> None:
        os.write(self._keyboard, b"s" if success else b"f")


@RobotConfig.register_subclass("tabletop_arm")
@dataclass(kw_only=True)
class TabletopArmConfig(RobotConfig):
    seed: int = 0
    """Of the scenes. Those of trials have the next one."""
    notes: Path = Path("notes.jsonl")
    """The person's own record: a line for each episode."""


class TabletopArm(Device, Robot):
    config_class, name = TabletopArmConfig, "tabletop_arm"
    cameras = dict.fromkeys(ARM_SPEC.cameras, (ARM_SPEC.height, ARM_SPEC.width, 3))
    observation_features = JOINTS | cameras
    descriptor = SimpleNamespace(fps=ARM_SPEC.fps)
    table = Table(Scene(0, 0), "pad")
    """On the class, so that the teleoperator sees it too."""

    def __init__(self, config: TabletopArmConfig) -> None:
        super().__init__(config)
        self.config, self.episode_ended = config, True
        self._person = sys.stdout = Person(self._obey)

    def start_episode(self) -> None:
        """LeRobot's own strategies call this, in place of a prompt."""
        self._obey(parser.parse_arg("dataset.single_task"), None)

    def _obey(self, instruction: str, trial: int | None) -> None:
        notes, seed = self.config.notes, self.config.seed
        played = len(notes.read_text().splitlines()) if notes.exists() else 0
        scene = Scene(seed, played) if trial is None else Scene(seed + 1, trial)
        TabletopArm.table, self.episode_ended = Table(scene, TASK_NAMES[instruction]), False

    def get_observation(self) -> dict[str, Any]:
        pictures = {camera: self.table.render(camera) for camera in self.cameras}
        return dict(zip(JOINTS, self.table.state().tolist(), strict=True)) | pictures

    def send_action(self, action: dict[str, Any]) -> dict[str, Any]:
        if not self.episode_ended:
            self.table.move(np.array([float(action[name]) for name in JOINTS]))
            self.episode_ended = self.table.is_over
            if self.episode_ended:
                self._person.judge(self.table.succeeded_at is not None)
                with self.config.notes.open("a") as notes:
                    print(json.dumps({"succeeded_at": self.table.succeeded_at}), file=notes)
        return action


@TeleoperatorConfig.register_subclass("tabletop_leader")
@dataclass(kw_only=True)
class TabletopLeaderConfig(TeleoperatorConfig):
    pass


class TabletopLeader(Device, Teleoperator):
    config_class, name = TabletopLeaderConfig, "tabletop_leader"
    feedback_features: dict[str, type] = {}  # noqa: RUF012

    def get_action(self) -> dict[str, float]:
        table = TabletopArm.table
        if table.steps == 0:
            self._targets = demonstration(table.scene, table.task)
        return dict(zip(JOINTS, self._targets[table.steps].tolist(), strict=True))

    def send_feedback(self, feedback: dict[str, Any]) -> None:
        pass


# LeRobot lets only this class start and end episodes. In all else the arm is hardware to it.
sim_robot.SimRobot = TabletopArm
# The table moves in lockstep with the commands, so there is no reason to wait for the clock.
for module in (cycle_timer, robot_utils, core, episodic):
    module.precise_sleep = lambda seconds: None
