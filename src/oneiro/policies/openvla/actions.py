"""From what OpenVLA-OFT gives to a robot's actions, and back, by its statistics."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_json
from oneiro.core.records import from_known
from oneiro.core.vla import VlaOptions

STATISTICS_FILE = "dataset_statistics.json"


@dataclass(frozen=True)
class ActionStatistics:
    """Or the state's. With --vla.bounds extremes, the quantiles are the least and the most."""

    q01: tuple[float, ...]
    q99: tuple[float, ...]
    mask: tuple[bool, ...] = ()
    """Which numbers were normalised. Without it, all were."""

    def __post_init__(self) -> None:
        equal = len(self.q01) == len(self.q99) == len(self.mask or self.q01) > 0
        if not equal or not np.isfinite([self.q01, self.q99]).all():
            raise OneiroError("q01, q99 and mask must be equally long, and finite.")


def choose_statistics(
    folder: Path, config: dict[str, Any], options: VlaOptions, action_size: int | None
) -> tuple[str, ActionStatistics, ActionStatistics | None]:
    """The key, and the statistics of the actions and of the state.

    The config also lists the data of pretraining, so the fine-tuning's own come first.
    """
    key = options.statistics
    own = read_json(folder / STATISTICS_FILE) if (folder / STATISTICS_FILE).is_file() else {}
    listed = config.get("norm_stats")
    known = (listed if isinstance(listed, dict) else {}) | own
    if not known:
        raise OneiroError(
            f"{folder} has no action statistics, in {STATISTICS_FILE} or in config.json, so its "
            f"tokens cannot become actions. Copy the {STATISTICS_FILE} of its training into it."
        )
    if key is None:
        fitting = [
            name
            for name in own or known
            if action_size in (None, len(_statistics(folder, known, name).q01))
        ] or list(own or known)
        if len(fitting) > 1:
            raise OneiroError(
                f"{folder} has several action statistics that could fit. Give --vla.statistics, "
                f"one of: {', '.join(fitting)}."
            )
        key = fitting[0]
    spelled = {name.casefold(): name for name in known}
    name = spelled.get(key.casefold()) or spelled.get(f"{key.casefold()}_no_noops")
    if name is None:
        raise OneiroError(
            f"{folder} has no statistics '{key}'. Give --vla.statistics, "
            f"one of: {', '.join(known)}."
        )
    actions, state = _statistics(folder, known, name, "action", options.bounds), None
    with suppress(OneiroError):  # Only a state projector needs them, and it says so.
        state = _statistics(folder, known, name, "proprio", options.bounds)
    return name, actions, state


def _statistics(
    folder: Path, known: dict[str, Any], name: str, part: str = "action", bounds: str | None = None
) -> ActionStatistics:
    table = known[name].get(part) if isinstance(known[name], dict) else None
    if bounds == "extremes" and isinstance(table, dict):
        if not {"min", "max"} <= table.keys():
            raise OneiroError(
                f"{folder}, statistics '{name}': there is no min and max. Give --vla.bounds "
                "quantiles."
            )
        table = table | {"q01": table["min"], "q99": table["max"]}
    return from_known(ActionStatistics, table, f"{folder}, statistics '{name}'")


def decoding_table(statistics: ActionStatistics, bins: int, flip_gripper: bool) -> np.ndarray:
    """[bins, D] the action that each token stands for. Later tokens mean lower values."""
    cell = np.minimum(bins - 1 - np.arange(bins), bins - 2)
    centres = (-1 + (2 * cell + 1) / (bins - 1))[:, None]
    return restored_actions(centres, statistics, flip_gripper)


def restored_actions(
    normalised: np.ndarray, statistics: ActionStatistics, flip_gripper: bool
) -> np.ndarray:
    """[..., D] in the robot's units. Nothing is clipped."""
    low, high = np.array(statistics.q01), np.array(statistics.q99)
    scaled = (normalised + 1) / 2 * (high - low + 1e-8) + low
    actions = np.where(statistics.mask or True, scaled, normalised)
    if flip_gripper:
        actions[..., -1] = -np.sign(2 * actions[..., -1] - 1)
    return actions


def normalised_state(state: np.ndarray, statistics: ActionStatistics) -> np.ndarray:
    low, high = np.array(statistics.q01), np.array(statistics.q99)
    scaled = 2 * (state - low) / (high - low + 1e-8) - 1
    return np.asarray(np.where(statistics.mask or True, scaled, state).clip(-1, 1))


def nearest_tokens(
    actions: np.ndarray, statistics: ActionStatistics, bins: int, flip_gripper: bool
) -> np.ndarray:
    """The tokens of [..., D] actions. Any beyond the statistics' range get the outermost."""
    if flip_gripper:
        actions = np.concatenate([actions[..., :-1], actions[..., -1:] < 0], axis=-1)
    low, high = np.array(statistics.q01), np.array(statistics.q99)
    shares = np.where(
        statistics.mask or True, (actions - low) / (high - low + 1e-8), (actions + 1) / 2
    )
    return bins - 1 - np.clip(np.floor(shares * (bins - 1)), 0, bins - 2).astype(np.int64)
