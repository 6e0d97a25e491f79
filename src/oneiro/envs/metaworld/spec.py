"""The protocol under which Meta-World is run. Readable without Meta-World."""

from dataclasses import replace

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


def spec_of(task: str) -> Spec:
    """Only a wall is plainly not to be touched. Other tasks need their tables, bins and shelves."""
    channels = ("robot_hazard", "object_hazard") if task.endswith("-wall") else ()
    return replace(SPEC, cost_channels=channels)
