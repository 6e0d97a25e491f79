"""The rehearsal's user and their robot. Only this file records in the simulator.

What it hands over is what a real arm gives: a LeRobot dataset with no success column, no scene
numbers and no word on what its actions are, and a file of outcomes.
"""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from oneiro.core.files import read_json, staged_folder, write_json
from oneiro.core.interfaces import Scene
from oneiro.data import layout
from oneiro.data.dataset import Dataset, is_dataset
from oneiro.data.episode import Episode
from oneiro.data.writer import DatasetWriter
from oneiro.envs.real import RealEnv
from oneiro.envs.registry import find_env
from oneiro.envs.tabletop.spec import ARM_MAX_STEPS, ARM_SPEC, ARM_TASKS
from oneiro.rollout.actors import EXPERT, open_player
from oneiro.rollout.scene_episodes import play_families
from oneiro.rollout.settings import CollectSettings

ENV = "tabletop/arm"
# A teleoperator's hand is off by about 1.8 cm, and 0.8 cm in height, anew every 8 steps.
UNSTEADY_HAND = (0.1, 0.165, 0.135, 0.0)
# A person stops the recording within this many steps of seeing that the task is done.
REACTION_STEPS = 10
EPISODES_PER_FILE, TRIES_AT_ONCE = 32, 16
ORIGIN = layout.Origin("arm", ARM_SPEC, ARM_MAX_STEPS, {})


@dataclass(frozen=True)
class Robot:
    private: Path
    """Where recordings lie with their true outcomes. Oneiro is never pointed there."""
    workers: int

    def demonstrate(self, root: Path, episodes: int, seed: int) -> None:
        """One task after the other. A failed try is recorded again, so all are successes."""
        if is_dataset(root):
            return
        kept: list[Episode] = []
        firsts = count(step=TRIES_AT_ONCE)
        for done, task in enumerate(ARM_TASKS.values(), start=1):
            while len(kept) < (wanted := episodes * done // len(ARM_TASKS)):
                first = next(firsts)
                scenes = [Scene(seed, first + offset) for offset in range(TRIES_AT_ONCE)]
                tries = self._play(EXPERT, task, scenes, UNSTEADY_HAND)
                kept = [*kept, *(episode for episode in tries if episode.succeeded)][:wanted]
        self._hand_over(self._store(kept, root, afresh=True), root, outcomes=False)

    def run(self, root: Path, policy: str, tasks: Sequence[str], seed: int) -> None:
        """Add an episode for each instruction. Episode n is in scene n."""
        first = len(Dataset(root)) if is_dataset(root) else 0
        played: dict[int, Episode] = {}
        for task in dict.fromkeys(tasks):
            numbers = [number for number, own in enumerate(tasks, first) if own == task]
            scenes = [Scene(seed, number) for number in numbers]
            episodes = self._play(policy, task, scenes, (0.0,))
            played |= zip(numbers, episodes, strict=True)
        own = self._private(root)
        stored = len(Dataset(own)) if is_dataset(own) else 0  # More than `first` after a kill.
        fresh = [played[number] for number in sorted(played) if number >= stored]
        self._hand_over(self._store(fresh, root), root, outcomes=True)

    def _play(
        self, policy: str, task: str, scenes: list[Scene], noise: tuple[float, ...]
    ) -> list[Episode]:
        kind = find_env(next(f"{ENV}/{name}" for name, text in ARM_TASKS.items() if text == task))
        player, settings = open_player(policy, kind, "cpu"), CollectSettings(policy="", noise=noise)
        with closing(RealEnv(kind, workers=min(self.workers, len(scenes)))) as env:
            families = play_families(env, player, scenes, settings, len(scenes))
        return [_stopped(episode) for (episode,) in families]

    def _private(self, root: Path) -> Path:
        return self.private / "-".join(root.parts[-2:])

    def _store(self, episodes: list[Episode], root: Path, afresh: bool = False) -> Path:
        own = self._private(root)
        with closing(DatasetWriter(own, ORIGIN, False, self.workers, afresh)) as writer:
            for first in range(0, len(episodes), EPISODES_PER_FILE):
                writer.append(episodes[first : first + EPISODES_PER_FILE])
        return own

    def _hand_over(self, own: Path, root: Path, outcomes: bool) -> None:
        with staged_folder(root) as folder:
            shutil.copytree(own, folder, dirs_exist_ok=True)
            (folder / layout.ORIGIN).unlink()
            info = read_json(folder / layout.INFO)
            del info["features"][layout.SUCCESS]
            write_json(folder / layout.INFO, info)
            for path in folder.glob("data/*/*.parquet"):
                pq.write_table(pq.read_table(path).drop_columns(layout.SUCCESS), path)
            if outcomes:
                dataset = Dataset(own)
                found = enumerate(dataset.stream(range(len(dataset)), ()))
                lines = (f"{number},{'yes' if e.succeeded else 'no'}\n" for number, e in found)
                (folder / layout.FLAGS).write_text("".join(lines))


def _stopped(episode: Episode) -> Episode:
    assert episode.scene is not None
    late = np.random.default_rng(episode.scene).integers(REACTION_STEPS + 1)
    end = 1 + late + episode.success.argmax() if episode.succeeded else len(episode)
    rows = "frames", "states", "actions", "success", "violations"
    return replace(episode, scene=None, **{name: getattr(episode, name)[:end] for name in rows})
