"""CUDA graphs: small models spend more time launching kernels than running them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

WARM_UP_CALLS = 3
SMALLEST_BUCKET, MOST_HEAVY_ROWS = 8, 4


def capture(function: Callable[[], T], pool: Any = None) -> Callable[[], T]:
    """Warm `function` up and capture it. Each replay rewrites the same result tensors."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_CALLS):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, _capturing_stream(torch.cuda.current_device())):
        result = function()

    def replay() -> T:
        graph.replay()
        return result

    return replay


@cache
def _capturing_stream(device: int) -> torch.cuda.Stream:
    """PyTorch's own stays on the first GPU. Graphs share memory only within one stream."""
    return torch.cuda.Stream(device)


def bucket_size(rows: int) -> int:
    """The next of 8, 12, 16, 24, 32, ...: few sizes, and at most a third of the work wasted."""
    size = SMALLEST_BUCKET
    while size < rows:
        size = size * 3 // 2 if size & (size - 1) == 0 else size * 4 // 3
    return size


class GraphedBatches:
    """Runs a row-wise function through graphs, padding so that a shrinking batch reuses them.

    A `heavy` function is never padded, and beyond a few rows keeps a GPU busy without a graph.
    """

    def __init__(self, function: Callable[..., tuple[Tensor, ...]], heavy: bool = False) -> None:
        self._heavy = heavy
        # Results are copied out at once, so all sizes can work in the same memory.
        self._function, self._pool = function, torch.cuda.graph_pool_handle()
        self._graphs: dict[int, tuple[list[Tensor], Callable[[], tuple[Tensor, ...]]]] = {}

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        rows = len(inputs[0])
        if self._heavy and rows > MOST_HEAVY_ROWS:
            return self._function(*inputs)
        size = rows if self._heavy else bucket_size(rows)
        if size not in self._graphs:
            fresh = [tensor.new_zeros(size, *tensor.shape[1:]) for tensor in inputs]
            try:
                self._graphs[size] = fresh, capture(lambda: self._function(*fresh), self._pool)
            except torch.OutOfMemoryError:  # Smaller passes follow, and need this memory.
                self._graphs, self._pool = {}, torch.cuda.graph_pool_handle()
                raise
        buffers, replay = self._graphs[size]
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer[:rows] = tensor
        return tuple(output[:rows].clone() for output in replay())
