"""The policy takes and gives the robot's own units, so its processors do nothing."""

from __future__ import annotations

from typing import Any

from lerobot.processor.factory import make_policy_processor_pipelines


def make_oneiro_pre_post_processors_from_pretrained(**_: object) -> Any:
    return make_policy_processor_pipelines([], [])
