"""Every architecture of policy. A new one is a module of its own and one entry here."""

from __future__ import annotations

from dataclasses import dataclass

from oneiro.core.errors import OneiroError


@dataclass(frozen=True)
class Architecture:
    """What is known of an architecture before its code, and so PyTorch, is imported."""

    checkpoint: str
    """Its subclass of `PolicyCheckpoint`, as `module:Class`."""
    tensor: str | None = None
    """Part of a tensor's name, by which a checkpoint that Oneiro did not write is recognised."""
    in_lerobot: bool = False
    """Whether LeRobot has a type of policy with the same name, whose checkpoints it reads."""
    creatable: bool = False
    """Whether `fit policy --architecture` can make a new one."""
    reads_state: bool = True
    """Whether a new one can be given the robot's state."""
    tiny: bool = False
    """Whether it acts faster on the CPU, and fits on a GPU beside any world model."""


BUILT_IN, PLUGIN, RESIDUAL = "mini", "plugin", "residual"
# Any checkpoint that LeRobot itself runs. Like a residual it only acts, so it has no entry below.
LEROBOT = "lerobot"
# The first `tensor` that matches wins. SmolVLA has pi0.5's too, so it comes before pi0.5.
ARCHITECTURES = {
    BUILT_IN: Architecture("oneiro.policies.mini:MiniCheckpoint", creatable=True, tiny=True),
    "openvla_oft": Architecture(
        "oneiro.policies.openvla.checkpoint:OpenVlaCheckpoint",
        tensor="vision_backbone.",
        creatable=True,
        reads_state=False,
    ),
    "smolvla": Architecture(
        "oneiro.policies.smolvla.checkpoint:SmolVlaCheckpoint",
        tensor="vlm_with_expert.",
        in_lerobot=True,
    ),
    "pi05": Architecture(
        "oneiro.policies.pi05.checkpoint:Pi05Checkpoint",
        tensor="action_in_proj.",
        in_lerobot=True,
        creatable=True,
    ),
    PLUGIN: Architecture("oneiro.policies.plugins.checkpoint:PluginCheckpoint"),
}


def require_creatable(architecture: str, with_state: bool) -> None:
    creatable = [name for name, entry in ARCHITECTURES.items() if entry.creatable]
    if architecture not in creatable:
        raise OneiroError(
            f"--architecture is {architecture!r:.60}. Choose one of {', '.join(creatable)}."
        )
    if with_state and not ARCHITECTURES[architecture].reads_state:
        raise OneiroError(f"A new {architecture} reads no state. Leave out --state.")
