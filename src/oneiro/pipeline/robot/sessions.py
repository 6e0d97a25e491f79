"""Real episodes from a person at the robot, who runs Oneiro's own strategy in `lerobot-rollout`."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from oneiro.core.files import remove, write_bytes
from oneiro.data.dataset import Dataset
from oneiro.evaluation.rounds import RecordingRequest
from oneiro.pipeline.residual.plan import ResidualRunPlan
from oneiro.pipeline.robot.commands import session_command, session_script
from oneiro.pipeline.robot.source import OperatorSource, State, task_shares
from oneiro.robot.session import PLAYER, Session


class SessionSource(OperatorSource):
    """For the residual method. One command plays all that is asked for, and takes the outcomes."""

    gives_outcomes = True

    def _write_script(
        self, state: State, requests: Sequence[RecordingRequest]
    ) -> list[RecordingRequest]:
        plan, run = state.plan, state.run
        if not requests:
            remove(run.script)
            remove(run.session)
            return []
        command = session_command(self._recording, plan.env.spec.fps, run.session, plan.base)
        self._session(state, is_trials=requests[0].role != PLAYER).save(run.session)
        write_bytes(run.script, session_script(command).encode())
        return [replace(request, command=command) for request in requests]

    def _session(self, state: State, is_trials: bool) -> Session:
        plan: ResidualRunPlan = state.plan
        recordings = state.run.recordings_of(state.number)
        demonstrations = Dataset(plan.settings.datasets[0])

        def relative(path: Path | str) -> str:
            """So that the run's folder may be copied to the robot's computer."""
            return os.path.relpath(Path(path).resolve(), state.run.session.resolve())

        assert self._recording.episode_seconds is not None
        assert plan.base is not None
        session = Session(
            spec=plan.seen, base=plan.base, chunk=plan.chunk, limits=self._robot.limits,
            camera_sizes=demonstrations.camera_sizes, robot_type=demonstrations.info.robot_type,
            max_steps=math.ceil(self._recording.episode_seconds * plan.env.spec.fps),
        )  # fmt: skip
        if is_trials:
            return replace(
                session, residual=relative(state.newest_policy), seed=state.seed("eval"),
                datasets={role: relative(root) for role, root in recordings.trials.items()},
                schedule=self._schedule(state),
            )  # fmt: skip
        residual = plan.latest_residual(state.run, state.number)
        return replace(
            session, residual=relative(residual) if residual else None, seed=state.seed("collect"),
            exploration=plan.settings.residual.exploration_with(residual),
            datasets={PLAYER: relative(recordings.rollouts)},
            shares=task_shares(state.episodes, self._recording.tasks),
        )  # fmt: skip
