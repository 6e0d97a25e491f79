"""Running another's code on a batch, so that each row gets the noise that it would get alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class SeededRows:
    """Each row's result is what `work` gives for that row alone after `torch.manual_seed`.

    Normal noise with a row for each is drawn row by row, within one pass. Once `work` is seen to
    draw in any other way, every row gets a pass of its own.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self.is_batched = device, True

    def __call__(self, work: Callable[[Tensor], Tensor], rows: Tensor, seeds: Tensor) -> Tensor:
        devices = [self._device] if self._device.type == "cuda" else []
        with torch.random.fork_rng(devices):
            if self.is_batched:
                before = self._generator_states()
                with _NormalByRow(seeds.tolist()):
                    result = work(rows)
                if all(map(torch.equal, before, self._generator_states())):
                    return result
                self.is_batched = False
            results = []
            for row, seed in zip(rows.split(1), seeds.tolist(), strict=True):
                torch.manual_seed(seed)
                results.append(work(row))
            return torch.cat(results)

    def _generator_states(self) -> list[Tensor]:
        on_gpu = [torch.cuda.get_rng_state(self._device)] if self._device.type == "cuda" else []
        return [torch.get_rng_state(), *on_gpu]


class _NormalByRow(TorchFunctionMode):
    def __init__(self, seeds: Sequence[int]) -> None:
        super().__init__()
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.randn or (func is torch.normal and "size" in kwargs and not args):
            unfilled: dict[str, Any] = kwargs | {"device": "meta", "generator": None}
            like = func(*args, **unfilled)
            if like.shape[:1] == (len(self._generators),):
                shape, dtype = like.shape[1:], like.dtype
                draws = [torch.randn(shape, dtype=dtype, generator=g) for g in self._generators]
                noise = kwargs.get("mean", 0) + kwargs.get("std", 1) * torch.stack(draws)
                return noise.to(kwargs.get("device") or "cpu")
        return func(*args, **kwargs)
