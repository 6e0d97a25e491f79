"""Playing episodes in a world and keeping what it imagined."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from oneiro.core.interfaces import Observation
from oneiro.episodes.episode import Episode
from oneiro.episodes.starts import StartBatch
from oneiro.rollout.loop import Actor
from oneiro.world.config import VIOLATION_THRESHOLD, SuccessRule
from oneiro.world.env import lasting_success
from oneiro.world.imagination import Imagination


@dataclass(frozen=True)
class Takes:
    """What to play: `group_size` consecutive rows from each start."""

    starts: StartBatch
    group_size: int
    act: Actor
    lengths: np.ndarray
    """[rows] the steps after which each row ends at the latest"""


def dream(imagination: Imagination, takes: Takes, seed: int, record: bool) -> list[Episode]:
    """One episode for each row. It goes on for a chunk after its success, to show it lasting.

    Unless `record` is set, an episode's frames are left empty.
    """
    device, size = imagination.world.device, takes.group_size
    rule = imagination.world.config.success
    imagination.begin(takes.starts, size, seed)
    instructions = np.repeat(takes.starts.instructions, size).tolist()
    first = np.repeat(takes.starts.frames[:, -1:], size, axis=0)
    frames = [[frame] for frame in first]
    actions: list[list[np.ndarray]] = [[] for _ in first]
    success: list[list[np.ndarray]] = [[] for _ in first]
    violations: list[list[np.ndarray]] = [[] for _ in first]
    latest, taken = torch.as_tensor(first[:, 0], device=device), 0
    state, spec = imagination.first_state, imagination.world.config.spec
    while len(rows := imagination.rows):
        texts = tuple(instructions[row] for row in rows)
        seen = Observation(rows, latest, state if spec.state else None, texts)
        chunk = torch.as_tensor(takes.act(seen), device=device)
        probabilities, pictures, costs, state = imagination.advance(
            chunk, chunk.shape[1] if record else 1
        )
        settled = np.array([taken and lasted(np.concatenate(success[row]), rule) for row in rows])
        played, flags = chunk.cpu().numpy(), (probabilities > rule.threshold).cpu().numpy()
        violated = (costs > VIOLATION_THRESHOLD).cpu().numpy()
        video = pictures.cpu().numpy() if record else None
        for position, row in enumerate(rows):
            actions[row].append(played[position])
            success[row].append(flags[position])
            violations[row].append(violated[position])
            if video is not None:
                frames[row].append(video[position])
        taken += chunk.shape[1]
        live = np.flatnonzero(np.logical_not(settled) & (taken < takes.lengths[rows]))
        imagination.keep(live)
        latest, state = pictures[torch.as_tensor(live), -1], state[torch.as_tensor(live)]

    episodes = []
    for instruction, *parts in zip(instructions, frames, actions, success, violations, strict=True):
        clip, played, flags, violated = map(np.concatenate, parts)
        states = np.zeros((len(played), 0), np.float32)
        episodes.append(Episode(instruction, clip[:-1], states, played, flags, violated))
    return episodes


def lasted(flags: np.ndarray, rule: SuccessRule) -> bool:
    """Whether [T] success flags hold a success that counts."""
    passed = torch.as_tensor(flags)[None].float()
    return len(flags) >= rule.frames and bool(lasting_success(passed, rule).any())
