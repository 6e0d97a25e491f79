"""One model's gradient from several ranks: each with a copy (DDP), or with a shard (FSDP2)."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from oneiro.training.ranks import Ranks


class Alone:
    """`forward` runs the model. With several ranks, gradients come out averaged over them."""

    def __init__(self, forward: Callable[[Any], Tensor]) -> None:
        self.forward = forward

    def passes(self, needed: int) -> int:
        """How many backward passes this rank must make. Those beyond its need carry no weight."""
        return needed

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Around each pass."""
        return nullcontext()

    def acting(self) -> AbstractContextManager[Any]:
        """Within it, a rank may run the model without gradients as often as it likes."""
        return nullcontext()


class _Call(nn.Module):
    def __init__(self, model: nn.Module, forward: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.model, self._forward = model, forward

    def forward(self, inputs: Any) -> Tensor:
        return self._forward(inputs)


class Replicated(Alone):
    def __init__(self, forward: Callable[[Any], Tensor], model: nn.Module) -> None:
        # Every rank has loaded the same weights, most of them frozen.
        self._wrapped = nn.parallel.DistributedDataParallel(
            _Call(model, forward), init_sync=False, gradient_as_bucket_view=True
        )
        super().__init__(self._wrapped)

    def passes(self, needed: int) -> int:
        return max(1, needed)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self._wrapped.no_sync()


class Sharded(Alone):
    """Weights stay gathered through a minibatch, and while acting."""

    def __init__(
        self,
        forward: Callable[[Any], Tensor],
        model: nn.Module,
        blocks: Sequence[nn.Module],
        ranks: Ranks,
        dtype: torch.dtype,
    ) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        super().__init__(forward)
        mesh = init_device_mesh(ranks.device.type, (ranks.count,))
        precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        self._ranks = ranks
        self._parts = [
            fully_shard(part, mesh=mesh, reshard_after_forward=False, mp_policy=precision)
            for part in (*blocks, model)
        ]

    def passes(self, needed: int) -> int:
        return max(self._ranks.gather(needed))

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        # Gradients are still reduced on every pass: whole, they would not fit.
        self._parts[-1].set_reshard_after_backward(last)
        return nullcontext()

    @contextmanager
    def acting(self) -> Iterator[None]:
        for part in self._parts:
            part.unshard()
        try:
            yield
        finally:  # An abandoned rollout is followed by a checkpoint.
            for part in self._parts:
                part.reshard()


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def own_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def whole(tensor: Tensor) -> Tensor:
    """All ranks must call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def placed_like(tensor: Tensor, model: Any) -> Tensor:
    """A whole `tensor` on the device of the tensor `model`, and sharded as that is."""
    if not is_sharded(model):
        return tensor.to(model.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)
