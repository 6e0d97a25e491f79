"""Checking a recipe's flags for LeRobot against the demonstrations, with no robot at hand."""

from __future__ import annotations

import yaml

from oneiro.core.errors import OneiroError
from oneiro.data.dataset import Dataset
from oneiro.pipeline.robot.settings import RecordingSettings
from oneiro.robot.checks import camera_faults, refuse_robot

# Oneiro's strategy writes the datasets and calls the policy itself.
UNUSED = "--dataset.", "--inference.", "--rename_map=", "--interpolation_multiplier=", "--policy."
USED = "--policy.device=", "--policy.base=", "--policy.plugin="


def require_session_flags(robot: RecordingSettings, shown: Dataset, source: object) -> None:
    """What only the connected robot can say, such as its joints, is checked before it moves."""
    for flag in robot.flags:
        name, _, value = flag.partition("=")
        if flag.startswith(UNUSED) and not flag.startswith(USED):
            raise OneiroError(
                f"{source}: robot.flags holds {name}, which the residual method has no use for. "
                "Remove it. A video codec is set with --strategy.rgb_encoder.vcodec."
            )
        # Each arm of a pair may add cameras of its own, which LeRobot renames.
        if name == "--robot.cameras" and sum(".cameras=" in own for own in robot.flags) == 1:
            refuse_robot(_camera_faults(value, shown, source))


def _camera_faults(value: str, shown: Dataset, source: object) -> list[str]:
    try:
        cameras = yaml.safe_load(value)
    except (yaml.YAMLError, RecursionError):
        cameras = None
    if not isinstance(cameras, dict) or not all(isinstance(c, dict) for c in cameras.values()):
        raise OneiroError(
            f"{source}: --robot.cameras cannot be read. Write it as LeRobot takes it, such as "
            "{front: {type: opencv, index_or_path: 0, width: 640, height: 480, fps: 30}}."
        )
    offered = {}
    for name, camera in cameras.items():
        size = camera.get("height"), camera.get("width")
        is_stated = all(isinstance(side, int) for side in size)
        offered[str(name)] = size if is_stated else shown.camera_sizes.get(name, ())
    return camera_faults(shown.camera_sizes, offered)
