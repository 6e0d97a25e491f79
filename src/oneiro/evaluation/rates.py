"""A share of episodes with its confidence interval."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from oneiro.evaluation.statistics import effective_episodes, wilson_interval


class Rate(NamedTuple):
    """A share of episodes, and the ends of its 95 % Wilson interval.

    Files and `--json` hold a rate as two fields, NAME and NAME_interval. `rate_fields` writes
    those, and `Rate.read` reads them.
    """

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, flags: Sequence[bool] | np.ndarray, clusters: Sequence[int] | None = None) -> Rate:
        """From one flag for each episode. Episodes that share a cluster widen the interval."""
        flags = np.asarray(flags)
        share, episodes = float(flags.mean()), effective_episodes(flags, clusters)
        count = int(flags.sum()) if clusters is None else share * episodes
        return cls(share, *wilson_interval(count, episodes))

    @classmethod
    def from_share(cls, share: float, episodes: int) -> Rate:
        """For a log or an estimate, which has the share but no flags."""
        return cls(share, *wilson_interval(round(share * episodes), episodes))

    @classmethod
    def read(cls, fields: Mapping[str, Any], name: str) -> Rate:
        return cls(fields[name], *fields[f"{name}_interval"])

    @property
    def interval(self) -> tuple[float, float]:
        return self.low, self.high

    def __str__(self) -> str:
        return f"{100 * self.value:.1f} % [{100 * self.low:.1f}, {100 * self.high:.1f}]"


def rate_if_any(flags: Sequence[bool]) -> Rate | None:
    return Rate.of(flags) if flags else None


def exceeds(flags: Sequence[bool], limit: float, fewest: float) -> bool:
    """Whether their rate is above `limit`. With under `fewest`, its whole interval must be."""
    if not flags:
        return False
    rate = Rate.of(flags)
    return (rate.value if len(flags) >= fewest else rate.low) > limit + 1e-9


def rate_fields(**rates: Rate | None) -> dict[str, Any]:
    """The two fields of each rate. Both are None for one that had no episodes."""
    fields: dict[str, Any] = {}
    for name, rate in rates.items():
        fields[name] = rate.value if rate else None
        fields[f"{name}_interval"] = rate.interval if rate else None
    return fields


def logged_rate(row: Mapping[str, Any], source: str, name: str = "success") -> Rate:
    """From a row of a run's metrics, whose `source` is `imagined` or `measured`."""
    return Rate.from_share(row[f"{source}/{name}"], row[f"{source}/episodes"])
