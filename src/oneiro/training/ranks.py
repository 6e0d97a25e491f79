"""The processes that `torchrun` starts. Without it there is one, and all of this is trivial."""

from __future__ import annotations

import gc
import os
import re
import signal
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from oneiro.backend.device import pick_device
from oneiro.core.errors import OneiroError
from oneiro.core.files import beside, write_bytes

T = TypeVar("T")

# The others wait for a message while the first measures real episodes. Gradients come promptly.
MESSAGE_PATIENCE, GRADIENT_PATIENCE = timedelta(hours=6), timedelta(minutes=20)
NETWORK_DISK_SECONDS = 5
LOST_PEER = re.compile(r"gloo|nccl|connection (closed|reset)", re.IGNORECASE)


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    number: int = 0
    count: int = 1
    messages: Any = None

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
        dist.all_gather_object(values, value, self.messages)
        return values

    def of_first(self, value: T) -> T:
        """The first rank's value. All must call it."""
        return self.gather(value)[0]

    def wait(self) -> None:
        self.gather(None)

    def follow_the_first(self, model: torch.nn.Module) -> None:
        """Give every rank the first one's weights, however long that takes to get here."""
        if self.count == 1:
            return
        self.wait()
        for tensor in model.state_dict().values():
            dist.broadcast(plain := tensor.contiguous(), 0)
            tensor.copy_(plain)

    def require_shared(self, folder: Path) -> None:
        """Refuse to go on unless all ranks see the same disk there."""
        if self.count == 1:
            return
        token = beside(folder, self.of_first(uuid.uuid4().hex))
        if self.leads:
            write_bytes(token, b"")
        self.wait()
        deadline = time.monotonic() + NETWORK_DISK_SECONDS
        while not token.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        blind = [number for number, seen in enumerate(self.gather(token.exists())) if not seen]
        if self.leads:
            token.unlink()
        if blind:
            raise OneiroError(
                f"Rank {blind[0]} does not see what rank 0 writes at {folder}. Give an --out on a "
                "file system that all machines share."
            )


def rank_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1")) if "LOCAL_RANK" in os.environ else 1


@contextmanager
def joined_ranks(device_name: str) -> Iterator[Ranks]:
    if (count := rank_count()) == 1:
        yield Ranks(pick_device(device_name))
        return
    kind = device_name.casefold().partition(":")[0]
    on_gpus = kind == "cuda" or (kind == "auto" and torch.cuda.is_available())
    device = pick_device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else device_name)
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo", timeout=GRADIENT_PATIENCE)
    messages = dist.new_group(backend="gloo", timeout=MESSAGE_PATIENCE)
    ranks = Ranks(device, dist.get_rank(), count, messages)

    def stop(cause: str) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # So torchrun ends the others of a dead one.
        raise OneiroError(
            f"Rank {ranks.number} of {count} stopped, because another rank died or could not be "
            f"reached ({cause:.300}). Once that is mended, run the same command with --resume."
        ) from None

    try:
        yield ranks
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or LOST_PEER.search(str(error)):
            stop(" ".join(str(error).split()))
        raise
    # A thread that still holds the last message's tensors would abort the process as it exits.
    gc.collect()
    dist.barrier(messages)
    dist.destroy_process_group()
