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

# `tabletop/arm`: the same table, behind the conventions of a real arm.
ARM_VERSION = 1
ARM_MAX_STEPS = 144
ARM_TASKS = {"pad": INSTRUCTION, "vase": "stack the red cube on top of the yellow vase"}
_JOINTS = ("x.pos", "y.pos", "z.pos", "gripper.pos")

ARM_SPEC = Spec(
    cameras=SPEC.cameras,
    height=48,
    width=64,
    action=ActionSpec(
        names=_JOINTS,
        kinds=("absolute",) * 4,
        rest=(-5.0, 0.0, 10.0, 7.2),
        low=(-18.0, -11.0, 1.4, 0.0),
        high=(18.0, 11.0, 13.0, 7.2),
        rests_at_pose=True,
    ),
    fps=30.0,
    state=_JOINTS,
)
