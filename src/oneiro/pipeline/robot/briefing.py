"""What a person should know before spending an afternoon at the robot."""

from __future__ import annotations

import math

from oneiro.core.limits import describe_limits
from oneiro.evaluation.comparison.schedule import Schedule, ScheduleSettings, plan_schedule
from oneiro.pipeline.plan import Plan
from oneiro.pipeline.robot.settings import Robot

# The trials are planned for this baseline and gain. Their power at a lesser one is shown too.
EXAMPLE_SUCCESS, LESSER_GAIN, EXAMPLE_GAIN = 0.4, 0.2, 0.3


def trial_schedule(plan: Plan, robot: Robot, gain: float = EXAMPLE_GAIN) -> Schedule:
    """They may stop early only where outcomes are given at the robot, and success is all."""
    recording = robot.recording
    settings = ScheduleSettings(
        success=EXAMPLE_SUCCESS, gain=gain, tasks=recording.tasks, scenes=plan.tables.eval.episodes,
        sequential=robot.is_limited and not recording.channels,
    )  # fmt: skip
    return plan_schedule(settings, plan.promotion_level)


def briefing(plan: Plan, robot: Robot) -> list[str]:
    recording, trials = robot.recording, plan.measured_episodes
    hours = math.ceil(plan.robot_minutes / 6) / 10
    chances = [
        f"{trial_schedule(plan, robot, gain).power:.0%} at {EXAMPLE_SUCCESS + gain:.0%}"
        for gain in (LESSER_GAIN, EXAMPLE_GAIN)
    ]
    notes = [
        f"Plan for up to {hours:.1f} hours at the robot: {sum(plan.recorded)} rollouts and at most "
        f"{trials} trials, each of up to {recording.episode_seconds:g} s and about "
        f"{recording.reset_seconds:g} s to lay out.",
        f"A verdict's trials take up to {plan.tables.eval.episodes} scenes. Against a baseline at "
        f"{EXAMPLE_SUCCESS:.0%}, a policy is promoted with a chance of about "
        f"{', and '.join(chances)}. eval.episodes sets them.",
    ]
    if not robot.is_limited:
        return [*notes, "Nothing limits a fine-tuned policy's motion. The residual method does."]
    limits = describe_limits(robot.limits, plan.env.spec.action.names)
    title = "The demonstrations limit the robot's motion, in its own units:"
    return [*notes, "\n  ".join([title, *limits])]
