"""Estimating when a failed episode went wrong, from the successes of its task."""

from __future__ import annotations

import numpy as np

from oneiro.data.episode import Episode

MIN_SUCCESSES, MAX_SUCCESSES = 5, 100
# The share of successes that never stray as far as the threshold.
USUAL_SHARE = 0.8


class FailureClock:
    """A failure shows when the robot's state and action first leave the paths of the successes.

    A failure that never leaves them is a near miss, and is dated to when success was due.
    """

    def __init__(self, successes: list[Episode]) -> None:
        successes = successes[:MAX_SUCCESSES]
        arrivals = [int(episode.success.argmax()) for episode in successes]
        self._due = int(np.median(arrivals)) if arrivals else None
        self._threshold = np.inf
        if len(successes) >= MIN_SUCCESSES:
            paths = [_path(e)[: end + 1] for e, end in zip(successes, arrivals, strict=True)]
            self._points = np.concatenate(paths)
            self._scale = self._points.std(axis=0) + 1e-6
            owners = np.repeat(np.arange(len(paths)), [len(path) for path in paths])
            strays = [self._gaps(p, self._points[owners != n]).max() for n, p in enumerate(paths)]
            self._threshold = float(np.quantile(strays, USUAL_SHARE))

    def step_of_failure(self, episode: Episode) -> int:
        last = len(episode) - 1
        due = last // 2 if self._due is None else min(self._due, last)
        if np.isinf(self._threshold):
            return due
        astray = self._gaps(_path(episode)[: due + 1], self._points) > self._threshold
        return int(astray.argmax()) if astray.any() else due

    def _gaps(self, path: np.ndarray, points: np.ndarray) -> np.ndarray:
        """[T] squared distance from each step to the nearest of `points`."""
        path, points = path / self._scale, points / self._scale
        gaps = np.square(points).sum(axis=1) - 2 * path @ points.T
        return np.asarray(gaps.min(axis=1) + np.square(path).sum(axis=1))


def _path(episode: Episode) -> np.ndarray:
    return np.concatenate([episode.states, episode.actions], axis=1).astype(np.float64)
