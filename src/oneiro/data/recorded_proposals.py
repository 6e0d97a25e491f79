"""What a base policy proposed while a robot recorded, which compressed frames cannot give again.

Every row holds the chunk of the base's latest call, flattened. The first call is at row 0.
"""

from __future__ import annotations

import numpy as np
import pyarrow.parquet as pq

from oneiro.data.dataset import Dataset
from oneiro.data.faults import reading
from oneiro.data.rows import episode_rows, index_columns, read_numbers

PROPOSAL_PREFIX = "oneiro.proposal."


def proposal_key(fingerprint: str) -> str:
    """The column is named after its base, so that it stays known when a dataset is edited."""
    return PROPOSAL_PREFIX + fingerprint


def has_proposals(dataset: Dataset) -> bool:
    return any(key.startswith(PROPOSAL_PREFIX) for key in dataset.info.features)


def read_proposals(
    dataset: Dataset, number: int, fingerprint: str, chunk: int
) -> np.ndarray | None:
    """[calls, chunk, D] of one episode. None if it had another base, or another chunk."""
    key, size = proposal_key(fingerprint), dataset.spec.action.size
    feature = dataset.info.features.get(key)
    if feature is None or feature.size != chunk * size:
        return None
    entry = dataset.entries[number]
    with reading(entry.data_path, f"episode {entry.number}"):
        file = pq.ParquetFile(entry.data_path.absolute())
        rows = episode_rows(file.read([key, *index_columns(file)]), entry.number)
        proposals = read_numbers(rows, key).reshape(entry.length, chunk, size)[::chunk]
        if not np.isfinite(proposals).all():
            raise ValueError(f"'{key}' is NaN, infinite or empty")
    return proposals.copy()
