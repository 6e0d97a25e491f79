"""The supervised training loop: a schedule in steps or seconds, CUDA graphs, and resuming."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
from torch import Tensor, nn

from oneiro.backend.graphs import capture
from oneiro.backend.weights import read_tensors, write_tensors
from oneiro.core.errors import OneiroError
from oneiro.core.interrupts import deferred_interrupt
from oneiro.core.monitor import Monitor
from oneiro.training.optimizers import WEIGHT_DECAY, FitOptimizer
from oneiro.training.parallel import Replicated
from oneiro.training.ranks import Ranks
from oneiro.training.selection import Selection

WARM_UP_SHARE = 0.02
DECAY_SHARE = 0.6
# A checkpoint is written this often, unless that would take more than a share of the time.
SAVE_EVERY_SECONDS, SAVING_SHARE = 60, 0.05
# Reading the loss waits for the GPU, so it is not read at every step.
GPU_STEPS_PER_READ = 25
CHECKS = 10
ESTIMATE_AFTER_SECONDS = 5


# From the share of the fit that is done, as a tensor on the device, to a fresh batch's loss.
BatchLoss = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Schedule:
    """Fitting ends at `steps` or after `seconds`. The learning rate decays to meet the earlier."""

    steps: int
    learning_rate: float
    seconds: float = math.inf
    muon: bool = True
    ema: float = 0.0
    weight_decay: float = WEIGHT_DECAY


@dataclass(frozen=True)
class Setup:
    checkpoint: Path | None = None
    """Training continues from it if it exists, and is saved there as it goes."""
    renew: Callable[[int], bool] = lambda steps: False
    """Given the steps so far, it may replace the tensors that batches come from, and says so."""
    held_out_loss: Callable[[], float] | None = None
    """With it, the fit ends with the weights that did best."""
    ranks: Ranks | None = None
    """All of them call `fit`, and their gradients are averaged. The first ends with the result."""
    graphed: bool = True


@dataclass(frozen=True)
class FitSummary:
    steps: int
    seconds: float
    curve: tuple[tuple[int, float], ...] = ()
    """Steps, and the held-out loss there."""


def fit(
    name: str,
    model: nn.Module,
    batch_loss: BatchLoss,
    schedule: Schedule,
    monitor: Monitor,
    setup: Setup = Setup(),
) -> FitSummary:
    """`batch_loss` draws its own batch, and on a GPU must never wait for the device."""
    try:
        return _Fit(name, model, batch_loss, schedule, monitor, setup).run()
    finally:
        model.zero_grad(set_to_none=True)


def fit_what_fits(
    name: str,
    model: nn.Module,
    loss_for: Callable[[int], BatchLoss],
    batch: int,
    schedule: Schedule,
    monitor: Monitor,
    setup: Setup = Setup(),
) -> tuple[FitSummary, int]:
    """`fit`, halving the batch until the GPU has room. Also returns the batch that it took."""
    while batch:
        try:
            return fit(name, model, loss_for(batch), schedule, monitor, setup), batch
        except torch.OutOfMemoryError:
            batch //= 2  # Retrying in here would keep the failed step's tensors alive.
        if setup.ranks and setup.ranks.count > 1:  # The others could not follow a retry.
            raise OneiroError(f"The GPU has no room to train the {name}. Lower its batch.")
        monitor.info(f"Training the {name} does not fit the GPU's memory. Halving its batch.")
    raise OneiroError(
        f"The GPU has no room to train the {name} on even one example. Free its memory, or use a "
        "larger one."
    )


class _Fit:
    def __init__(
        self,
        name: str,
        model: nn.Module,
        batch_loss: BatchLoss,
        schedule: Schedule,
        monitor: Monitor,
        setup: Setup,
    ) -> None:
        self._name, self._schedule, self._monitor, self._setup = name, schedule, monitor, setup
        self._optimizer = FitOptimizer(model, schedule.muon, schedule.weight_decay)
        self._ranks = ranks = setup.ranks or Ranks(self._optimizer.learning_rate.device)
        self._loss = Replicated(batch_loss, model).forward if ranks.count > 1 else batch_loss
        self._weights = _changing(model)
        choices = (schedule.ema, setup.held_out_loss) if ranks.leads else (0.0, None)
        self._selection = Selection(self._weights, *choices)
        self._steps, self._seconds, self._finished = 0, 0.0, False
        self._renewed_at = 0
        if setup.checkpoint and setup.checkpoint.is_file():
            self._restore(read_tensors(setup.checkpoint))

    def run(self) -> FitSummary:
        if not self._finished:
            with deferred_interrupt() as interrupted:
                self._train(interrupted)
                if self._done() >= 1:
                    self._selection.settle(self._steps)
                    self._finished = True
                self._save()
        return FitSummary(self._steps, self._seconds, tuple(self._selection.curve))

    def _train(self, interrupted: threading.Event) -> None:
        done_on_device = torch.zeros_like(self._optimizer.learning_rate)
        self._renew()
        take_step = self._stepper(done_on_device)
        began, first = time.monotonic() - self._seconds, (self._steps, self._seconds)
        save_at, estimated = self._seconds + SAVE_EVERY_SECONDS, False
        with self._monitor.task(self._name, 1.0, self._done()) as progress:
            while (done := self._done()) < 1:
                if self._renew():
                    del take_step  # A graph holds its memory, and the old tensors' addresses.
                    take_step = self._stepper(done_on_device)
                done_on_device.fill_(done)
                loss = self._burst(take_step, done)
                self._selection.follow(self._steps)
                reports = self._ranks.gather((time.monotonic() - began, interrupted.is_set()))
                self._seconds = reports[0][0]
                if int(CHECKS * self._done()) > int(CHECKS * done):
                    self._selection.check(self._steps)
                note = f"step {self._steps}, loss {loss:.4g}"
                if self._selection.curve:
                    note += f", held out {self._selection.curve[-1][1]:.4g}"
                progress(self._done(), note, {"loss": loss})
                if any(stopping for _, stopping in reports):
                    interrupted.set()
                    return
                if not estimated:
                    estimated = self._estimate(self._steps - first[0], self._seconds - first[1])
                if self._seconds > save_at and self._done() < 1:
                    self._save()
                    spent = time.monotonic() - began - self._seconds
                    save_at = self._seconds + max(SAVE_EVERY_SECONDS, spent / SAVING_SHARE)

    def _renew(self) -> bool:
        if renewed := self._setup.renew(self._steps):
            self._renewed_at = self._steps
        return renewed

    def _done(self) -> float:
        schedule = self._schedule
        return min(1.0, max(self._steps / schedule.steps, self._seconds / schedule.seconds))

    def _stepper(self, done: Tensor) -> Callable[[], Tensor]:
        def step() -> Tensor:
            loss = self._loss(done)
            self._optimizer.step(loss)
            return loss.detach()

        if not (done.is_cuda and self._setup.graphed and self._ranks.count == 1):
            return step
        self._optimizer.learning_rate.zero_()  # So that capturing moves no weight.
        return capture(step)

    def _burst(self, take_step: Callable[[], Tensor], done: float) -> float:
        """Some steps at one learning rate. Returns the last one's loss."""
        schedule, learning_rate = self._schedule, self._optimizer.learning_rate
        warm_up = min(1.0, (done + 1 / schedule.steps) / WARM_UP_SHARE)
        learning_rate.fill_(schedule.learning_rate * warm_up * min(1.0, (1 - done) / DECAY_SHARE))
        quick = learning_rate.is_cuda and self._setup.graphed
        steps = min(GPU_STEPS_PER_READ, 1 + schedule.steps // 200) if quick else 1
        for _ in range(min(steps, schedule.steps - self._steps)):
            loss, self._steps = take_step(), self._steps + 1
        if not math.isfinite(value := loss.item()):
            raise OneiroError(
                f"The {self._name} loss became {value} at step {self._steps}. Lower its learning "
                "rate."
            )
        return float(value)

    def _estimate(self, steps: int, seconds: float) -> bool:
        """Says what to expect, once the `steps` of these `seconds` are enough to tell."""
        schedule = self._schedule
        if seconds < min(ESTIMATE_AFTER_SECONDS, schedule.seconds / 5):
            return False
        pace = seconds / steps
        left = min((schedule.steps - self._steps) * pace, max(0, schedule.seconds - self._seconds))
        self._monitor.info(
            f"The {self._name} will take about {self._steps + round(left / pace):,} of its "
            f"{schedule.steps:,} steps, with {timedelta(seconds=round(left))} to go."
        )
        return True

    def _save(self) -> None:
        if not (self._setup.checkpoint and self._ranks.leads):
            return
        tensors = {f"model.{name}": tensor for name, tensor in self._weights.items()}
        if not self._finished:
            tensors |= self._optimizer.state_tensors()
        position = {
            "steps": torch.tensor(self._steps),
            "seconds": torch.tensor(self._seconds, dtype=torch.float64),
            "finished": torch.tensor(self._finished),
            "renewed_at": torch.tensor(self._renewed_at),
            "random": torch.get_rng_state(),
        }
        write_tensors(self._setup.checkpoint, tensors | self._selection.state_tensors() | position)

    def _restore(self, tensors: dict[str, Tensor]) -> None:
        for name, weight in self._weights.items():
            weight.copy_(tensors[f"model.{name}"])
        self._steps, self._seconds = int(tensors["steps"]), float(tensors["seconds"])
        self._finished = bool(tensors.get("finished", False))
        self._selection.load_state_tensors(tensors)
        if not self._finished:
            self._optimizer.load_state_tensors(tensors)
        torch.manual_seed(torch.initial_seed() + self._steps)  # Do not repeat early batches.
        if "random" in tensors:  # On a CPU, all then goes on as if it had never stopped.
            self._renewed_at = int(tensors["renewed_at"])
            self._setup.renew(self._renewed_at)
            torch.set_rng_state(tensors["random"].clone())


def _changing(model: nn.Module) -> dict[str, Tensor]:
    """Buffers, and the weights that learn. One that is tied to another is named once."""
    stored: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        if isinstance(tensor, Tensor) and not frozen:
            stored.setdefault(id(tensor), (name, tensor.detach()))
    return dict(stored.values())
