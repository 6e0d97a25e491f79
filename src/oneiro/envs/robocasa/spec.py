"""What RoboCasa's mobile Panda offers. Readable without it."""

from oneiro.core.spec import ActionSpec, Spec

RESET_SEED_VARIABLE = "RLDX_RESET_SEED"

# robosuite's sensors that make up the state, and the names of their numbers.
SENSORS = {
    "robot0_gripper_qpos": ("left_finger", "right_finger"),
    "robot0_base_pos": ("base_x", "base_y", "base_z"),
    "robot0_base_quat": ("base_qx", "base_qy", "base_qz", "base_qw"),
    "robot0_base_to_eef_pos": ("x", "y", "z"),
    "robot0_base_to_eef_quat": ("qx", "qy", "qz", "qw"),
}
# The parts of an action in their order, and the names of their numbers.
PARTS = {
    "right": ("dx", "dy", "dz", "droll", "dpitch", "dyaw"),
    "right_gripper": ("grip",),
    "base": ("base_dx", "base_dy", "base_dyaw"),
    "torso": ("torso",),
    "base_mode": ("base_mode",),
}
_ACTIONS = tuple(name for names in PARTS.values() for name in names)
_SWITCHES = ("grip", "base_mode")

SPEC = Spec(
    cameras=("robot0_agentview_left", "robot0_agentview_right", "robot0_eye_in_hand"),
    height=256,
    width=256,
    action=ActionSpec(
        names=_ACTIONS,
        kinds=tuple("absolute" if name in _SWITCHES else "delta" for name in _ACTIONS),
        rest=tuple(-1.0 if name in _SWITCHES else 0.0 for name in _ACTIONS),
        low=(-1.0,) * len(_ACTIONS),
        high=(1.0,) * len(_ACTIONS),
    ),
    fps=20.0,
    state=tuple(name for names in SENSORS.values() for name in names),
)
