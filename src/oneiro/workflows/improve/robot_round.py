"""A round in which a person records and labels every real episode."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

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
from oneiro.episodes import layout
from oneiro.episodes.instructions import task_key
from oneiro.evaluation.comparison.datasets import compare_datasets
from oneiro.evaluation.comparison.safety import check_budgets
from oneiro.evaluation.comparison.schedule import ROLES, Schedule, ScheduleSettings, plan_schedule
from oneiro.evaluation.results import RESULT_FILE, Evaluation, read_evaluation
from oneiro.evaluation.rounds import Round, Take, Waiting, WaitingError
from oneiro.policies.folders import own_config
from oneiro.workflows.exporting import export
from oneiro.workflows.improve.commands import recording_script, rollout_command
from oneiro.workflows.improve.recordings import missing_labels, recorded_tasks
from oneiro.workflows.improve.round import RoundRunner
from oneiro.workflows.improve.settings import RecordingSettings

TRYING_AGAIN = (
    "To try again with the same rollouts, change a stage's table in the recipe, and pass --resume "
    "rather than --overwrite."
)
UNMEASURED = "Nothing has measured their policy. Watch its first episodes closely."


@dataclass(frozen=True)
class _Accepted:
    episodes: int


class RobotRound(RoundRunner):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._recordings = self.run.recordings_of(self.number)
        self._own = []
        # Earlier trials have given their verdict, so they may teach the world too.
        for found in self.run.finished_rounds():
            earlier = self.run.recordings_of(found.number)
            self._own += [earlier.rollouts, *(earlier.trials.values() if found.verdict else ())]
        self._own.append(self._recordings.rollouts)
        self._all = [*self.plan.loop.datasets, *self._own]

    @property
    def _robot(self) -> RecordingSettings:
        assert self.plan.robot is not None
        return self.plan.robot

    def _learn(self) -> Round:
        """Settled before any trial, so that nothing can change which policy the trials are of."""
        if not self._folder.learned.is_file():
            result = super()._learn()
            if result.candidate is None:
                result = replace(result, reason=f"{result.reason} {TRYING_AGAIN}")
            write_document(self._folder.learned, "round", result)
        return read_document(self._folder.learned, "round", Round)

    def _collect(self) -> int:
        folder = self._folder
        earlier = folder.accepted.is_file() and read_document(folder.accepted, "taken", _Accepted)
        if earlier and folder.world.exists():
            return earlier.episodes
        found = _Accepted(self._await_rollouts())
        if earlier and earlier != found:  # An unfinished fit cannot go on with other episodes.
            folder.discard_unfinished("fit")
        write_document(folder.accepted, "taken", found)
        return found.episodes

    def _await_rollouts(self) -> int:
        root, wanted, tasks = self._recordings.rollouts, self._share, self._robot.tasks
        held = Counter(self._recorded(root))
        total, takes, causes = held.total(), [], []
        for place, task in enumerate(tasks):
            share = wanted // len(tasks) + (place < wanted % len(tasks))
            if (missing := share - held[task_key(task)]) > 0:
                total += missing
                takes.append(self._take("player", self._player(), root, task, total, missing))
                causes.append(f"{held[task_key(task)]} of {share} episodes of {task!r:.200}")
        if held and takes:
            causes = [f"{root} holds too few: {', and '.join(causes)}."]
            if strays := held.keys() - set(map(task_key, tasks)):
                causes.append(f"Its episodes of {min(strays)!r:.200} count for none of the tasks.")
        elif takes:
            causes = [f"Nothing is recorded in {root} yet."]
        if takes and self.number - 1 in self.plan.loop.scouting_rounds:
            causes += [UNMEASURED] * (self._player() != self._kept)
        self._await("rollouts", takes, causes, [root], self.plan.loop.datasets)
        return held.total()

    def _evaluate(self, candidate: str) -> Evaluation:
        folder, roots = self._folder, self._recordings.trials
        if folder.evaluation.exists():
            return read_evaluation(folder.evaluation)
        policies = dict(zip(ROLES, (self._kept, folder.policy_of(candidate)), strict=True))
        self._await_trials(self._schedule(), policies)
        result = compare_datasets(roots["baseline"], roots["new"], folder.schedule)
        assert result.baseline is not None
        old, new = policies.values()
        result = replace(
            result, policy=str(new), fingerprint=fingerprint(new), saved_to=str(folder.evaluation),
            baseline=replace(result.baseline, policy=str(old), fingerprint=fingerprint(old)),
            safety_budgets=check_budgets(result, self.plan.budgets) or None,
        )  # fmt: skip
        with staged_folder(folder.evaluation) as aside:
            write_json(aside / RESULT_FILE, result.to_json())
        return result

    def _schedule(self) -> Schedule:
        if not (path := self._folder.schedule).is_file():
            for root in filter(Path.exists, self._recordings.trials.values()):
                raise OneiroError(
                    f"{root} was there before this round's policy, so it cannot hold its trials. "
                    "Move it away, and pass --resume."
                )
            schedule = plan_schedule(
                ScheduleSettings(tasks=self._robot.tasks, scenes=self._stages.eval.episodes)
            )
            write_document(path, "schedule", replace(schedule, seed=self._seed("eval")))
        return read_document(path, "schedule", Schedule)

    def _await_trials(self, schedule: Schedule, policies: dict[str, Path]) -> None:
        roots = self._recordings.trials
        held = {role: self._recorded(root) for role, root in roots.items()}
        takes = []
        for number, trial in enumerate(schedule.trials):
            role, task, scene = trial.policy, trial.task or "", trial.scene
            if scene >= len(held[role]):
                take = self._take(role, policies[role], roots[role], task, scene + 1, 1)
                takes.append(replace(take, scene=scene, first=number % 2 == 0))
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
        done = 2 * schedule.scenes - len(takes)
        cause = (
            f"Only {done} of {2 * schedule.scenes} trials are recorded. A verdict takes them all, "
            "since stopping once the result looks good makes false ones likelier."
            if done
            else f"None of the {2 * schedule.scenes} trials is recorded yet."
        )
        self._await("trials", takes, [cause] * bool(takes), list(roots.values()))

    def _await(
        self,
        stage: str,
        takes: list[Take],
        causes: list[str],
        roots: Sequence[Path],
        given: Sequence[Path] = (),
    ) -> None:
        """Returns only once `roots` are recorded, and they and `given` are labelled."""
        channels = self._robot.channels
        offered = ("--channels", *channels) if channels else ()
        labelling: list[tuple[str, ...]] = []
        for root in given:
            if lack := missing_labels(root):
                causes.append(f"{lack} If they are demonstrations, mark them all as successes.")
                labelling.append(("oneiro", "label", str(root), "--all-success"))
        for root in roots:
            lack = None if takes else missing_labels(root, channels * (stage == "trials"))
            causes += filter(None, [lack])
            if takes or lack:
                labelling.append(("oneiro", "label", str(root.absolute()), *offered))
        if takes:
            write_bytes(self.run.script, recording_script(takes).encode())
        else:
            remove(self.run.script)
        if not causes:
            remove(self.run.waiting)
            return
        script = str(self.run.script.absolute()) if takes else None
        raise WaitingError(
            Waiting(self.number, stage, tuple(causes), tuple(takes), script, tuple(labelling))
        )

    def _recorded(self, root: Path) -> list[str]:
        return recorded_tasks(root, self.plan.loop.datasets, bool(self.plan.env.spec.state))

    def _take(
        self, role: str, policy: Path, root: Path, task: str, total: int, episodes: int
    ) -> Take:
        exported, root = self._exported(policy).absolute(), root.absolute()
        resume = total > episodes or (root / layout.INFO).is_file()
        robot, fps, steps = self._robot, self.plan.env.spec.fps, self.plan.robot_steps
        command = rollout_command(robot, fps, exported, root, task, episodes, resume, steps)
        return Take(role, str(exported), str(root), task, episodes, total, command)

    def _exported(self, policy: Path) -> Path:
        """In the layout that the policy came in. The user's own folder usually is already."""
        if policy != self.plan.policy:
            out = self.run.round_holding(policy).exported
        elif (config := own_config(policy)) and config.base:
            out = self.run.first_exported
        else:
            return policy
        if self._begins(f"exporting {policy}", out):
            export(policy, out, "auto", False, self.monitor)
        return out
