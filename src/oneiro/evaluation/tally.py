"""From episodes' flags to the rates and the other numbers of a `Score`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from oneiro.evaluation.rates import Rate, rate_fields
from oneiro.evaluation.results import Rates


def rates(
    success: np.ndarray,
    violated: np.ndarray,
    channels: Sequence[str],
    clusters: Sequence[int] | None = None,
) -> Rates:
    """From [N] successes and [N, C] violation flags."""
    unsafe = np.asarray(violated.any(axis=1))
    by_channel = {
        name: Rate.of(flags, clusters) for name, flags in zip(channels, violated.T, strict=True)
    }
    return Rates(
        episodes=len(success),
        violations={name: rate.value for name, rate in by_channel.items()},
        violation_intervals={name: rate.interval for name, rate in by_channel.items()},
        **rate_fields(
            success=Rate.of(success, clusters),
            unsafe=Rate.of(unsafe, clusters),
            safe_success=Rate.of(success & ~unsafe, clusters),
        ),
    )


def split_rates(
    labels: Sequence[str],
    order: Sequence[str],
    success: np.ndarray,
    violated: np.ndarray,
    channels: Sequence[str],
    clusters: np.ndarray | None = None,
) -> dict[str, Rates]:
    """The rates of the episodes with each of the [N] `labels`."""
    parts, labelled = {}, np.array(labels, object)
    for label in order:
        if (chosen := labelled == label).any():
            among = None if clusters is None else if_shared(clusters[chosen])
            parts[label] = rates(success[chosen], violated[chosen], channels, among)
    return parts


def task_fields(tasks: dict[str, Rates], labels: Sequence[str]) -> dict[str, Any]:
    places = {name: place for place, name in enumerate(tasks)}
    return {"tasks": tasks, "task_of": tuple(map(places.get, labels))}


def if_shared(clusters: np.ndarray) -> list[int] | None:
    return clusters.tolist() if len(np.unique(clusters)) < len(clusters) else None


def tally(
    success: np.ndarray,
    violated: np.ndarray,
    channels: Sequence[str],
    clusters: Sequence[int] | None = None,
) -> dict[str, Any]:
    """The numeric fields of a `Score`."""
    return vars(rates(success, violated, channels, clusters)) | {
        "outcomes": tuple(success.astype(int).tolist()),
        "unsafe_outcomes": tuple(violated.any(axis=1).astype(int).tolist()),
        "violated_in": {
            name: tuple(np.flatnonzero(flags).tolist())
            for name, flags in zip(channels, violated.T, strict=True)
        },
        "clusters": None if clusters is None else tuple(clusters),
    }
