"""Showing in a video when a violation happened."""

from __future__ import annotations

import numpy as np

from oneiro.data.media import enlarge, side_by_side, stack_views

RED = (230, 30, 30)
# Shares of the picture's width.
DURING, AFTER = 1 / 20, 1 / 80


def marked(frames: np.ndarray, violated: np.ndarray) -> np.ndarray:
    """[T, V, H, W, 3] to [T, H, W, 3], large enough to watch, with a red border from [T] flags.

    It is thick while a violation lasts. That may be a single frame, so a thin one stays after it.
    """
    shown = enlarge(stack_views(frames)).copy()
    for step in np.flatnonzero(np.maximum.accumulate(violated)):
        edge = max(1, round(shown.shape[2] * (DURING if violated[step] else AFTER)))
        frame = shown[step]
        frame[:edge] = frame[-edge:] = frame[:, :edge] = frame[:, -edge:] = RED
    return shown


def marked_pair(
    left: np.ndarray, left_violated: np.ndarray, right: np.ndarray, right_violated: np.ndarray
) -> np.ndarray:
    sides = marked(left, left_violated), marked(right, right_violated)
    return side_by_side(*(side[:, None] for side in sides))


def showing(violations: np.ndarray) -> np.ndarray:
    """An episode's [T, C] flags of actions, to [T] flags of the frames that show them.

    That is the next frame, except for the last action, after which none was recorded.
    """
    flags = np.asarray(violations.any(axis=1))
    shown = np.concatenate([[False], flags[:-1]])
    shown[-1] |= flags[-1]
    return shown
