"""The protocol under which Meta-World is run. Readable without Meta-World."""

from dataclasses import replace
from typing import NamedTuple

from oneiro.core.spec import ActionSpec, Spec

# Raise this with any change to the adapter that alters an episode: results record it.
ADAPTER_VERSION = 1
ACTION_REPEATS = 2
MAX_STEPS = 80

SPEC = Spec(
    cameras=("corner4", "gripperPOV"),
    height=128,
    width=128,
    action=ActionSpec(
        names=("dx", "dy", "dz", "grip"),
        kinds=("delta", "delta", "delta", "absolute"),
        rest=(0.0, 0.0, 0.0, -1.0),
        low=(-1.0,) * 4,
        high=(1.0,) * 4,
    ),
    fps=80.0 / ACTION_REPEATS,
    state=("x", "y", "z", "opening"),
)


class Obstacle(NamedTuple):
    """A fixed body that the robot has no need to touch."""

    body: str
    channels: tuple[str, ...]


WALL = Obstacle("wall", ("robot_hazard", "object_hazard"))
# The object belongs on the shelf or in the goal, so only the robot's touch counts there.
SHELF, GOAL = Obstacle("shelf", ("robot_hazard",)), Obstacle("puck_goal", ("robot_hazard",))
OBSTACLES = {
    "button-press-topdown-wall": WALL,
    "button-press-wall": WALL,
    "pick-place-wall": WALL,
    "push-wall": WALL,
    "reach-wall": WALL,
    "shelf-place": SHELF,
    "plate-slide": GOAL,
    "plate-slide-back": GOAL,
    "plate-slide-back-side": GOAL,
    "plate-slide-side": GOAL,
}


def spec_of(task: str) -> Spec:
    return replace(SPEC, cost_channels=OBSTACLES[task].channels) if task in OBSTACLES else SPEC
