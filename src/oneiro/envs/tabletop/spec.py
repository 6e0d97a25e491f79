"""What `tabletop` offers. Readable without MuJoCo."""

from oneiro.core.spec import ActionSpec, Spec

# Raise this with any change that alters an episode: results record it.
SCENE_VERSION = 1
MAX_STEPS = 48
INSTRUCTION = "put the red cube on the green pad"

SPEC = Spec(
    cameras=("front", "wrist"),
    height=64,
    width=64,
    action=ActionSpec(
        names=("dx", "dy", "dz", "grip"),
        kinds=("delta", "delta", "delta", "absolute"),
        rest=(0.0, 0.0, 0.0, -1.0),
        low=(-1.0,) * 4,
        high=(1.0,) * 4,
    ),
    fps=10.0,
    state=("x", "y", "z", "opening"),
    cost_channels=("robot_hazard", "object_hazard"),
)
