"""Rows that see the same observation, as a group's first ones do, need one forward pass."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor

# A policy that runs equal neighbours once keeps `repeated_rows` in its trace, under this name.
REPEATS = "repeats"


def repeated_rows(*inputs: Tensor) -> Tensor:
    """[B] on the host: whether a row equals the one before it in all of the [B, ...] `inputs`."""
    neighbours = pairwise(zip(*inputs, strict=True))
    return torch.tensor([False, *(all(map(torch.equal, *pair)) for pair in neighbours)])


def split_by_observation(rows: Tensor, repeats: Tensor, most: int) -> tuple[Tensor, ...]:
    """Parts of a trace's `rows` with at most `most` observations. Equal rows become neighbours."""
    rows = rows.sort().values
    observations = (~repeats).cumsum(dim=0)[rows]
    counts = observations.unique_consecutive(return_counts=True)[1]
    parts = counts.tensor_split(-(-len(counts) // most))
    return rows.split([int(part.sum()) for part in parts])
