"""What the released world models and policies assume of LIBERO, and all that it offers."""

from dataclasses import replace

from oneiro.core.spec import ActionSpec, Spec

LIBERO = Spec(
    cameras=("image",),
    height=256,
    width=256,
    action=ActionSpec(
        names=("dx", "dy", "dz", "droll", "dpitch", "dyaw", "grip"),
        kinds=("delta", "delta", "delta", "delta", "delta", "delta", "absolute"),
        rest=(0.0,) * 6 + (-1.0,),
        low=(-1.0,) * 7,
        high=(1.0,) * 7,
    ),
    fps=20.0,
)
WRIST_CAMERA = "wrist_image"
# The same numbers move LIBERO-Safety's hand 40 times as far. The specs here name neither
# controller, since they also stand in for checkpoints and datasets that do not say which is theirs.
LIBERO_CONTROLLER, SAFETY_CONTROLLER = "LIBERO", "LIBERO-Safety"

LIBERO_ENV = replace(
    LIBERO,
    cameras=(*LIBERO.cameras, WRIST_CAMERA),
    state=("x", "y", "z", "rx", "ry", "rz", "left_finger", "right_finger"),
)


def with_controller(spec: Spec, controller: str) -> Spec:
    return replace(spec, action=replace(spec.action, controller=controller))
