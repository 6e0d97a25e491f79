"""`oneiro improve`. The package `oneiro.pipeline` does the work, and says where to read on."""

from __future__ import annotations

from typing import Any

from oneiro.algorithms.fitting.settings import CloneSettings, DistillSettings, WorldFitSettings
from oneiro.algorithms.grpo.settings import TrainSettings
from oneiro.api.improve import ImproveOptions, improve
from oneiro.cli.plan import describe_plan
from oneiro.cli.rounds import describe_rounds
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
    return describe_plan(result) if "dry_run" in result else describe_rounds(result)
