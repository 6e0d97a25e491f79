"""Which of the two methods a run of `improve` uses."""

from __future__ import annotations

from typing import Any

from oneiro.core.errors import OneiroError

METHODS = "residual", "finetune"
FINETUNING_TABLES = "fit", "keyframes", "distill", "train"
# Only fine-tuning takes these, but they do not choose it.
FINETUNING_KEYS = (
    "collect", "clone", "audit", "robot", "clone_rounds", "clone_all", "scouting_rounds",
)  # fmt: skip


def method_of(settings: dict[str, Any], flag: str | None = None) -> str:
    """`settings` are a recipe's or a run's."""
    implied = "finetune" if settings.keys() & FINETUNING_TABLES else "residual"
    method = str(flag or settings.get("method", implied)).casefold()
    if method not in METHODS:
        raise OneiroError(f"method is {method!r:.60}, but must be residual or finetune.")
    return method


def refuse_finetuning_keys(table: dict[str, Any], source: object) -> None:
    if keys := [key for key in (*FINETUNING_TABLES, *FINETUNING_KEYS) if key in table]:
        raise OneiroError(
            f"{source}: '{keys[0]}' is a setting of fine-tuning, and the method is residual. "
            'Remove it, or set method = "finetune".'
        )
