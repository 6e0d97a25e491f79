"""Which frames count as success or violation, where flags or labels overrule the columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq

from oneiro.data import layout
from oneiro.data.episode import Episode
from oneiro.data.faults import reading
from oneiro.data.label_file import Label
from oneiro.data.metadata import Entry, Info
from oneiro.data.rows import read_numbers

# A world model scores frames in fours, and pays only for a success that lasts.
FLAGGED_STEPS = 4


def success_column(info: Info, entries: Sequence[Entry], ours: bool) -> str | None:
    """In another tool's dataset, a column that never shows a success may never have been filled.

    A reward serves only if it is always 0 or 1: a shaped one does not say what success is.
    """
    # A column that is missing from a file is named when that is read.
    shown = (values is None or values.any() for values in _values(entries, layout.SUCCESS))
    if layout.SUCCESS in info.features and (ours or any(shown)):
        return layout.SUCCESS
    key = info.first_of(layout.REWARD_KEYS)
    if key is None or info.features[key].dtype == "string" or info.features[key].size != 1:
        return None
    paid = False
    for values in _values(entries, key):
        if values is None or not np.isin(values, (0, 1)).all():
            return None
        paid = paid or bool(values.any())
    return key if paid else None


def _values(entries: Sequence[Entry], key: str) -> Iterator[np.ndarray | None]:
    """The column in each file, or None where a file lacks it."""
    for path in dict.fromkeys(entry.data_path for entry in entries):
        with reading(path):
            rows = pq.ParquetFile(path.absolute()).read([key], use_threads=False)
            values = read_numbers(rows, key) if key in rows.column_names else None
        yield values


def flagged(episode: Episode, succeeded: bool, stride: int = 1) -> Episode:
    """The flag decides the outcome. A column that agrees with it still gives the moment."""
    if succeeded and episode.succeeded:
        return episode
    ending = np.arange(len(episode)) >= len(episode) - FLAGGED_STEPS * stride
    return replace(episode, success=ending & succeeded)


def labelled(
    episode: Episode, label: Label | None, channels: Sequence[str], stride: int = 1
) -> Episode:
    """`channels` begin with the recorded ones. Action t led to what frame t + 1 shows."""
    violations = np.pad(
        episode.violations, [(0, 0), (0, len(channels) - episode.violations.shape[1])]
    )
    for column, name in enumerate(channels):
        frames = np.array(label.violations.get(name, ()) if label else (), int)
        violations[np.maximum(frames - 1, 0), column] = True
    episode = replace(episode, violations=violations)
    if label is None or label.success is None:
        return episode
    if label.success_frame is None:
        return flagged(episode, label.success, stride)
    first = min(label.success_frame - 1, len(episode) - FLAGGED_STEPS * stride)
    return replace(episode, success=np.arange(len(episode)) >= first)
