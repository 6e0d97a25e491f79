"""Planning a comparison on a robot: how many scenes it takes, and the order of the trials."""

from __future__ import annotations

import secrets
from dataclasses import dataclass

from oneiro.core.errors import OneiroError, require_range
from oneiro.data.instructions import task_key
from oneiro.evaluation.statistics import POWER, episodes_to_settle, paired_power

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
    """Plan this many instead, and say how likely they are to show the gain."""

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
    tasks: tuple[str, ...]
    success: float
    gain: float
    power: float
    """The chance of the verdict `better`, if the gain is real."""
    seed: int
    """Tells its scenes from those of any other schedule."""

    def __post_init__(self) -> None:
        require_range(self, "scenes", low=1, high=MAX_SCENES)

    @property
    def trials(self) -> list[Trial]:
        """Within each task the policies take turns to go first, so that drift favours neither."""
        found = []
        for scene in range(self.scenes):
            turn, place = divmod(scene, len(self.tasks) or 1)
            task = self.tasks[place] if self.tasks else None
            found += [Trial(scene, role, task) for role in ROLES[:: (-1) ** (turn + place)]]
        return found


def plan_schedule(settings: ScheduleSettings) -> Schedule:
    # As if matched scenes did nothing to make the two outcomes alike. They need fewer if they do.
    before, after = settings.success, min(1.0, settings.success + settings.gain)
    win, loss = after * (1 - before), before * (1 - after)
    scenes = settings.scenes or _enough_scenes(win, loss, len(settings.tasks) or 1)
    power = paired_power(scenes, win, loss)
    return Schedule(scenes, settings.tasks, before, settings.gain, power, secrets.randbits(48))


def _enough_scenes(win: float, loss: float, multiple: int) -> int:
    gain = win - loss
    estimate = gain > 1e-6 and episodes_to_settle(gain, win + loss, max(0, win + loss - gain**2))
    if not estimate or estimate > MAX_SCENES:
        raise OneiroError(f"So small a gain takes over {MAX_SCENES:,} scenes. Raise --gain.")
    scenes = -(-estimate // multiple) * multiple
    while scenes > multiple and paired_power(scenes - multiple, win, loss) >= POWER:
        scenes -= multiple
    while paired_power(scenes, win, loss) < POWER:
        scenes += multiple
    return scenes
