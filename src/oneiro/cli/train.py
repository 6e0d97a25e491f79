"""`oneiro train`"""

from __future__ import annotations

import json
from typing import Any

from oneiro.algorithms.grpo.settings import TrainSettings
from oneiro.algorithms.residual.settings import ResidualTrainSettings
from oneiro.api.train import TrainOptions, train

Args, FUNCTION = TrainOptions, train
SETTINGS = {
    "in a latent world model": ResidualTrainSettings,
    "in a video world model": TrainSettings,
}
ESSENTIAL = (
    "world",
    "policy",
    "recipe",
    "iterations",
    "safety_budget",
    "dry_run",
    "resume",
    "device",
)
SHORT_HELP = {
    "world": "A latent world model trains a residual, and a video one the policy's own weights.",
    "policy": "The policy to improve; by default the one that a latent world model was fitted for.",
    "iterations": "How long to train, in a latent or a video world model.",
}


def summarise(result: dict[str, Any]) -> str:
    if "dry_run" in result:
        settings = json.dumps(result["settings"], indent=2, ensure_ascii=False)
        opening = f"The inputs fit together. Training on {result['device']} would use:"
        return "\n".join([opening, settings, *(_forecast(result) if "memory" in result else ())])
    is_grpo = "imagined_frames_per_second" in result
    lines = _describe_grpo(result) if is_grpo else _describe_residual(result)
    return "\n".join([*lines, "Only `oneiro eval --baseline` can say whether it is better."])


def _describe_residual(result: dict[str, Any]) -> list[str]:
    trained = "Trained the residual {policy} for {iterations} iterations in {seconds:.0f} s."
    return [
        trained.format(**result),
        "Imagined success went from {success_before:.0%} to {success:.0%}, estimated from "
        "{episodes} recorded episodes.".format(**result["imagined"]),
    ]


def _describe_grpo(result: dict[str, Any]) -> list[str]:
    lines = [
        "Trained {policy} for {iterations} iterations in {seconds:.0f} s, imagining "
        "{imagined_frames_per_second:,.0f} frames/s.".format(**result)
    ]
    for source in ("imagined", "measured"):
        if source in result:
            change = "from {success_before:.0%} to {success:.0%} over {episodes} episodes"
            lines.append(f"{source.capitalize()} success went {change.format(**result[source])}.")
    return lines


def _forecast(result: dict[str, Any]) -> list[str]:
    memory = result["memory"]
    lines = [
        f"By calculation it needs {memory['peak_bytes'] / 2**30:.1f} GiB on each device, "
        f"with offload {memory['offload']} and micro-batch {memory['micro_batch'] or 'any'}."
    ]
    if hours := result["h100_hours"]:
        lines.append(
            f"By calculation it takes up to {hours:,.1f} hours on {result['ranks']} x H100. "
            "Episodes that succeed early, and groups with nothing to teach, make it shorter."
        )
    return lines
