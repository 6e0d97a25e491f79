"""From a scene's two numbers to its task, its init state and its simulator's seed."""

from __future__ import annotations

from oneiro.core.interfaces import Scene

# Odd, so that no two scenes of one seed share a simulator's seed; near 2**32 over the golden ratio,
# so that the scenes of neighbouring seeds lie far apart.
SEED_STRIDE = 2_654_435_761
OFFICIAL_THEN_FRESH = "official+fresh"


def task_of(scene: Scene, tasks: int) -> int:
    """Each round of `tasks` scenes has every task once.

    Rounds begin one task later each time: fitting holds out every tenth scene, which would
    otherwise be all episodes of one task in a suite of ten.
    """
    return (scene.number + scene.number // tasks) % tasks


def init_state_of(scene: Scene, tasks: int, init_states: int, once: bool = False) -> int | None:
    """With `once`, a task that has had them all gets None: a layout of the scene's own."""
    played = scene.number // tasks
    return None if once and played >= init_states else (scene.seed + played) % init_states


def simulator_seed(scene: Scene) -> int:
    """Scene 0 gets the seed itself, as under other tools' --seed."""
    return (scene.seed + scene.number * SEED_STRIDE) % 2**32
