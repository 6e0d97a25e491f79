"""Comparing a new policy's actions with the old one's on recorded frames, before it runs."""

from __future__ import annotations

from typing import Any

import numpy as np

from oneiro.backend.device import release_memory
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation, Scene
from oneiro.core.spec import Spec
from oneiro.data.corpus import Corpus
from oneiro.evaluation.comparison.actions import action_change
from oneiro.pipeline.robot.settings import Robot
from oneiro.pipeline.stage import RoundState
from oneiro.policies.acting import episode_actor
from oneiro.policies.frozen import open_frozen

FRAMES, FRAMES_PER_CALL = 32, 4


def require_small_change(state: RoundState[Any], robot: Robot) -> None:
    spec, most = state.plan.env.spec, robot.recording.largest_change
    assert most is not None
    rollouts = Corpus(state.recorded_datasets[-1:], spec.cameras, bool(spec.state))
    seen = _recorded_frames(rollouts, spec)
    old = _actions(state, str(state.kept_policy), seen)
    new = _actions(state, str(state.newest_policy), seen)
    if robot.is_limited:  # What the limits take away from the old policy is no danger.
        old = robot.limits.applied(spec, old, seen.state, None)
    change = action_change(old, new, spec.action, robot.limits)
    if change.bounds > most:
        weights = "lower residual.train.prior and raise residual.train.penalty"
        gentler = weights if robot.is_limited else "train less"
        raise OneiroError(
            f"{change}, and the limit is {most * change.unit:.3g}. It may have learned a fault of "
            f"the world model, so {state.newest_policy} is not offered for the robot. Every "
            f"recording is kept. To train again, move {state.folder.train.path} away, {gentler} "
            f"in the recipe, and pass --resume. To run it all the same, raise "
            f"robot.largest_change above {change.bounds:.2f}."
        )
    state.monitor.info(f"{change}, of the {most * change.unit:.3g} allowed. The rest change less.")


def _recorded_frames(corpus: Corpus, spec: Spec) -> Observation[np.ndarray]:
    """From all over the episodes, and from all stages of them."""
    numbers = np.linspace(0, len(corpus) - 1, FRAMES).astype(int).tolist()
    progress = np.random.default_rng(0).permutation(FRAMES) / FRAMES
    steps: dict[int, list[int]] = {number: [] for number in numbers}
    for number, share in zip(numbers, progress, strict=True):
        steps[number].append(int(share * corpus.entries[number].length))
    frames, states, instructions = [], [], []
    for chosen, episode in zip(steps.values(), corpus.stream(steps, steps=steps), strict=True):
        # Only the chosen frames were decoded, each once and in order.
        frames += list(episode.frames[np.unique(chosen, return_inverse=True)[1]])
        states += list(episode.states[chosen])
        instructions += [episode.instruction] * len(chosen)
    state = np.stack(states) if spec.state else None
    return Observation(np.arange(FRAMES), np.stack(frames), state, tuple(instructions))


def _actions(state: RoundState[Any], name: str, seen: Observation[np.ndarray]) -> np.ndarray:
    """[FRAMES, K, D]. Each frame begins an episode, whose noise is the same for both policies."""
    plan = state.plan
    release_memory()
    frozen = open_frozen(name, plan.settings.vla, plan.env.spec)
    policy, chunks = frozen.load(plan.acting_device(state.device)), []
    for rows in np.split(seen.rows, FRAMES // FRAMES_PER_CALL):
        poses = None if seen.state is None else seen.state[rows]
        instructions = tuple(seen.instructions[row] for row in rows)
        part = Observation(np.arange(len(rows)), seen.frames[rows], poses, instructions)
        act = episode_actor(policy, [Scene(0, int(row)) for row in rows], frozen.chunk)
        chunks.append(np.asarray(act(part.narrowed(plan.env.spec, policy.spec))))
    return np.concatenate(chunks)
