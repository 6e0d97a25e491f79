"""A short training loop for small networks. On a GPU, each step is one CUDA graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from oneiro.backend.device import cpu_has_bf16
from oneiro.backend.graphs import capture
from oneiro.core.errors import OneiroError
from oneiro.core.interrupts import stop_if_asked

STEPS_PER_BURST = 25
DECAY_SHARE = 0.6

Group = tuple[Iterable[nn.Parameter], float, float]
"""Weights, their peak learning rate and their weight decay."""
Bursts = Iterator[tuple[int, float]]
"""The steps so far, and the latest loss."""


def optimise(loss: Callable[[], Tensor], groups: Sequence[Group], steps: int) -> Bursts:
    """Yields after each burst of steps. `loss` draws its own batch, and never waits."""
    weights = [list(group[0]) for group in groups]
    device = weights[0][0].device
    # They begin at 0, so that capturing moves no weight.
    learning_rates = [torch.zeros((), device=device) for _ in groups]
    optimizer = torch.optim.AdamW(
        [
            {"params": own, "lr": lr, "weight_decay": decay}
            for own, lr, (_, _, decay) in zip(weights, learning_rates, groups, strict=True)
        ],
        betas=(0.9, 0.99),
        fused=True,
        capturable=device.type == "cuda",
    )

    def step() -> Tensor:
        optimizer.zero_grad()
        # A GPU's time goes on launching kernels, and casts would only add to those.
        with torch.autocast("cpu", enabled=cpu_has_bf16(), cache_enabled=False):
            value = loss()
        value.backward()
        optimizer.step()
        return value.detach()

    take_step = capture(step) if device.type == "cuda" else step
    for done in range(0, steps, STEPS_PER_BURST):
        stop_if_asked()
        for lr, (_, peak, _) in zip(learning_rates, groups, strict=True):
            lr.fill_(peak * min(1.0, (1 - done / steps) / DECAY_SHARE))
        for _ in range(min(STEPS_PER_BURST, steps - done)):
            value = take_step()
        yield min(done + STEPS_PER_BURST, steps), float(value)
    optimizer.zero_grad()
    if not math.isfinite(value):
        raise OneiroError(f"The loss became {float(value)}. Lower the learning rate.")
