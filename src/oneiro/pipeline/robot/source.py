"""Real episodes from an operator: a person who records and labels them at the robot."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.files import (
    fingerprint,
    read_document,
    remove,
    staged_folder,
    write_bytes,
    write_document,
    write_json,
)
from oneiro.data import layout
from oneiro.data.instructions import task_key
from oneiro.evaluation.comparison.datasets import compare_datasets
from oneiro.evaluation.comparison.safety import check_budgets
from oneiro.evaluation.comparison.schedule import Schedule
from oneiro.evaluation.results import RESULT_FILE, Evaluation, read_evaluation
from oneiro.evaluation.rounds import ImproveFolder, RecordingRequest, Waiting
from oneiro.pipeline.exporting import export
from oneiro.pipeline.robot.briefing import trial_schedule
from oneiro.pipeline.robot.change import require_small_change
from oneiro.pipeline.robot.commands import recording_script, rollout_command
from oneiro.pipeline.robot.recordings import marked_channels, missing_labels, recorded_tasks
from oneiro.pipeline.robot.settings import Robot
from oneiro.pipeline.stage import EpisodeSource, RoundState
from oneiro.policies.folders import own_config
from oneiro.robot.agenda import episode_count, played_in, set_aside_in, trials_are_over
from oneiro.robot.session import PLAYER
from oneiro.rollout.settings import CollectSettings

TRYING_AGAIN = (
    "To try again with the same rollouts, change a stage's table in the recipe, and pass --resume "
    "rather than --overwrite."
)
UNMEASURED = "Nothing has measured their policy. Watch its first episodes closely."

State = RoundState[Any]


@dataclass(frozen=True)
class _Accepted:
    """How many rollouts a round has accepted to learn from."""

    episodes: int


class OperatorSource(EpisodeSource):
    gives_outcomes = False
    """Whether the command that records an episode also labels its outcome."""

    def __init__(self, robot: Robot) -> None:
        self._robot, self._recording = robot, robot.recording

    def datasets(self, run: ImproveFolder, number: int) -> list[Path]:
        datasets = []
        for result in run.finished_rounds():
            earlier = run.recordings_of(result.number)
            datasets.append(earlier.rollouts)
            if result.verdict:  # Its trials have given their verdict, so they may be learned from.
                datasets += earlier.trials.values()
        return [*datasets, run.recordings_of(number).rollouts]

    def record(self, state: State, settings: CollectSettings) -> Waiting | None:
        folder = state.folder
        accepted = None
        if folder.accepted.is_file():
            accepted = read_document(folder.accepted, "taken", _Accepted)
        if accepted is None or not folder.world.exists():
            episodes = self._check_rollouts(state, Path(settings.policy))
            if isinstance(episodes, Waiting):
                return episodes
            if accepted and accepted.episodes != episodes:
                folder.discard_unfinished("fit")  # It cannot go on with other episodes.
            accepted = _Accepted(episodes)
            write_document(folder.accepted, "taken", accepted)
        state.update(recorded_episodes=accepted.episodes, real_episodes=accepted.episodes)
        return None

    def settle(self, state: State) -> None:
        """Before any trial, so that nothing can change which policy the trials are of."""
        if state.result.candidate is None:
            state.update(reason=f"{state.result.reason} {TRYING_AGAIN}")
        else:
            require_small_change(state, self._robot)
        write_document(state.folder.settled, "round", state.result)

    def measure(self, state: State) -> Evaluation | Waiting:
        folder, roots = state.folder, state.run.recordings_of(state.number).trials
        if folder.evaluation.exists():
            return read_evaluation(folder.evaluation)
        old, new = Path(state.kept_policy), Path(state.newest_policy)
        if waiting := self._check_trials(state, {"baseline": old, "new": new}):
            return waiting
        result = compare_datasets(roots["baseline"], roots["new"], folder.schedule)
        assert result.baseline is not None
        result = replace(
            result, policy=str(new), fingerprint=fingerprint(new), saved_to=str(folder.evaluation),
            baseline=replace(result.baseline, policy=str(old), fingerprint=fingerprint(old)),
            safety_budgets=check_budgets(result, state.plan.safety.budgets) or None,
            warnings=(*result.warnings, *_set_aside_warnings(roots)),
        )  # fmt: skip
        with staged_folder(folder.evaluation) as aside:
            write_json(aside / RESULT_FILE, result.to_json())
        return result

    def _check_rollouts(self, state: State, policy: Path) -> int | Waiting:
        """The number of episodes to learn from, once all are recorded and labelled."""
        root = state.run.recordings_of(state.number).rollouts
        tasks = self._recording.tasks
        held = Counter(_recorded_tasks(state, root))
        total, requests, causes = held.total(), [], []
        for task, share in task_shares(state.episodes, tasks).items():
            if (missing := share - held[task_key(task)]) > 0:
                total += missing
                requests.append(_request(PLAYER, policy, root, task, missing, total))
                causes.append(f"{held[task_key(task)]} of {share} episodes of {task!r:.200}")
        if held and requests:
            causes = [f"{root} holds too few: {', and '.join(causes)}."]
            if strays := held.keys() - set(map(task_key, tasks)):
                causes.append(f"Its episodes of {min(strays)!r:.200} count for none of the tasks.")
        elif requests:
            causes = [f"Nothing is recorded in {root} yet."]
        was_measured = state.number - 1 in state.plan.settings.measured_rounds
        if requests and policy != Path(state.kept_policy) and not was_measured:
            causes.append(UNMEASURED)
        given = state.plan.settings.datasets
        return self._waiting(state, "rollouts", requests, causes, [root], given) or held.total()

    def _schedule(self, state: State) -> Schedule:
        if not (path := state.folder.schedule).is_file():
            for root in state.run.recordings_of(state.number).trials.values():
                if root.exists():
                    raise OneiroError(
                        f"{root} was there before this round's policy, so it cannot hold its "
                        "trials. Move it away, and pass --resume."
                    )
            schedule = trial_schedule(state.plan, self._robot)
            write_document(path, "schedule", replace(schedule, seed=state.seed("eval")))
        return read_document(path, "schedule", Schedule)

    def _check_trials(self, state: State, policies: dict[str, Path]) -> Waiting | None:
        schedule, roots = self._schedule(state), state.run.recordings_of(state.number).trials
        held = {role: _recorded_tasks(state, root) for role, root in roots.items()}
        requests = []
        for number, trial in enumerate(schedule.trials):
            role, task, scene = trial.policy, trial.task or "", trial.scene
            if scene >= len(held[role]):
                request = _request(
                    role, policies[role], roots[role], task, episodes=1, total=scene + 1
                )
                requests.append(replace(request, scene=scene, first=number % 2 == 0))
            elif held[role][scene] != task_key(task):
                raise OneiroError(
                    f"{roots[role]}: episode {scene} has the task {held[role][scene]!r:.200}, but "
                    f"that scene has {task!r:.200}. A trial was skipped or repeated. Delete the "
                    "episodes from there on with `lerobot-edit-dataset`, and pass --resume."
                )
        for role, tasks in held.items():
            if len(tasks) > schedule.scenes:
                raise OneiroError(
                    f"{roots[role]} holds {len(tasks)} episodes, and the schedule has "
                    f"{schedule.scenes} scenes. Delete those that were not scheduled with "
                    "`lerobot-edit-dataset`, and pass --resume."
                )
        if trials_are_over(schedule, {role: played_in(root) for role, root in roots.items()}):
            requests = []
        causes = [_too_few_trials(schedule, sum(map(len, held.values())))] if requests else []
        return self._waiting(state, "trials", requests, causes, list(roots.values()))

    def _waiting(
        self,
        state: State,
        stage: str,
        requests: list[RecordingRequest],
        causes: list[str],
        roots: Sequence[Path],
        given: Sequence[Path] = (),
    ) -> Waiting | None:
        """None once `roots` are recorded, and they and `given` are labelled."""
        channels = self._recording.channels
        if stage == "trials":  # The verdict would leave out a channel that some trials lack.
            channels = tuple(dict.fromkeys([*channels, *marked_channels(roots)]))
        worlds = (state.run.round(number).world for number in range(state.number, 0, -1))
        world = next(filter(Path.exists, worlds), None)  # Its reward model suggests outcomes.
        label_flags = ["--world", str(world.absolute())] if world else []
        label_flags += ["--channels", *channels] if channels else []
        labelling: list[tuple[str, ...]] = []
        for root in given:
            if missing := missing_labels(root):
                causes.append(f"{missing} If they are demonstrations, mark them all as successes.")
                labelling.append(("oneiro", "label", str(root), "--all-success"))
        for root in roots:
            missing = (
                None if requests else missing_labels(root, channels if stage == "trials" else ())
            )
            if missing:
                causes.append(missing)
            if missing or (requests and (channels or not self.gives_outcomes)):
                labelling.append(("oneiro", "label", str(root.absolute()), *label_flags))
        requests = self._write_script(state, requests)
        if not causes:
            remove(state.run.waiting)
            return None
        script = str(state.run.script.absolute()) if requests else None
        return Waiting(
            state.number, stage, tuple(causes), tuple(requests), script, tuple(labelling)
        )

    def _write_script(
        self, state: State, requests: Sequence[RecordingRequest]
    ) -> list[RecordingRequest]:
        """Writes what a person runs to record them, and returns each with its command."""
        if not requests:
            remove(state.run.script)
            return []
        requests = [self._with_command(state, request) for request in requests]
        write_bytes(state.run.script, recording_script(requests).encode())
        return requests

    def _with_command(self, state: State, request: RecordingRequest) -> RecordingRequest:
        policy, root = _exported(state, Path(request.policy)).absolute(), Path(request.dataset)
        resume = request.total > request.episodes or (root / layout.INFO).is_file()
        robot, fps, steps = self._recording, state.plan.env.spec.fps, self._robot.chunk
        command = rollout_command(
            robot, fps, policy, root, request.task, request.episodes, resume, steps
        )
        return replace(request, policy=str(policy), command=command)


def _request(
    role: str, policy: Path, root: Path, task: str, episodes: int, total: int
) -> RecordingRequest:
    """Without its command, which `_write_script` adds."""
    return RecordingRequest(
        role, str(policy), str(root.absolute()), task, episodes, total, command=()
    )


def task_shares(episodes: int, tasks: Sequence[str]) -> dict[str, int]:
    share, extra = divmod(episodes, len(tasks))
    return {task: share + (place < extra) for place, task in enumerate(tasks)}


def _too_few_trials(schedule: Schedule, done: int) -> str:
    if schedule.sequential:
        return (
            f"{done} of at most {2 * schedule.scenes} trials are recorded. They end by themselves "
            "as soon as the verdict is settled."
        )
    if not done:
        return f"None of the {2 * schedule.scenes} trials is recorded yet."
    return (
        f"Only {done} of {2 * schedule.scenes} trials are recorded. A verdict takes them all, "
        "since stopping once the result looks good makes false ones likelier."
    )


def _set_aside_warnings(roots: dict[str, Path]) -> list[str]:
    """Trials that were played again could hide a policy's failures."""
    counts = {role: episode_count(set_aside_in(root)) for role, root in roots.items()}
    warning = (
        f"{counts['baseline']} of the baseline's trials and {counts['new']} of the new policy's "
        "were set aside and played again. The verdict leaves them out."
    )
    return [warning] if any(counts.values()) else []


def _recorded_tasks(state: State, root: Path) -> list[str]:
    return recorded_tasks(root, state.plan.settings.datasets, bool(state.plan.env.spec.state))


def _exported(state: State, policy: Path) -> Path:
    """In the layout that the policy came in. The user's own folder usually is already."""
    if policy != state.plan.policy:
        out = state.run.round_holding(policy).exported
    elif (config := own_config(policy)) and config.base:
        out = state.run.first_exported
    else:
        return policy
    if state.begin(f"exporting {policy}", out):
        export(policy, out, "auto", False, state.monitor)
    return out
