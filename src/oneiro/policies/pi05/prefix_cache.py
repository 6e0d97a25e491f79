"""The frozen prefix's keys and values, kept from a rollout for the update."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from oneiro.policies.pi05.network import Prefix

NOT_KEPT = -1


class PrefixCache:
    """At the released size a row takes 10 MB. Those beyond `room` are worked out again."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._rows: list[tuple[Tensor, Tensor]] = []

    def keep(self, prefix: Prefix) -> Tensor:
        """[B] tickets for `fetch`."""
        rows = len(prefix.mask)
        if prefix.memory.nbytes > self._room:
            return torch.full((rows,), NOT_KEPT)
        self._room -= prefix.memory.nbytes
        self._rows += zip(*prefix, strict=True)
        return torch.arange(len(self._rows) - rows, len(self._rows))

    def fetch(self, tickets: list[int], work_out: Callable[[list[int]], Prefix]) -> Prefix:
        """`work_out` gets the positions of the tickets that were not kept."""
        missing = [place for place, ticket in enumerate(tickets) if ticket == NOT_KEPT]
        fresh = iter(zip(*work_out(missing), strict=True) if missing else ())
        rows = [next(fresh) if ticket == NOT_KEPT else self._rows[ticket] for ticket in tickets]
        return Prefix(
            *(pad_sequence(list(part), batch_first=True) for part in zip(*rows, strict=True))
        )
