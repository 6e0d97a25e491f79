"""Runs of format version 1, whose `grpo.kl` weighed each step's part of a log-probability."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from oneiro.core.files import read_json
from oneiro.core.recipes import merged
from oneiro.core.records import from_plain
from oneiro.rl.settings import TrainSettings

FIRST_DEFAULTS = {"kl": 0.0, "deviation_floor": 0.25}


def kl_scale(settings: TrainSettings, architecture: str, steps: int) -> int:
    """How many times too small the KL was, for a policy that runs `steps` actions a call."""
    shared = settings.grpo.shared_noise and architecture != "openvla_oft"
    return steps**2 if shared or architecture == "mini" else steps


def stored_scale(record: Path, scale: int) -> int:
    """By which the weight in a run's record is too large."""
    return scale if read_json(record).get("format_version") == 1 else 1


def migrated(stored: dict[str, Any], scale: int = 1) -> dict[str, Any]:
    """The stored settings of `train`, as they must be given now to train the same."""
    grpo = retuned(stored)["grpo"]
    return merged(stored, {"grpo": grpo | {"kl": grpo["kl"] / scale}})


def retuned(stored: dict[str, Any]) -> dict[str, Any]:
    """Its own values of the settings whose defaults have changed since version 1."""
    given = stored.get("grpo")
    own = FIRST_DEFAULTS | (given if isinstance(given, dict) else {})
    return {"grpo": from_plain(dict[str, float], {key: own[key] for key in FIRST_DEFAULTS}, "grpo")}


def going_on(settings: TrainSettings, stored: dict[str, Any], scale: int) -> TrainSettings:
    """`stored` has been migrated. A script that resumes the run may go on giving the old weight."""
    weight = stored["grpo"]["kl"]
    if not math.isclose(settings.grpo.kl, weight * scale):
        return settings
    return replace(settings, grpo=replace(settings.grpo, kl=weight))
