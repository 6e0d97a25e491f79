"""Plug-in policies that hold two joints where they are."""

import os
from pathlib import Path

import torch


class Holder(torch.nn.Module):
    state_size, action_size, chunk, exploration = 2, 2, 4, 0.1

    def __init__(self, robot):
        super().__init__()
        self.cameras, self.offset = robot.cameras, torch.nn.Parameter(torch.zeros(2))

    def act(self, observation, noise):
        return (observation.state + self.offset)[:, None].repeat(1, self.chunk, 1)

    def sample(self, observation, steps, noise):
        raise NotImplementedError

    def log_prob(self, trace):
        raise NotImplementedError

    def save(self, folder):
        raise NotImplementedError


class Listener(Holder):
    def act(self, observation, noise):
        Path(os.environ["HOLDER_HEARD"]).write_text(observation.instructions[0])
        return super().act(observation, noise)


def deaf(folder, robot):
    return Holder(robot)


def listening(folder, robot):
    return Listener(robot)
