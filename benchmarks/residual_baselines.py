"""A weak Meta-World policy, chosen by a rule that knows nothing of the method."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

import torch

from oneiro.algorithms.fitting.cloning import clone_policy
from oneiro.algorithms.fitting.settings import CloneSettings
from oneiro.core.errors import NothingToLearnError
from oneiro.core.files import copy_folder
from oneiro.envs.kind import EnvKind
from oneiro.evaluation.real.evaluate import evaluate
from oneiro.evaluation.settings import EvalSettings
from oneiro.policies.config import MiniSize
from oneiro.rollout.collect import collect
from oneiro.rollout.settings import CollectSettings

DEMONSTRATIONS = 1, 2, 5, 10, 20, 50
ENOUGH, VALIDATION_SCENES = 0.2, 50
DEMONSTRATION_SEED, VALIDATION_SEED = 100, 200
CLONING = CloneSettings(
    state=True, successes_only=True, size=MiniSize(chunk=4, depth=1), steps=2500, batch=64, shift=2
)


def make_baseline(
    env: EnvKind, folder: Path, device: torch.device, workers: int, cloning: CloneSettings = CLONING
) -> None:
    """Leaves in `folder/baseline` the clone of the fewest demonstrations that is good enough."""
    shown, clone, tried = folder / "demonstrations", folder / "clone", {}
    recording = CollectSettings(policy="expert", seed=DEMONSTRATION_SEED, frames="png")
    validation = EvalSettings(policy=str(clone), episodes=VALIDATION_SCENES, seed=VALIDATION_SEED)
    for count in DEMONSTRATIONS:
        collect(env, replace(recording, episodes=count), shown, workers=workers, resume=True)
        try:
            clone_policy([shown], cloning, clone, device, overwrite=True)
        except NothingToLearnError:
            continue
        tried[count] = evaluate(env, validation, None, workers=workers, device=str(device)).success
        print(env.name, tried, flush=True)
        if tried[count] >= ENOUGH:
            break
    (folder / "baseline.json").write_text(json.dumps(tried))
    copy_folder(clone, folder / "baseline")
