"""`oneiro fit policy`"""

from __future__ import annotations

from typing import Any

from oneiro.algorithms.fitting.settings import CloneSettings
from oneiro.api.fit_policy import FitPolicyOptions, fit_policy

Args, FUNCTION = FitPolicyOptions, fit_policy
SETTINGS = {"options": CloneSettings}
ESSENTIAL = (
    "init",
    "teacher",
    "architecture",
    "steps",
    "successes_only",
    "state",
    "resume",
    "overwrite",
    "device",
)


def summarise(result: dict[str, Any]) -> str:
    if "teacher" in result:
        return (
            "Distilled {teacher} into {policy}, on {frames} frames of {episodes} episodes. This is "
            "a new policy, and nothing has measured it. In a simulator, run `oneiro eval ENV "
            "--policy {policy} --baseline {base}`. On a robot, plan trials with `oneiro schedule`."
        ).format(**result)
    return "Fitted {policy} to {episodes} episodes. `oneiro eval` measures it.".format(**result)
