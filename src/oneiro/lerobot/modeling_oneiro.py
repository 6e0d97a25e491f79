"""A residual with its base and its limits, as a LeRobot policy."""

from __future__ import annotations

import secrets
import sys
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from draccus.cfgparsing import load_config
from lerobot.configs import parser
from lerobot.policies import PreTrainedPolicy
from lerobot.rollout import RolloutConfig
from torch import Tensor

from oneiro.core.errors import OneiroError
from oneiro.core.hub import local_folder
from oneiro.core.interfaces import Scene
from oneiro.core.residual import LEROBOT_TYPE
from oneiro.data import layout
from oneiro.lerobot.configuration_oneiro import NOT_TRAINABLE, OneiroConfig
from oneiro.lerobot.messages import exiting_on_error
from oneiro.policies.plugins.naming import naming_plugins
from oneiro.policies.residual.naming import naming_base
from oneiro.robot.checks import rate_faults, refuse_robot
from oneiro.robot.controller import Controller, load_players
from oneiro.robot.session import PLAYER, Session, open_session


class OneiroPolicy(PreTrainedPolicy):
    config_class = OneiroConfig
    name = LEROBOT_TYPE

    def __init__(self, config: OneiroConfig, folder: Path) -> None:
        super().__init__(config)
        self.folder, self.session = folder, open_session(folder)
        if Path(sys.argv[0]).stem.replace("_", "-") == "lerobot-rollout":
            _check_flags(self.session, folder)
        # The folder may have come from anyone, so only the command line names code or a server.
        with naming_plugins(sys.argv[1:], config.plugin), naming_base(config.base):
            self.players = load_players(self.session, folder, str(config.device))
        config.action_feature_names = list(self.session.spec.action.names)
        self.reset()

    @classmethod
    def from_pretrained(
        cls, pretrained_name_or_path: str | Path, *, config: OneiroConfig | None = None, **_: object
    ) -> OneiroPolicy:
        with exiting_on_error():
            return cls(config or OneiroConfig(), local_folder(Path(pretrained_name_or_path)))

    def reset(self) -> None:
        self._controller: Controller | None = None

    def drop_queued_actions(self) -> None:
        self.reset()

    def select_action(self, batch: dict[str, Any], **_: object) -> Tensor:
        """[1, D], for one robot."""
        with exiting_on_error():
            if self._controller is None:
                task = batch["task"] if isinstance(batch["task"], str) else batch["task"][0]
                scene = Scene(secrets.randbits(32), 0)
                self._controller = Controller(self.players[PLAYER], scene, task)
            return torch.tensor(self._controller.step(_reading(batch)))[None]

    def predict_action_chunk(self, batch: dict[str, Any], **_: object) -> NoReturn:
        raise NotImplementedError(
            "A residual's limits need each action to follow the last. Use --inference.type=sync."
        )

    def forward(self, batch: dict[str, Any]) -> NoReturn:
        raise NotImplementedError(NOT_TRAINABLE)

    def get_optim_params(self) -> NoReturn:
        raise NotImplementedError(NOT_TRAINABLE)


def _check_flags(session: Session, folder: Path) -> None:
    """LeRobot tells a policy neither its rate nor its strategy, and the limits are per step."""
    stored = _stored_flags()
    fps = _last_flag("fps") or stored.get("fps") or RolloutConfig.fps
    refuse_robot(rate_faults(session, float(fps)))
    strategy = _last_flag("strategy.type") or stored.get("strategy", {}).get("type")
    if session.datasets and strategy != LEROBOT_TYPE:
        raise OneiroError(f"{folder} is a recording session. Add --strategy.type={LEROBOT_TYPE}.")


def _last_flag(name: str) -> str | None:
    """LeRobot obeys the last of a repeated flag, though its `parse_arg` gives the first."""
    tails = (sys.argv[start:] for start in range(len(sys.argv) - 1, 0, -1))
    return next(filter(None, (parser.parse_arg(name, tail) for tail in tails)), None)


def _stored_flags() -> dict[str, Any]:
    """Those of --config_path, which LeRobot has read already."""
    if not (path := parser.parse_arg("config_path")):
        return {}
    with Path(path).open() as file:
        return load_config(file, file=path) or {}


def _reading(batch: dict[str, Any]) -> dict[str, np.ndarray]:
    """Undoes LeRobot's conversion of [H, W, 3] bytes to [1, 3, H, W] floats from 0 to 1."""
    reading = {}
    for key, value in batch.items():
        if isinstance(value, Tensor) and (key == layout.STATE or value.ndim == 4):
            if len(value) != 1:
                raise OneiroError("A residual drives one robot at a time. Use a batch of 1.")
            row = value[0]
            if key != layout.STATE:
                row = (255 * row).round().byte().permute(1, 2, 0)
            reading[key] = row.cpu().numpy()
    return reading
