"""Step records of the episodes that `eval` films, written while it plays them."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation, Scene
from oneiro.core.monitor import Monitor
from oneiro.data.steps.episode import EpisodeWriter
from oneiro.data.steps.folder import RECORDS_FOLDER, unfinished_records
from oneiro.data.steps.recorder import Recorder
from oneiro.envs.real import RealEnv
from oneiro.rollout.loop import Transition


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


def recorded_steps(
    recorder: Recorder,
    role: str,
    env: RealEnv,
    scenes: Sequence[Scene],
    first: Observation[np.ndarray],
    transitions: Iterator[Transition],
) -> Iterator[Transition]:
    """Passes on the chunks of a batch that is being filmed, and records each."""
    writers = [_begin(recorder, role, env, scene, first, row) for row, scene in enumerate(scenes)]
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


def _begin(
    recorder: Recorder,
    role: str,
    env: RealEnv,
    scene: Scene,
    first: Observation[np.ndarray],
    row: int,
) -> EpisodeWriter:
    writer = recorder.begin(
        env=env.kind.task(scene).name,
        label=f"{role}, scene {scene.number}",
        instruction=first.instructions[row],
        cameras=env.spec.cameras,
        fps=env.spec.fps,
        state_names=env.spec.state,
        action_names=env.spec.action.names,
    )
    state = None if first.state is None else first.state[row]
    writer.add("reset", frames=first.frames[[row]], state=state)
    return writer
