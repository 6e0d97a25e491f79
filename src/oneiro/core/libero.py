"""What the released worlds and policies assume of LIBERO, and all that it offers."""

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

LIBERO_ENV = replace(
    LIBERO,
    cameras=(*LIBERO.cameras, WRIST_CAMERA),
    state=("x", "y", "z", "rx", "ry", "rz", "left_finger", "right_finger"),
)
