"""Checkpoints of a run. Each is also a policy's folder, which `eval` can measure.

There is no random state to save: every draw is derived from the seed and the iteration.
"""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from oneiro.backend.weights import read_tensors, write_tensors
from oneiro.core.errors import OneiroError
from oneiro.core.files import read_document, staged_folder, write_document
from oneiro.core.monitor import Monitor
from oneiro.policies.loading import load_policy
from oneiro.rl.grpo import Grpo
from oneiro.rl.settings import GrpoSettings
from oneiro.training.optimizers import load_optimizer_tensors, optimizer_tensors
from oneiro.training.run_folder import RunFolder

STATE_FILE, OPTIMIZER_FILE = "trainer/state.json", "trainer/optimizer.safetensors"


@dataclass
class TrainerState:
    iteration: int = 0
    """Iterations that are finished."""
    seconds: float = 0.0
    empty_streak: int = 0


def save_checkpoint(run: RunFolder, grpo: Grpo, state: TrainerState, keep: int) -> None:
    with staged_folder(run.checkpoints / f"{state.iteration:06d}") as folder:
        grpo.policy.save(folder)
        write_tensors(folder / OPTIMIZER_FILE, optimizer_tensors(grpo.optimizer))
        write_document(folder / STATE_FILE, "checkpoint", state)
    reached = [folder for folder in _checkpoints(run) if int(folder.name) <= state.iteration]
    for folder in reached[:-keep]:
        shutil.rmtree(folder)


def load_latest_checkpoint(
    run: RunFolder, settings: GrpoSettings, device: torch.device, monitor: Monitor
) -> tuple[Grpo, TrainerState] | None:
    for folder in run.checkpoints.glob(".*.partial"):
        monitor.warn(f"Skipping the incomplete checkpoint {folder}.")
        shutil.rmtree(folder)
    for folder in reversed(_checkpoints(run)):
        try:
            state = read_document(folder / STATE_FILE, "checkpoint", TrainerState)
            grpo = Grpo(load_policy(folder, device), settings)
            load_optimizer_tensors(grpo.optimizer, read_tensors(folder / OPTIMIZER_FILE))
        except OneiroError as error:
            monitor.warn(f"Skipping the incomplete checkpoint {folder}: {error}")
        else:
            return grpo, state
    return None


def _checkpoints(run: RunFolder) -> list[Path]:
    folders = [path for path in run.checkpoints.glob("*") if path.name.isdecimal()]
    return sorted(folders, key=lambda folder: int(folder.name))
