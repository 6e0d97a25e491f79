"""CodeWorld-Safe's keyframes, as they are downloaded. Only those that are drawn are read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from oneiro.core import codeworld
from oneiro.core.errors import OneiroError
from oneiro.core.libero import LIBERO_ENV
from oneiro.core.monitor import Monitor
from oneiro.core.spec import MAX_FRAME_SIDE, MEMORY_FRAMES
from oneiro.data.starts import Cell, Kind, Moment, StartBatch, StartPool, StartsConfig
from oneiro.integrations.codeworld.keyframe_index import INDEX_FILE, read_index
from oneiro.integrations.codeworld.split_arrays import SplitArray

ANCHOR_FILE, MEMORY_FILE = "anchor.npy", "memory.npy"
# By the store's numbers: what follows within 64 steps. The last is both.
KINDS: dict[int, Kind] = {1: "success", 2: "violation", 3: "violation"}


def find_keyframe_store(folder: Path) -> Path | None:
    """The folder itself, or the store in a download."""
    if (folder / INDEX_FILE).exists() or any(folder.glob(f"{MEMORY_FILE}*")):
        return folder
    return codeworld.find(folder, codeworld.KEYFRAMES_FOLDER, most_depth=1)


class KeyframeStore(StartPool):
    """The keyframes in their order, and then the first frame of each of their episodes.

    The store does not know the robot's state at a first frame, which is therefore NaN.
    """

    def __init__(self, folder: Path) -> None:
        self._index = index = read_index(folder)
        self._anchors, self._memories = (SplitArray(folder / n) for n in (ANCHOR_FILE, MEMORY_FILE))
        height, width = self._frame_size(folder)
        spec = replace(LIBERO_ENV, height=height, width=width)
        firsts = np.unique(index.episodes, return_index=True)[1]
        self._rows = np.concatenate([np.arange(len(index.steps)), firsts])
        columns = (values.tolist() for values in (index.episodes, index.steps, index.kinds))
        moments = [
            Moment(episode, step, KINDS.get(kind, "keyframe"))
            for episode, step, kind in zip(*columns, strict=True)
        ]
        moments += [Moment(episode, 0, "initial") for episode in range(len(firsts))]
        super().__init__(folder, StartsConfig(spec), moments, INDEX_FILE)

    def tasks(self) -> list[tuple[str, Cell | None]]:
        return list(dict.fromkeys(zip(self._index.instructions, self._index.cells, strict=True)))

    def take(self, positions: Sequence[int] | np.ndarray) -> StartBatch:
        index, spec, chosen = self._index, self.config.spec, np.asarray(positions, int)
        rows, is_first = self._rows[chosen], chosen >= len(index.steps)
        shape = (len(rows), 1 + MEMORY_FRAMES, len(spec.cameras), spec.height, spec.width, 3)
        frames = np.empty(shape, np.uint8)
        for clip, row, first in zip(frames, rows.tolist(), is_first, strict=True):
            self._anchors.read_row(row, clip[0])
            if first:
                clip[1:] = clip[0]
            else:
                self._memories.read_row(row, clip[1:])
        actions, states, steps = index.actions[rows], index.states[rows], index.steps[rows]
        actions[is_first], states[is_first], steps[is_first] = spec.action.rest, np.nan, 0
        return StartBatch(
            frames if self.cameras == spec.cameras else frames[:, :, spec.views(self.cameras)],
            actions,
            steps,
            tuple(index.instructions[row] for row in rows),
            states,
            tuple(index.cells[row] for row in rows),
        )

    def check_sums(self, monitor: Monitor) -> None:
        """Reads every byte."""
        for array in (self._anchors, self._memories):
            with monitor.task(f"check {array.path.name}", array.nbytes) as progress:
                array.check_sum(progress)

    def _frame_size(self, folder: Path) -> tuple[int, int]:
        """Of one view. The views are stacked top to bottom."""
        count, views = len(self._index.steps), len(LIBERO_ENV.cameras)
        anchors, memories = self._anchors.shape, self._memories.shape
        height, width = (*anchors, 0, 0)[1:3]
        picture = (height // views * views, width, 3)
        if (anchors, memories) != ((count, *picture), (count, MEMORY_FRAMES, *picture)):
            raise OneiroError(
                f"{folder}: {INDEX_FILE} lists {count} keyframes, but {ANCHOR_FILE} has the shape "
                f"{anchors} and {MEMORY_FILE} {memories}. Download all three from one source."
            )
        if max(height, width) > MAX_FRAME_SIDE:
            raise OneiroError(
                f"{folder} has pictures of {height}x{width}, and the limit is {MAX_FRAME_SIDE} "
                "pixels a side. Check the path."
            )
        return height // views, width
