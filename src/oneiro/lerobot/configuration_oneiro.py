"""The flags `--policy.*`. All else about the policy is in Oneiro's own files."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NoReturn

from lerobot.configs import PreTrainedConfig

from oneiro.core.residual import LEROBOT_TYPE

NOT_TRAINABLE = "LeRobot can only run a residual. Train one with `oneiro improve`."


@PreTrainedConfig.register_subclass(LEROBOT_TYPE)
@dataclass
class OneiroConfig(PreTrainedConfig):
    # The base policy's folder if it has moved, or its plug-in or server.
    base: str | None = None
    # The plug-in that opens the base's folder, as module:factory.
    plugin: str | None = None
    # Set when the policy is loaded. LeRobot puts the robot's joints in this order.
    action_feature_names: list[str] | None = None

    @property
    def observation_delta_indices(self) -> None:
        return None

    @property
    def action_delta_indices(self) -> None:
        return None

    @property
    def reward_delta_indices(self) -> None:
        return None

    def get_optimizer_preset(self) -> NoReturn:
        raise NotImplementedError(NOT_TRAINABLE)

    def get_scheduler_preset(self) -> None:
        return None

    def validate_features(self) -> None:
        return None
