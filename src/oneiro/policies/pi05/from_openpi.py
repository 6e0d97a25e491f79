"""What openpi and RLinf keep in their training configs, and so not in a checkpoint."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_json
from oneiro.core.libero import LIBERO_ENV
from oneiro.core.vla import VlaOptions
from oneiro.policies.lerobot.names import CONFIG_FILE
from oneiro.policies.pi05.statistics import Range

# The published config `pi05_libero`, with RLinf's number of steps.
LIBERO_DEFAULTS = VlaOptions(
    cameras=LIBERO_ENV.cameras, prompt="plain", horizon=10, flow_steps=5, exact_gelu=False
)
WIDEST_FINGER = 0.05
QUESTIONS = {
    "prompt": "--vla.prompt, `state` unless its config has discrete_state_input=False, and then "
    "`plain`",
    "horizon": "--vla.horizon, its config's action_horizon, which is 50 where none is set",
}


def is_libero(actions: Range, state: Range | None) -> bool:
    """Its actions lie within 1, and its state ends in two fingers that mirror each other."""
    if state is None or (len(actions), len(state)) != (7, len(LIBERO_ENV.state)):
        return False
    left, right = (state.low + state.span / 2)[-2:]
    reach = np.abs([actions.low, actions.low + actions.span]).max()
    return bool(reach < 1.01 and -WIDEST_FINGER < right < 0 < left < WIDEST_FINGER)


def unstated(folder: Path, given: VlaOptions, of_libero: bool) -> tuple[str, ...]:
    if of_libero and not _names_other_horizon(folder):
        return ()
    return tuple(text for name, text in QUESTIONS.items() if getattr(given, name) is None)


def _names_other_horizon(folder: Path) -> bool:
    """Only openpi's converter, which writes `precision`, copies it from the training config."""
    config = read_json(path) if (path := folder / CONFIG_FILE).is_file() else {}
    horizon = config.get("action_horizon", LIBERO_DEFAULTS.horizon)
    return "precision" in config and horizon != LIBERO_DEFAULTS.horizon


def relative_mask(
    given: VlaOptions, statistics: Path, actions: Range, state: Range | None
) -> np.ndarray | None:
    """[D] flags, or None if no number counts from the state."""
    flags = given.relative or (False,)
    if len(flags) not in (1, len(actions)):
        raise OneiroError(
            f"--vla.relative has {len(flags)} values, and {statistics} is for actions of "
            f"{len(actions)} numbers. Give one value, or one for each."
        )
    mask = np.resize(flags, len(actions))
    if mask[len(state or ()) :].any():
        raise OneiroError(
            f"{statistics} is for a state of {len(state or ())} numbers, so later ones cannot be "
            "offsets from it. Give False for those in --vla.relative."
        )
    return mask if mask.any() else None
