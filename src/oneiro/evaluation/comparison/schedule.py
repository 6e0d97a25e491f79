"""Planning a comparison on a robot: how many scenes it takes, and the order of the trials."""

from __future__ import annotations

import math
import secrets
from dataclasses import dataclass, replace
from functools import cache

from oneiro.core.errors import OneiroError, require_range
from oneiro.data.instructions import task_key
from oneiro.evaluation.comparison.sequential import operating_characteristics, stopping_points
from oneiro.evaluation.comparison.triangular import SequentialTest
from oneiro.evaluation.statistics import LEVEL, POWER, episodes_to_settle, paired_power

MAX_SCENES = 10_000
ROLES = ("baseline", "new")


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings:
    success: float = 0.5
    """The baseline's success, as well as it is known."""
    gain: float = 0.2
    """The least gain in success that the trials should show, such as 0.2 for 20 points."""
    tasks: tuple[str, ...] = ()
    """The instructions, as they will be recorded. They take turns."""
    scenes: int | None = None
    """Plan at most this many instead, and say how likely they are to show the gain."""
    sequential: bool = True
    """Let the trials stop once success is settled. Turn it off to judge safety on all scenes."""

    def __post_init__(self) -> None:
        require_range(self, "scenes", low=1, high=MAX_SCENES)
        if not (self.success >= 0 and 0 < self.gain <= 1 - self.success + 1e-9):
            raise OneiroError(
                f"--success is {self.success} and --gain {self.gain}, but they must be shares that "
                "add up to at most 1, with a gain above 0. For 20 points, write 0.2."
            )
        if len(set(map(task_key, self.tasks))) < len(self.tasks):
            raise OneiroError("--tasks holds an instruction twice. Give each once.")


@dataclass(frozen=True)
class Trial:
    scene: int
    """Also the episode's number in its policy's dataset."""
    policy: str
    task: str | None


@dataclass(frozen=True)
class Schedule:
    scenes: int
    """The most that are played. Unless it is sequential, the verdict takes them all."""
    tasks: tuple[str, ...]
    success: float
    gain: float
    power: float
    """The chance of the verdict `better`, if the gain is real."""
    seed: int
    """Tells its scenes from those of any other schedule."""
    sequential: bool = False
    """Whether the trials may stop early, as `sequential.may_stop` says."""
    level: float = LEVEL
    """They stop for a gain once its two-sided p-value is below this."""

    def __post_init__(self) -> None:
        require_range(self, "scenes", low=1, high=MAX_SCENES)
        require_range(self, "success", "gain", low=0, high=1 + 1e-9)
        require_range(self, "level", low=1e-9, high=LEVEL)

    @property
    def test(self) -> SequentialTest:
        disagreement = sum(scene_chances(self.success, self.gain))
        disagreement = max(disagreement, 1 / self.scenes)
        return SequentialTest(self.scenes, disagreement, stopping_points(self))

    @property
    def trials(self) -> list[Trial]:
        """Within each task the policies take turns to go first, so that drift favours neither."""
        trials = []
        for scene in range(self.scenes):
            turn, place = divmod(scene, len(self.tasks) or 1)
            task = self.tasks[place] if self.tasks else None
            order = reversed(ROLES) if (turn + place) % 2 else ROLES
            trials += [Trial(scene, role, task) for role in order]
        return trials


def plan_schedule(settings: ScheduleSettings, level: float = LEVEL) -> Schedule:
    """`level` is the two-sided p-value that a gain must beat, as a promotion may ask for less."""
    seed, tasks = secrets.randbits(48), len(settings.tasks) or 1
    win, loss = scene_chances(settings.success, settings.gain)

    @cache
    def planned(scenes: int) -> Schedule:
        schedule = Schedule(
            scenes, settings.tasks, settings.success, settings.gain, 0.0, seed,
            settings.sequential, level,
        )  # fmt: skip
        if stopping_points(schedule):
            return replace(schedule, power=operating_characteristics(schedule, win, loss)[0])
        return replace(schedule, sequential=False, power=paired_power(scenes, win, loss, level))

    if settings.scenes:
        return planned(settings.scenes)
    gain = win - loss
    estimate = gain > 1e-6 and episodes_to_settle(gain, win + loss, max(0, win + loss - gain**2))
    # Bisection on the number of turns that each task gets.
    most = MAX_SCENES // tasks
    too_few, enough = 0, min(most, math.ceil(1.5 * (estimate or 0) / tasks))
    while not estimate or estimate > MAX_SCENES or planned(enough * tasks).power < POWER:
        if not estimate or enough == most:
            raise OneiroError(f"So small a gain takes over {MAX_SCENES:,} scenes. Raise --gain.")
        too_few, enough = enough, min(most, 2 * enough)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if planned(middle * tasks).power < POWER:
            too_few = middle
        else:
            enough = middle
    return planned(enough * tasks)


def scene_chances(success: float, gain: float) -> tuple[float, float]:
    """That the new policy alone succeeds, and that the baseline alone does.

    As if a scene did nothing to make its two outcomes alike. Fewer scenes are needed if it does.
    """
    after = min(1.0, success + gain)
    return after * (1 - success), success * (1 - after)


def mean_scenes(schedule: Schedule, gain: float) -> float:
    """How many are played on average if the gain is really this, stopping as soon as they may."""
    if not schedule.sequential:
        return schedule.scenes
    return operating_characteristics(schedule, *scene_chances(schedule.success, gain))[1]
