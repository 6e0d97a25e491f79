"""Playing the episodes that `eval` films, and writing their step records meanwhile."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation, Scene
from oneiro.core.monitor import Monitor
from oneiro.data.episode import Episode
from oneiro.data.steps.folder import RECORDS_FOLDER, unfinished_records
from oneiro.data.steps.recorder import Recorder
from oneiro.envs.real import RealEnv
from oneiro.rollout.actors import Player
from oneiro.rollout.loop import Transition
from oneiro.rollout.recording import play


@contextmanager
def live_records(out: Path | None, wanted: bool, monitor: Monitor) -> Iterator[Recorder | None]:
    """They lie beside `out`, which appears only once it is whole, until `keep_records`."""
    if out is None or not wanted:
        yield None
        return
    aside = unfinished_records(out)
    shutil.rmtree(aside, ignore_errors=True)
    recorder = Recorder(aside, "evaluated", monitor)
    try:
        yield recorder
    finally:  # After a failure they show what led to it, until the next attempt.
        if recorder.folder.exists() and not recorder.folder.numbers():
            shutil.rmtree(aside, ignore_errors=True)


def keep_records(recorder: Recorder | None, folder: Path) -> None:
    if recorder and recorder.folder.exists():
        recorder.folder.path.rename(folder / RECORDS_FOLDER)


def film(
    env: RealEnv, player: Player, scenes: Sequence[Scene], recorder: Recorder | None, label: str
) -> list[Episode]:
    """With every camera, since the report's world model may need any of them."""
    env.look_through(env.kind.spec.cameras)
    follow = partial(_recorded_steps, recorder, label, env, scenes) if recorder else None
    return play(env, scenes, player.actor(env, scenes), True, follow)


def _recorded_steps(
    recorder: Recorder,
    label: str,
    env: RealEnv,
    scenes: Sequence[Scene],
    first: Observation[np.ndarray],
    transitions: Iterator[Transition],
) -> Iterator[Transition]:
    """Passes on the chunks of a batch that is being filmed, and records each."""
    writers = []
    for row, scene in enumerate(scenes):
        writer = recorder.begin(
            env=env.kind.task(scene).name,
            label=f"{label}, scene {scene.number}",
            instruction=first.instructions[row],
            cameras=env.spec.cameras,
            fps=env.spec.fps,
            state_names=env.spec.state,
            action_names=env.spec.action.names,
        )
        state = None if first.state is None else first.state[row]
        writer.add("reset", frames=first.frames[[row]], state=state)
        writers.append(writer)
    channels = np.array(env.spec.cost_channels, str)
    recorded = [0] * len(scenes)
    try:
        began = time.monotonic()
        for transition in transitions:
            observation, actions, step = transition
            assert step.frames is not None
            assert step.states is not None
            seconds = time.monotonic() - began
            for position, row in enumerate(observation.rows):
                # A row that ended inside the chunk has been padded.
                ran, recorded[row] = env.lengths[row] - recorded[row], env.lengths[row]
                success = bool(step.success[position].any())
                at_limit = recorded[row] >= env.kind.horizon(scenes[row])
                writers[row].add(
                    "chunk",
                    frames=step.frames[position, :ran],
                    state=step.states[position, ran - 1],
                    actions=actions[position, :ran],
                    success=success,
                    truncated=at_limit and not success,
                    violations=channels[(step.costs[position] > 0).any(axis=0)].tolist(),
                    seconds=seconds,
                )
                if step.done[position]:
                    writers[row].finish("success" if success else "failure")
            yield transition
            began = time.monotonic()
    except OneiroError as error:
        for writer in writers:
            writer.finish("lost", str(error))
        raise
    finally:
        for writer in writers:
            writer.finish("cancelled")
