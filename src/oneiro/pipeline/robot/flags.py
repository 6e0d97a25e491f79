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
CAMERAS = "--robot.cameras="


def require_session_flags(robot: RecordingSettings, dataset: Dataset, source: str) -> None:
    """What only the connected robot can say, such as its joints, is checked before it moves."""
    for flag in robot.flags:
        name = flag.partition("=")[0]
        if flag.startswith(UNUSED) and not flag.startswith(USED):
            raise OneiroError(
                f"{source}: robot.flags holds {name}, which the residual method has no use for. "
                "Remove it. A video codec is set with --strategy.rgb_encoder.vcodec."
            )
    refuse_robot(flagged_camera_faults(robot, dataset))


def flagged_camera_faults(robot: RecordingSettings, dataset: Dataset) -> list[str]:
    flags = [flag for flag in robot.flags if ".cameras=" in flag]
    # Each arm of a pair may add cameras of its own, which LeRobot renames.
    if len(flags) != 1 or not flags[0].startswith(CAMERAS):
        return []
    try:
        cameras = yaml.safe_load(flags[0].removeprefix(CAMERAS))
    except (yaml.YAMLError, RecursionError):
        cameras = None
    if not isinstance(cameras, dict) or not all(isinstance(c, dict) for c in cameras.values()):
        return [
            "its --robot.cameras are not written as LeRobot takes them, such as "
            "{front: {type: opencv, index_or_path: 0, width: 640, height: 480, fps: 30}}"
        ]
    offered = {}
    for name, camera in cameras.items():
        size = camera.get("height"), camera.get("width")
        is_stated = all(isinstance(side, int) for side in size)
        offered[str(name)] = size if is_stated else dataset.camera_sizes.get(name, ())
    return camera_faults(dataset.camera_sizes, offered)
