"""`oneiro eval`"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from oneiro.api.evaluate import EvalOptions, EvalProtocol, evaluate
from oneiro.cli.scores import describe_ranking, describe_scores

Args, FUNCTION = EvalOptions, evaluate
SETTINGS = {"options": EvalProtocol}
ESSENTIAL = "baseline", "episodes", "seed", "safety_budget", "out", "resume", "device"


def summarise(result: dict[str, Any]) -> str:
    if result["source"] == "imagined":
        return describe_ranking(result)
    saved = f"Saved to {result['saved_to']}." if "saved_to" in result else "Pass --out to save it."
    if videos := result.get("violation_videos"):
        saved += (
            f" Videos of violations are in {Path(result['saved_to'], videos[0]['file']).parent}."
        )
    lines = [describe_scores(result), saved]
    if published := result.get("published"):
        lines.insert(
            1,
            "Published for this recipe: {baseline:.1%} before, {policy:.1%} after.".format(
                **published
            ),
        )
    return "\n".join(lines)
