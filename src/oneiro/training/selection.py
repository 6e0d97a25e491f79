"""Choosing the weights that a fit ends with: their moving average, and the best when held out."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

# The average lives on the host, so it is updated only this often within its own horizon.
UPDATES_PER_HORIZON = 10

Weights = dict[str, Tensor]


class Selection:
    """`weights` are the model's own tensors. All copies are on the host."""

    def __init__(
        self, weights: Weights, decay: float, held_out_loss: Callable[[], float] | None
    ) -> None:
        self._weights, self._decay, self._held_out_loss = weights, decay, held_out_loss
        self._average = {name: t.float() for name, t in self._copy().items()} if decay else {}
        self._averaged_at = 0
        self._best: Weights = {}
        self.curve: list[tuple[int, float]] = []
        """Steps, and the held-out loss there."""

    def follow(self, steps: int, now: bool = False) -> None:
        # Early on the horizon is short, or the first weights would linger.
        decay, since = min(self._decay, (1 + steps) / (10 + steps)), steps - self._averaged_at
        if self._average and since and (now or since * (1 - decay) * UPDATES_PER_HORIZON >= 1):
            for name, average in self._average.items():
                average.lerp_(self._weights[name].cpu().float(), 1 - decay**since)
            self._averaged_at = steps

    def check(self, steps: int) -> None:
        """Score the weights that the fit would end with now, and keep them if they are the best."""
        if self._held_out_loss is None:
            return
        self.follow(steps, now=True)
        present = self._copy() if self._average else {}
        self._put(self._average)
        loss = self._held_out_loss()
        if loss < min((earlier for _, earlier in self.curve), default=math.inf):
            self._best = self._copy()
        self.curve.append((steps, loss))
        self._put(present)

    def settle(self, steps: int) -> None:
        """Leave the chosen weights in the model."""
        self.follow(steps, now=True)
        self._put(self._best or self._average)
        self._best, self._average = {}, {}

    def state_tensors(self) -> Weights:
        copies = {"average": self._average, "best": self._best}
        return {f"{kind}.{name}": t for kind in copies for name, t in copies[kind].items()} | {
            "curve": torch.tensor(self.curve, dtype=torch.float64),
            "averaged_at": torch.tensor(self._averaged_at),
        }

    def load_state_tensors(self, tensors: Weights) -> None:
        def copies(kind: str) -> Weights:
            return {n: tensors[k].clone() for n in self._weights if (k := f"{kind}.{n}") in tensors}

        self._average, self._best = copies("average") if self._decay else {}, copies("best")
        self._averaged_at = int(tensors.get("averaged_at", 0))
        self.curve = [(int(steps), float(loss)) for steps, loss in tensors.get("curve", ())]

    def _copy(self) -> Weights:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self._weights.items()}

    def _put(self, weights: Weights) -> None:
        for name, tensor in weights.items():
            self._weights[name].copy_(tensor)
