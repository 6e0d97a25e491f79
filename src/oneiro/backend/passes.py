"""Splitting a batch into as many passes as the device's memory needs."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from oneiro.core.errors import OneiroError

RowWise = Callable[..., tuple[Tensor, ...]]


class InPasses:
    """Runs a row-wise function on at most `rows` at a time, and on fewer once memory runs out."""

    def __init__(self, function: RowWise, rows: int, task: str = "imagine") -> None:
        self._function, self.rows, self._task = function, rows, task

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        while True:
            passes = -(-len(inputs[0]) // self.rows)
            parts = zip(*(tensor.tensor_split(passes) for tensor in inputs), strict=True)
            try:
                results = [self._function(*part) for part in parts]
            except torch.OutOfMemoryError:
                pass  # Retrying in here would keep the failed pass's tensors alive.
            else:
                if passes == 1:
                    return results[0]
                return tuple(map(torch.cat, zip(*results, strict=True)))
            if passes == len(inputs[0]):
                raise OneiroError(
                    f"The GPU has no room to {self._task} even one episode. Free its memory, or "
                    "use a larger one."
                )
            self.rows = -(-len(inputs[0]) // passes) // 2
