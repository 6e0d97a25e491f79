"""A stand-in for the person at the robot. It knows only the commands that `improve` prints."""

import json
import shutil
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path

from scenes import SPEC, dot_episode, relabel, write_dataset

from oneiro.core.interfaces import Scene
from oneiro.data import layout
from oneiro.envs.real import RealEnv
from oneiro.envs.registry import find_env
from oneiro.rollout.actors import open_player
from oneiro.rollout.recording import play


def flags_of(command):
    pairs = (word.removeprefix("--").partition("=") for word in command[1:])
    return {name: json.loads(value) if value[0] == '"' else value for name, _, value in pairs}


class Person:
    """Hands over datasets with no success column and no trace of a simulator, and outcomes."""

    spec = SPEC

    def __init__(self):
        self.held, self.played = defaultdict(list), 0

    def episodes(self, policy, task, count, scene):
        """In the dot scene only an exported policy succeeds."""
        made = []
        for number in range(self.played, self.played + count):
            episode = dot_episode(number, 12, success_at=8 if "exported" in policy else None)
            made.append(replace(episode, instruction=task, states=episode.states + number))
        return made

    def record(self, takes):
        for take in takes:
            flags = flags_of(take["command"])
            root, count = Path(flags["dataset.root"]), int(flags["dataset.num_episodes"])
            assert ("resume" in flags) == bool(self.held[root])
            task = flags["dataset.single_task"]
            self.held[root] += self.episodes(flags["policy.path"], task, count, take["scene"])
            self.played += count
        for root in {Path(take["dataset"]) for take in takes}:
            self.hand_over(root, self.held[root])

    def hand_over(self, root, episodes):
        shutil.rmtree(root, ignore_errors=True)
        bare = [replace(e, scene=None, violations=e.violations[:, :0]) for e in episodes]
        relabel(write_dataset(root, bare, spec=replace(self.spec, cost_channels=())))
        (root / layout.ORIGIN).unlink()
        return root

    def label(self, commands):
        for root in (Path(command[2]) for command in commands):
            lines = (f"{n},{int(e.succeeded)}\n" for n, e in enumerate(self.held[root]))
            (root / layout.FLAGS).write_text("episode,success\n" + "".join(lines))

    def obey(self, oneiro, waiting):
        self.record(waiting["record"])
        for command in waiting["label"]:
            oneiro(*command[1:]) if "--all-success" in command else self.label([command])


class TabletopPerson(Person):
    def __init__(self):
        super().__init__()
        self._kind = find_env("tabletop")
        self._player = cache(lambda policy: open_player(policy, self._kind, "cpu"))
        self.spec = replace(self._kind.spec, cameras=("front",))

    def episodes(self, policy, task, count, scene):
        numbers = range(self.played, self.played + count)
        scenes = [Scene(1, n) for n in numbers] if scene is None else [Scene(2, scene)]
        player = self._player(policy)
        with closing(RealEnv(self._kind, self.spec.cameras, 1)) as env:
            return play(env, scenes, player.actor(env, scenes), True)
