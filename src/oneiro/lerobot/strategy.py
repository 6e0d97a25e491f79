"""`--strategy.type=oneiro`: a sitting at the robot, within `lerobot-rollout`."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from lerobot.configs.video import RGBEncoderConfig, rgb_encoder_defaults
from lerobot.rollout import RolloutContext, RolloutStrategy, RolloutStrategyConfig

from oneiro.core.errors import OneiroError
from oneiro.core.residual import LEROBOT_TYPE
from oneiro.lerobot.arm import LeRobotArm
from oneiro.lerobot.messages import exiting_on_error
from oneiro.lerobot.modeling_oneiro import OneiroPolicy
from oneiro.lerobot.recorder import LeRobotRecorder
from oneiro.robot.keys import Keys, unbuffered_terminal
from oneiro.robot.sitting import Sitting


@RolloutStrategyConfig.register_subclass(LEROBOT_TYPE)
@dataclass
class OneiroStrategyConfig(RolloutStrategyConfig):
    """It takes no --dataset flags, since trials alternate between two datasets."""

    # As --dataset.rgb_encoder of the other strategies.
    rgb_encoder: RGBEncoderConfig = field(default_factory=rgb_encoder_defaults)


class OneiroStrategy(RolloutStrategy):
    def setup(self, ctx: RolloutContext) -> None:
        """LeRobot's inference engine is not started, since the sitting calls the policies."""

    def run(self, ctx: RolloutContext) -> None:
        policy, flags = ctx.policy.policy, ctx.runtime.cfg
        with exiting_on_error(), unbuffered_terminal():
            if not isinstance(policy, OneiroPolicy):
                raise OneiroError(
                    "This strategy plays a folder that `oneiro improve` or `oneiro export` wrote. "
                    "Give that as --policy.path, or choose another --strategy.type."
                )
            if flags.interpolation_multiplier != 1:
                raise OneiroError("This strategy does not interpolate. Leave out that flag.")
            session = policy.session
            if flags.duration > 0 and session.datasets:
                raise OneiroError("Leave out --duration. robot.episode_seconds ends an episode.")
            if flags.duration > 0:
                session = replace(session, max_steps=math.ceil(flags.duration * flags.fps))
            arm = LeRobotArm(ctx, session)
            recorder = LeRobotRecorder(
                ctx.data.dataset_features, ctx.hardware.robot_wrapper.robot_type, round(flags.fps),
                self.config.rgb_encoder,
            )  # fmt: skip
            keys = Keys(ctx.runtime.shutdown_event.is_set)
            sitting = Sitting(session, policy.folder, policy.players, arm, recorder, keys)
            if not sitting.run(flags.task):
                raise SystemExit(1)

    def teardown(self, ctx: RolloutContext) -> None:
        """The sitting has taken the robot home, unless it was not safe to move."""
        self._teardown_hardware(ctx.hardware, return_to_initial_position=False)
