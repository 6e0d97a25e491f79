"""What is known of a real environment before any of its simulators runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from oneiro.core.interfaces import Scene, Simulator
from oneiro.core.spec import Spec
from oneiro.envs.handle import Handle, Stepper
from oneiro.envs.process import Launch, SimulatorProcess
from oneiro.envs.scenes import OFFICIAL_THEN_FRESH, init_state_of, task_of


@dataclass(frozen=True)
class Task:
    name: str
    """What `find_env` calls this task alone."""
    max_steps: int
    init_states: int | None = None
    """How many stored layouts its scenes cycle through. None where each scene has its own."""


@dataclass(frozen=True)
class EnvKind:
    """Its simulators come from `make_simulator`, `launch` or `connect`; at least one is given."""

    name: str
    spec: Spec
    max_steps: int
    """No episode is longer, whatever its task allows."""
    make_simulator: Callable[[], Simulator] | None
    """For a simulator that is safe to run many times in one process."""
    versions: dict[str, str]
    """Everything installed or chosen that decides how an episode unfolds."""
    launch: Launch | None = None
    connect: Callable[[], Handle] | None = None
    """For a simulator that runs elsewhere."""
    tasks: tuple[Task, ...] = ()
    """Empty where there is only one, with no name of its own."""
    has_expert: bool = True
    table: Literal["libero", "robocasa"] = "libero"
    """Which of RPent's method tables its queries answer."""
    meta: dict[str, Any] = field(default_factory=dict)
    """How RPent names it: `suite` and `task`, or `task_name` and `split`."""
    for_training: Callable[[], EnvKind] | None = None
    """Where evaluation has layouts of its own: the same environment with other ones."""
    warnings: tuple[str, ...] = ()
    imported: bool = False
    """Its code is the user's, or a package's that the user named."""
    has_pose: bool = True
    """Whether its state or its rest action says how to hold it still at first."""

    @property
    def built_in(self) -> bool:
        """Any other may be a real robot, and may take actions beyond its declared range."""
        return not (self.imported or self.connect)

    def open(self) -> Handle:
        """One simulator, outside this process wherever that is possible."""
        if self.connect:
            return self.connect()
        if self.launch:
            return SimulatorProcess(self.launch)
        assert self.make_simulator is not None
        return Stepper(self.make_simulator())

    def with_training_layouts(self) -> EnvKind:
        return self.for_training() if self.for_training else self

    def task(self, scene: Scene) -> Task:
        if not self.tasks:
            return Task(self.name, self.max_steps)
        return self.tasks[task_of(scene, len(self.tasks))]

    def horizon(self, scene: Scene) -> int:
        return min(self.max_steps, self.task(scene).max_steps)

    def init_state(self, scene: Scene) -> int | None:
        count, chosen = self.task(scene).init_states, self.versions.get("init_states")
        once = chosen == OFFICIAL_THEN_FRESH
        return init_state_of(scene, len(self.tasks), count, once) if count else None

    def lasting(self, max_steps: int | None) -> EnvKind:
        """With one limit in place of each task's own, if one is given."""
        if max_steps is None:
            return self
        tasks = tuple(replace(task, max_steps=max_steps) for task in self.tasks)
        return replace(self, max_steps=max_steps, tasks=tasks)
