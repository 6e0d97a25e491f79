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
    lines = [describe_scores(result)]
    if published := result.get("published"):
        text = "Published for this recipe: {baseline:.1%} before, {policy:.1%} after."
        lines.append(text.format(**published))
    saved = f"Saved to {result['saved_to']}." if "saved_to" in result else "Pass --out to save it."
    if videos := result.get("violation_videos"):
        folder = Path(result["saved_to"], videos[0]["file"]).parent
        saved += f" Videos of violations are in {folder}."
    return "\n".join([*lines, saved])
