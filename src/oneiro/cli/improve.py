"""`oneiro improve`"""

from __future__ import annotations

import json
from typing import Any

from oneiro.algorithms.fitting.settings import CloneSettings, DistillSettings, WorldFitSettings
from oneiro.algorithms.grpo.settings import TrainSettings
from oneiro.api.improve import ImproveOptions, improve
from oneiro.cli.rounds import describe_plan, describe_rounds, in_rounds
from oneiro.data.settings import KeyframeSettings
from oneiro.evaluation.settings import AuditSettings, EvalSettings
from oneiro.pipeline.finetune.settings import FinetuneOnlyFlags
from oneiro.pipeline.residual.settings import ResidualRecipe
from oneiro.pipeline.robot.settings import RecordingSettings
from oneiro.pipeline.settings import FinalSettings
from oneiro.rollout.settings import CollectSettings

Args, FUNCTION = ImproveOptions, improve
SETTINGS = {"options": ResidualRecipe, "with --method finetune": FinetuneOnlyFlags}
ESSENTIAL = "env", "policy", "budget", "method", "datasets", "safety_budget", "dry_run", "resume"
TABLES = {
    "demonstrations": CollectSettings,
    "baseline": CloneSettings,
    "eval": EvalSettings,
    "final": FinalSettings,
    "collect": CollectSettings,
    "clone": CloneSettings,
    "fit": WorldFitSettings,
    "keyframes": KeyframeSettings,
    "audit": AuditSettings,
    "distill": DistillSettings,
    "train": TrainSettings,
    "robot": RecordingSettings,
}
NOTES = (
    "\nEvery key of a recipe's other tables is a flag too, as in --eval.episodes 200 or",
    "--train.grpo.rate 1e-4. Their keys are the options of the command that they are for. They are",
    f"{', '.join(TABLES)}.",
)


def summarise(result: dict[str, Any]) -> str:
    if "dry_run" not in result:
        return describe_rounds(result)
    if result["settings"]["method"] == "residual":
        return describe_plan(result)
    return json.dumps(result["settings"], indent=2, ensure_ascii=False) + (
        f"\nThe inputs fit together. The run would record {in_rounds(result['recorded_episodes'])}"
        f", and promote at p < {result['promotion_level']:.2g}."
    )
