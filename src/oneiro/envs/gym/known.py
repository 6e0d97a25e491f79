"""What LeRobot's simulators leave unsaid, or say wrongly. Names are those of their datasets."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Known:
    arguments: dict[str, Any] = field(default_factory=dict)
    """For `gymnasium.make`."""
    metadata: dict[str, Any] = field(default_factory=dict)
    cameras: dict[str, str] = field(default_factory=dict)
    """A picture's name in the observation, and in datasets."""
    ranges: tuple[tuple[float, float], ...] = ()
    """Of each action, where the declared space is not what the env takes."""


_WITH_PIXELS = {"obs_type": "pixels_agent_pos"}
# As limited by the motors of gym-aloha's model, in radians. A gripper is open at 1.
_VIPER_X = {
    "waist": (-3.14158, 3.14158),
    "shoulder": (-1.85005, 1.25664),
    "elbow": (-1.76278, 1.6057),
    "forearm_roll": (-3.14158, 3.14158),
    "wrist_angle": (-1.8675, 2.23402),
    "wrist_rotate": (-3.14158, 3.14158),
    "gripper": (0.0, 1.0),
}


def _targets(names: list[str], instruction: str) -> dict[str, Any]:
    kinds = ["absolute"] * len(names)
    named = {"action_names": names, "state_names": names}
    return named | {"action_kinds": kinds, "instruction": instruction}


def _aloha(instruction: str) -> Known:
    names = [f"{side}_{joint}" for side in ("left", "right") for joint in _VIPER_X]
    return Known(_WITH_PIXELS, _targets(names, instruction), ranges=2 * tuple(_VIPER_X.values()))


KNOWN = {
    "gym_pusht/PushT-v0": Known(
        _WITH_PIXELS,
        _targets(["motor_0", "motor_1"], "Push the T-shaped block onto the T-shaped target."),
        cameras={"pixels": "observation.image"},
    ),
    "gym_aloha/AlohaInsertion-v0": _aloha("Insert the peg into the socket."),
    "gym_aloha/AlohaTransferCube-v0": _aloha(
        "Pick up the cube with the right arm and transfer it to the left arm."
    ),
}
