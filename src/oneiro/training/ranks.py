"""The processes that `torchrun` starts. Without it there is one, and all of this is trivial."""

from __future__ import annotations

import gc
import os
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from oneiro.backend.device import pick_device
from oneiro.core.errors import OneiroError

T = TypeVar("T")

# The others wait while the first measures real episodes. A rank that dies is noticed at once.
PATIENCE = timedelta(hours=6)
LOST_PEER = re.compile(r"gloo|nccl|connection (closed|reset)", re.IGNORECASE)


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    number: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """Only the first writes logs and speaks."""
        return self.number == 0

    def share(self, items: int) -> range:
        """This rank's run of them. Shares differ by one at most, and may be empty."""
        first, end = (-(-items * n // self.count) for n in (self.number, self.number + 1))
        return range(first, end)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, which must be small and on the host. All must call it."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def wait(self) -> None:
        self.gather(None)


@contextmanager
def joined_ranks(device_name: str) -> Iterator[Ranks]:
    count = int(os.environ.get("WORLD_SIZE", "1")) if "LOCAL_RANK" in os.environ else 1
    if count == 1:
        yield Ranks(pick_device(device_name))
        return
    on_gpus = pick_device(device_name).type == "cuda"
    device = pick_device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo", timeout=PATIENCE)
    ranks = Ranks(device, dist.get_rank(), count)
    lost = OneiroError(
        f"Rank {ranks.number} of {count} stopped, because another rank died or the job was ended. "
        "Run the same command with --resume to continue from the last checkpoint."
    )

    def end(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise lost

    signal.signal(signal.SIGTERM, end)  # That is how torchrun ends the others when one dies.
    try:
        yield ranks
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or LOST_PEER.search(str(error)):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            raise lost from None
        raise
    # A thread that still holds the last message's tensors would abort the process as it exits.
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()
