"""Which controller the installed robosuite gives LIBERO's arm."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

from oneiro.core.files import read_json
from oneiro.core.libero import LIBERO_CONTROLLER, SAFETY_CONTROLLER

SETTINGS_FILE = "controllers/config/osc_pose.json"
# `output_max` is the metres and radians by which an action of 1 moves the goal.
CONTROLLERS = {
    LIBERO_CONTROLLER: {"output_max": [0.05] * 3 + [0.5] * 3, "kp": 150},
    SAFETY_CONTROLLER: {"output_max": [2] * 6, "kp": 750},
}


def installed_controller() -> str | None:
    """None with robosuite 1.5, which has no such file. People swap it, so no version tells."""
    package = find_spec("robosuite")
    path = Path(package.origin).parent / SETTINGS_FILE if package and package.origin else None
    if path is None or not path.is_file():
        return None
    settings = read_json(path)
    gains = {key: settings.get(key) for key in ("output_max", "kp")}
    unnamed = "a robosuite with output_max {output_max} and kp {kp}".format(**gains)
    return next((name for name, known in CONTROLLERS.items() if known == gains), unnamed)
