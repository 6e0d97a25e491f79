"""What a user can say of a large policy that its files do not."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Literal

from oneiro.core.errors import require_range


@dataclass(frozen=True)
class VlaOptions:
    """For OpenVLA-OFT and pi0.5. A policy that Oneiro has written remembers its own."""

    statistics: str | None = None
    """OpenVLA-OFT: the key of its action statistics. pi0.5: a norm_stats.json. By default the
    only one that fits."""
    tokenizer: str | None = None
    """A tokenizer's file, folder or Hugging Face id; by default the one beside the weights."""
    cameras: tuple[str, ...] | None = None
    """The cameras that it sees, the main one first. By default `image`, with `wrist_image` for
    pi0.5 and a regression head, or those that a LeRobot checkpoint was trained with."""
    chunk: int | None = None
    """Actions that one call gives; by default 8, or SmolVLA's n_action_steps. OpenVLA-OFT must have
    been trained with it, so it is asked for outside LIBERO."""
    vision_heads: int | None = None
    """Attention heads of the vision towers; 16 at the released widths."""
    flip_gripper: bool | None = None
    """OpenVLA-OFT: its last number is 0 to close and 1 to open, and becomes +1 and -1. It is for
    LIBERO, and is otherwise asked for."""
    bounds: Literal["quantiles", "extremes"] | None = None
    """OpenVLA-OFT: the statistics that span -1 to 1. Its authors take the extremes for ALOHA, so a
    regression head asks outside LIBERO. By default the quantiles."""
    center_crop: bool | None = None
    """OpenVLA-OFT's regression head: it sees the middle 90 % of a picture. By default it does, as
    after training with its authors' image augmentation."""
    prompt: Literal["plain", "state"] | None = None
    """pi0.5: whether the robot's state is written into the prompt. It is `state` for LeRobot's
    checkpoints and `plain` for LIBERO's, and is otherwise asked for."""
    horizon: int | None = None
    """pi0.5: actions that are denoised together: a LeRobot config's, 10 for LIBERO, and otherwise
    asked for."""
    relative: tuple[bool, ...] | None = None
    """pi0.5: whether an action's numbers are offsets from the state, as with openpi's DeltaActions.
    Give one for all, or one for each. It is asked for where the robot may take absolute targets."""
    flow_steps: int | None = None
    """pi0.5: denoising steps; by default 5, or a LeRobot config's."""
    exact_gelu: bool | None = None
    """pi0.5: use the exact GELU, as RLinf's own model does, and not openpi's tanh form."""
    unsmoothed: tuple[str, ...] | None = None
    """pi0.5: cameras whose frames are shrunk without antialiasing, as CodeWorld-Safe does with
    `wrist_image`. By default none, or all for LeRobot's checkpoints."""

    def __post_init__(self) -> None:
        require_range(self, "chunk", "vision_heads", "horizon", "flow_steps", low=1, high=1024)

    def over(self, under: VlaOptions) -> VlaOptions:
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(under, **{name: value for name, value in given.items() if value is not None})


NO_OPTIONS = VlaOptions()
