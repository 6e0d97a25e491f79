"""Checkpoints of a run. Each is also a policy's folder, which `eval` can measure.

There is no random state to save: every draw is derived from the seed and the iteration. All ranks
call these functions, and any number of ranks can resume from what another number saved.
"""

from __future__ import annotations

import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from oneiro.algorithms.grpo.constraint import ConstraintState
from oneiro.algorithms.grpo.worker import Worker
from oneiro.backend.weights import non_finite, read_tensors, refuse_faults, write_tensors
from oneiro.core.errors import OneiroError
from oneiro.core.files import read_document, remove, staged_folder, write_document
from oneiro.core.monitor import Monitor
from oneiro.runs.folder import RunFolder
from oneiro.training.optimizers import load_optimizer_tensors, optimizer_tensors
from oneiro.training.parallel import is_sharded, placed_like, whole
from oneiro.training.ranks import Ranks

STATE_FILE, OPTIMIZER_FILE = "trainer/state.json", "trainer/optimizer.safetensors"
SHARDS_FOLDER = "trainer/shards"
MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass
class TrainerState:
    iteration: int = 0
    """Iterations that are finished."""
    seconds: float = 0.0
    empty_streak: int = 0
    constraint: ConstraintState = field(default_factory=ConstraintState)


@contextmanager
def staged_by_all(out: Path, ranks: Ranks) -> Iterator[Path]:
    with staged_folder(out) if ranks.leads else nullcontext() as folder:
        yield Path(ranks.of_first(str(folder)))
        ranks.wait()


def save_policy(worker: Worker, folder: Path) -> None:
    """Tensors go to the host one by one, so that the GPU never holds a second copy."""
    policy, leads = worker.policy, worker.ranks.leads
    gathered = ((name, whole(weight.detach())) for name, weight in policy.changes().items())
    changes = {name: tensor.cpu() for name, tensor in gathered if leads}
    if leads:
        policy.save(folder, changes)


def save_checkpoint(run: RunFolder, worker: Worker, state: TrainerState, keep: int) -> None:
    tensors = optimizer_tensors(worker.grpo.optimizer)
    shards = {name: tensors.pop(name) for name in list(tensors) if is_sharded(tensors[name])}
    with staged_by_all(run.checkpoints / f"{state.iteration:06d}", worker.ranks) as folder:
        save_policy(worker, folder)
        if worker.ranks.leads:
            if not (exact_weights := folder / worker.policy.changes_file).exists():
                write_tensors(exact_weights, worker.policy.changes())
            write_tensors(folder / OPTIMIZER_FILE, tensors)
            write_document(folder / STATE_FILE, "checkpoint", state)
        if shards:
            _write_shards(folder / SHARDS_FOLDER, shards)
    reached = [folder for folder in run.saved_checkpoints() if int(folder.name) <= state.iteration]
    for folder in reached[:-keep] if worker.ranks.leads else ():
        remove(folder)


@torch.no_grad()
def restore_latest_checkpoint(
    run: RunFolder, worker: Worker, monitor: Monitor
) -> TrainerState | None:
    for folder in run.checkpoints.glob(".*.partial") if worker.ranks.leads else ():
        if not folder.match("*.removed.partial"):
            monitor.warn(f"Skipping the incomplete checkpoint {folder}.")
        shutil.rmtree(folder)
    file, weights = worker.policy.changes_file, worker.policy.changes()
    for folder in reversed(run.saved_checkpoints()):
        try:
            state = read_document(folder / STATE_FILE, "checkpoint", TrainerState)
            stored = _read_weights(folder / file, weights)
            moments, fault = _read_optimizer(folder, worker.grpo.parameters), None
        except OneiroError as error:
            fault = str(error)
        if fault := next(filter(None, worker.ranks.gather(fault)), None):
            monitor.warn(f"Skipping the incomplete checkpoint {folder}: {fault}")
            continue
        for name, weight in weights.items():
            weight.copy_(placed_like(stored[name], weight))
        load_optimizer_tensors(worker.grpo.optimizer, moments)
        return state
    return None


def _read_weights(path: Path, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    stored = read_tensors(path)
    shapes = {name: tensor.shape for name, tensor in stored.items()}
    wrong = [name for name, weight in weights.items() if shapes.get(name) != weight.shape]
    refuse_faults(path, [f"{name} is missing or misshapen" for name in wrong])
    refuse_faults(path, non_finite(stored))
    return stored


def _read_optimizer(folder: Path, weights: Sequence[Tensor]) -> dict[str, Tensor]:
    tensors = read_tensors(folder / OPTIMIZER_FILE)
    owners = {
        f"state.{number}.{moment}": weight
        for number, weight in enumerate(weights)
        for moment in MOMENTS
        if f"state.{number}.step" in tensors
    }
    tensors |= {n: placed_like(tensors[n], weight) for n, weight in owners.items() if n in tensors}
    if shards := {n: torch.zeros_like(weight) for n, weight in owners.items() if n not in tensors}:
        _read_shards(folder / SHARDS_FOLDER, shards)
    return tensors | shards


def _write_shards(folder: Path, tensors: dict[str, Tensor]) -> None:
    """All ranks must call it, and any number of ranks can read the result.

    It uses the Hugging Face storage, since that is safetensors, and the default one is a pickle.
    """
    import torch.distributed.checkpoint as dcp

    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    try:
        dcp.save(tensors, storage_writer=writer)
    except dcp.CheckpointException:
        raise OneiroError(f"{folder} could not be written. Check the disk's free space.") from None


def _read_shards(folder: Path, into: dict[str, Tensor]) -> None:
    import torch.distributed.checkpoint as dcp

    reader = dcp.HuggingFaceStorageReader(str(folder))
    try:
        with warnings.catch_warnings(action="ignore"):  # That it runs in one process.
            dcp.load(into, storage_reader=reader, no_dist=True)
    except (dcp.CheckpointException, Exception):  # The first is no Exception.
        raise OneiroError(f"{folder} is damaged or incomplete.") from None
