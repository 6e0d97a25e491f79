"""What an audit's replays show of each task, and whether doing another task is rewarded."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from oneiro.data.episode import Episode
from oneiro.data.instructions import MOST_TASKS, WORDING_SEPARATOR, one_wording
from oneiro.evaluation.audits.criteria import (
    FEWEST_SUCCESSES,
    MOST_FALSE,
    MOST_MISSED,
    TaskMetrics,
    rate_fault,
)
from oneiro.evaluation.audits.replays import Replay, succeed_under
from oneiro.evaluation.rates import rate_fields, rate_if_any
from oneiro.evaluation.statistics import LEVEL, chance_of_at_least
from oneiro.world_model.video.config import SuccessRule
from oneiro.world_model.video.imagination import Imagination

# A task with this many episodes should have had some held out.
COMMON_TASK = 20
# Each rate's limit, and the words for a fault.
RATES = {
    "false_success": (MOST_FALSE, "imagines success in", "real failures at"),
    "missed_success": (MOST_MISSED, "imagines failure in", "real successes at"),
    "wrong_task_success": (MOST_FALSE, "rewards", "other tasks' successes as"),
}


class TaskFindings:
    def __init__(
        self,
        instructions: Sequence[str],
        same_task: Sequence[str] = (),
        reads_instructions: bool = True,
    ) -> None:
        """`instructions` has that of every episode, replayed or not."""
        tasks = one_wording(instructions, same_task)
        self._task_of = dict(zip(instructions, tasks, strict=True))
        self._episodes = Counter(filter(None, tasks))
        self._reads_instructions = reads_instructions
        self._flags: dict[tuple[str, str], list[bool]] = defaultdict(list)
        self._tries: Counter[str] = Counter()
        self._confused: Counter[tuple[str, str]] = Counter()

    @property
    def _tasks(self) -> list[str]:
        return list(self._episodes) if len(self._episodes) > 1 else []

    @property
    def wrong_task_successes(self) -> list[bool]:
        return [flag for task in self._tasks for flag in self._flags[task, "wrong_task_success"]]

    def add(self, replay: Replay) -> None:
        real = replay.real
        kind = "missed_success" if real.succeeded else "false_success"
        self._flags[self._task_of.get(real.instruction, ""), kind].append(
            replay.succeeded != real.succeeded
        )

    def try_other_instructions(
        self, imagination: Imagination, episodes: Sequence[Episode], rule: SuccessRule, seed: int
    ) -> None:
        """Each success is replayed under one other task's instruction. They take turns."""
        successes = [e for e in episodes if e.succeeded and self._task_of[e.instruction]]
        if not (self._tasks and successes and self._reads_instructions):
            return
        own = [self._task_of[episode.instruction] for episode in successes]
        others = [self._next_other_task(task) for task in own]
        for task, other, rewarded in zip(
            own, others, succeed_under(imagination, successes, others, rule, seed), strict=True
        ):
            self._flags[other, "wrong_task_success"].append(rewarded)
            self._confused[task, other] += rewarded

    def figures(self) -> dict[str, TaskMetrics]:
        metrics = {}
        for task in self._tasks if len(self._tasks) <= MOST_TASKS else ():
            flags = {name: self._flags[task, name] for name in RATES}
            metrics[task] = TaskMetrics(
                failures=len(flags["false_success"]),
                successes=len(flags["missed_success"]),
                other_successes=len(flags["wrong_task_success"]),
                **rate_fields(**{name: rate_if_any(own) for name, own in flags.items()}),
            )
        return metrics

    def faults(self) -> list[str]:
        among = "real successes under another task's instruction"
        overall = rate_fault(
            self.wrong_task_successes, MOST_FALSE, FEWEST_SUCCESSES, "rewards", among
        )
        confusions = [overall] if overall else self._faults_in("wrong_task_success")
        if confusions:
            pair = WORDING_SEPARATOR.join(self._confused.most_common(1)[0][0])
            confusions.append(f"If two are wordings of one task, give --same-task {pair!r:.400}.")
        return [*self._faults_in("false_success"), *self._faults_in("missed_success"), *confusions]

    def gaps(self) -> list[str]:
        return [
            f"It was tested on no episode of {task!r:.200}."
            for task in self._tasks
            if self._episodes[task] >= COMMON_TASK
            and not (self._flags[task, "false_success"] or self._flags[task, "missed_success"])
        ]

    def warnings(self) -> list[str]:
        text = (
            "Its reward model reads no instruction, so it rewards doing any task. Where tasks "
            "share a scene, fit a new one with `oneiro fit world --init`."
        )
        return [text] if self._tasks and not self._reads_instructions else []

    def _next_other_task(self, task: str) -> str:
        tasks = self._tasks
        self._tries[task] += 1
        return tasks[(tasks.index(task) + 1 + self._tries[task] % (len(tasks) - 1)) % len(tasks)]

    def _faults_in(self, name: str) -> list[str]:
        """Many tasks give many chances to look bad, so the test is Bonferroni-corrected."""
        limit, finding, kind = RATES[name]
        faults = []
        for task in self._tasks:
            flags = self._flags[task, name]
            p_value = chance_of_at_least(sum(flags), len(flags), limit)
            if p_value < LEVEL / (len(RATES) * len(self._tasks)):
                faults.append(rate_fault(flags, limit, 1, finding, f"{kind} {task!r:.200}"))
        return list(filter(None, faults))
