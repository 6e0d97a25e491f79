"""The supervised training loop: a schedule in steps or seconds, CUDA graphs, and resuming."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from oneiro.backend.graphs import capture
from oneiro.backend.weights import read_tensors, write_tensors
from oneiro.core.errors import OneiroError
from oneiro.core.monitor import Monitor
from oneiro.training.optimizers import FitOptimizer

WARM_UP_SHARE = 0.02
DECAY_SHARE = 0.6
SAVE_EVERY_SECONDS = 60
# Reading the loss waits for the GPU, so it is not read at every step.
GPU_STEPS_PER_LOOK = 25


# From the share of the fit that is done, as a tensor on the device, to a fresh batch's loss.
BatchLoss = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Schedule:
    """Fitting ends at `steps` or after `seconds`, and the rate decays to meet the earlier."""

    steps: int
    rate: float
    seconds: float = math.inf
    muon: bool = True


@dataclass(frozen=True)
class FitSummary:
    steps: int
    seconds: float


def fit(
    name: str,
    model: nn.Module,
    batch_loss: BatchLoss,
    schedule: Schedule,
    monitor: Monitor,
    checkpoint: Path | None = None,
) -> FitSummary:
    """`batch_loss` draws its own batch, and on a GPU must never wait for the device.

    Training continues from `checkpoint` if that exists, and is saved there as it goes.
    """
    optimizer = FitOptimizer(model, schedule.muon)
    steps, seconds = 0, 0.0
    if checkpoint and checkpoint.is_file():
        steps, seconds = _restore(checkpoint, model, optimizer)

    def share_done() -> float:
        return max(steps / schedule.steps, seconds / schedule.seconds)

    done_on_device = torch.zeros_like(optimizer.rate)

    def eager_step() -> Tensor:
        loss = batch_loss(done_on_device)
        optimizer.step(loss)
        return loss.detach()

    on_gpu = optimizer.rate.is_cuda
    # The rate is still 0, so capturing moves no weight.
    take_step = capture(eager_step) if on_gpu and share_done() < 1 else eager_step
    began, saved_at = time.monotonic() - seconds, seconds
    with monitor.task(name, 1.0, share_done()) as progress:
        while (done := share_done()) < 1:
            warm_up = min(1.0, (done + 1 / schedule.steps) / WARM_UP_SHARE)
            optimizer.rate.fill_(schedule.rate * warm_up * min(1.0, (1 - done) / DECAY_SHARE))
            done_on_device.fill_(done)
            burst = min(GPU_STEPS_PER_LOOK, 1 + schedule.steps // 200) if on_gpu else 1
            for _ in range(min(burst, schedule.steps - steps)):
                loss, steps = take_step(), steps + 1
            if not math.isfinite(value := loss.item()):
                raise OneiroError(
                    f"The {name} loss became {value} at step {steps}. Lower its rate."
                )
            seconds = time.monotonic() - began
            progress(min(1.0, share_done()), f"step {steps}, loss {value:.4g}")
            if checkpoint and (seconds - saved_at > SAVE_EVERY_SECONDS or share_done() >= 1):
                _save(checkpoint, model, optimizer, steps, seconds)
                saved_at = seconds
    model.zero_grad(set_to_none=True)
    return FitSummary(steps, seconds)


def fit_what_fits(
    name: str,
    model: nn.Module,
    loss_for: Callable[[int], BatchLoss],
    batch: int,
    schedule: Schedule,
    monitor: Monitor,
    checkpoint: Path | None = None,
) -> tuple[FitSummary, int]:
    """`fit`, halving the batch until the GPU has room. Also returns the batch that it took."""
    while batch:
        try:
            return fit(name, model, loss_for(batch), schedule, monitor, checkpoint), batch
        except torch.OutOfMemoryError:
            batch //= 2  # Retrying in here would keep the failed step's tensors alive.
        monitor.info(f"Training the {name} does not fit the GPU's memory. Halving its batch.")
    raise OneiroError(
        f"The GPU has no room to train the {name} on even one example. Free its memory, or use a "
        "larger one."
    )


def _changing(model: nn.Module) -> dict[str, Tensor]:
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    return {name: tensor for name, tensor in model.state_dict().items() if name not in frozen}


def _save(
    path: Path, model: nn.Module, optimizer: FitOptimizer, steps: int, seconds: float
) -> None:
    weights = {f"model.{name}": tensor for name, tensor in _changing(model).items()}
    position = {"steps": torch.tensor(steps), "seconds": torch.tensor(seconds, dtype=torch.float64)}
    write_tensors(path, weights | optimizer.state_tensors() | position)


def _restore(path: Path, model: nn.Module, optimizer: FitOptimizer) -> tuple[int, float]:
    tensors = read_tensors(path)
    model.load_state_dict({n: tensors[f"model.{n}"] for n in _changing(model)}, strict=False)
    optimizer.load_state_tensors(tensors)
    torch.manual_seed(torch.initial_seed() + int(tensors["steps"]))  # Do not repeat early batches.
    return int(tensors["steps"]), float(tensors["seconds"])
