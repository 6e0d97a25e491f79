"""RoboCasa's tasks and their horizons, as the installed version lists them."""

from __future__ import annotations

import difflib
import sys
from importlib.util import find_spec
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.envs.versions import default_renderer, installed_versions

DISTRIBUTIONS = ("rlinf-robocasa365", "rpent-robocasa365", "praxis-robocasa", "robocasa")


class Catalog:
    """`name` is a task's or a list's."""

    def __init__(self, name: str) -> None:
        self._name = name

    def describe(self) -> dict[str, Any]:
        if not find_spec("robocasa"):
            raise OneiroError(
                f"{sys.executable} has no RoboCasa. Run `oneiro setup robocasa`, or check --python."
            )
        from robocasa.utils import dataset_registry as registry

        known = registry.ATOMIC_TASK_DATASETS | registry.COMPOSITE_TASK_DATASETS
        lists = {task: [task] for task in known} | registry.TASK_SET_REGISTRY
        spelled = {name.casefold(): name for name in lists}
        if (name := spelled.get(self._name.casefold())) is None:
            close = difflib.get_close_matches(self._name, lists, n=1) or ["OpenDrawer"]
            raise OneiroError(
                f"RoboCasa has no task or list '{self._name}'. Give a task such as {close[0]}, "
                f"or one of: {', '.join(registry.TASK_SET_REGISTRY)}."
            )
        return {
            "name": name,
            "horizons": {task: known[task]["horizon"] for task in lists[name]},
            "versions": installed_versions(*DISTRIBUTIONS, "robosuite", "mujoco", "numpy")
            | default_renderer(),
        }
