"""`oneiro fit policy`"""

from __future__ import annotations

from typing import Any

from oneiro.algorithms.fitting.settings import CloneSettings
from oneiro.api.fit_policy import FitPolicyOptions, fit_policy

Args, FUNCTION = FitPolicyOptions, fit_policy
SETTINGS = {"options": CloneSettings}
ESSENTIAL = (
    "init",
    "architecture",
    "steps",
    "successes_only",
    "state",
    "resume",
    "overwrite",
    "device",
)


def summarise(result: dict[str, Any]) -> str:
    return "Fitted {policy} to {episodes} episodes. `oneiro eval` measures it.".format(**result)
