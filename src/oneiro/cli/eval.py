"""`oneiro eval`"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from oneiro.cli.options import OnDevice, Parallel, Writing, settings_in
from oneiro.cli.scores import describe_scores
from oneiro.cli.terminal import Terminal
from oneiro.evaluation.settings import EvalSettings
from oneiro.training.run_folder import run_holding


@dataclass(frozen=True, kw_only=True)
class Args(Writing, OnDevice, Parallel, EvalSettings):
    env: Positional[str]
    """The real environment: tabletop."""
    out: Path | None = None
    """Where to save the result and videos. For a run's policy, a new folder in that run."""


def run(args: Args) -> dict[str, Any]:
    from oneiro.envs.registry import find_env
    from oneiro.evaluation.evaluate import evaluate

    holder = None if args.out else run_holding(Path(args.policy))
    with holder.new_evaluation() if holder else nullcontext(args.out) as out:
        return evaluate(
            find_env(args.env),
            settings_in(args, EvalSettings),
            out,
            workers=args.worker_count,
            device=args.device,
            overwrite=args.overwrite,
            monitor=Terminal(),
        ).to_json()


def summarise(result: dict[str, Any]) -> str:
    saved = f"Saved to {result['saved_to']}." if "saved_to" in result else "Pass --out to save it."
    return f"{describe_scores(result)}\n{saved}"
