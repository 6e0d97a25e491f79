"""Sharded tensors on disk, through torch.distributed.checkpoint. Any number of ranks reads them.

Its Hugging Face storage is used, since that is safetensors, and its default one is a pickle.
"""

from __future__ import annotations

import warnings
from pathlib import Path

from torch import Tensor

from oneiro.core.errors import OneiroError


def write_shards(folder: Path, tensors: dict[str, Tensor]) -> None:
    """All ranks must call it."""
    import torch.distributed.checkpoint as dcp

    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    try:
        dcp.save(tensors, storage_writer=writer)
    except dcp.CheckpointException:
        raise OneiroError(f"{folder} could not be written. Check the disk's free space.") from None


def read_shards(folder: Path, into: dict[str, Tensor]) -> None:
    import torch.distributed.checkpoint as dcp

    reader = dcp.HuggingFaceStorageReader(str(folder))
    try:
        with warnings.catch_warnings(action="ignore"):  # That it runs in one process.
            dcp.load(into, storage_reader=reader, no_dist=True)
    except (dcp.CheckpointException, Exception):  # The first is no Exception.
        raise OneiroError(f"{folder} is damaged or incomplete.") from None
