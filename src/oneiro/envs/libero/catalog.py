"""The tasks of one suite or level, as the installed benchmark lists them."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_text
from oneiro.envs.libero.controller import installed_controller
from oneiro.envs.libero.init_states import find_init_file, read_init_states
from oneiro.envs.libero.package import package_root, read_task_map
from oneiro.envs.scenes import OFFICIAL_THEN_FRESH
from oneiro.envs.versions import default_renderer, installed_versions

OFFICIAL, FRESH = "official", "fresh"
NAMED_CHOICES = OFFICIAL, FRESH, OFFICIAL_THEN_FRESH
DISTRIBUTIONS = ("hf-libero", "rlinf-libero", "rpent-libero", "libero")


class Catalog:
    """`level` is LIBERO-Safety's. `task` is a number or a name, or None for all."""

    def __init__(self, suite: str, level: int | None, task: str | None, init_states: str) -> None:
        if level is None:
            self._folder, names = suite, read_task_map("libero_suite_task_map.py")[suite]
        else:
            self._folder = f"{suite}/L{level}"
            names = read_task_map("vla_safety_task_map.py")[suite][level]
        self._init_states = init_states
        self._tasks = [
            (number, name)
            for number, name in enumerate(names)
            if task is None or task.casefold() in (str(number), name.casefold())
        ]
        if not self._tasks:
            raise OneiroError(
                f"{self._folder} has no task '{task}'. Give a number from 0 to {len(names) - 1}, "
                f"or a name such as {names[0]}."
            )

    def describe(self) -> dict[str, Any]:
        root, tasks, digest = package_root(), [], hashlib.sha256()
        named = self._init_states in NAMED_CHOICES
        stored = root / "init_files" if named else Path(self._init_states)
        for number, name in self._tasks:
            task: dict[str, Any] = {
                "number": number,
                "instruction": instruction_of(name),
                "file": str(root / "bddl_files" / self._folder / f"{name}.bddl"),
            }
            if self._init_states != FRESH:
                states = read_init_states(path := find_init_file(stored, self._folder, name))
                task |= {"init_file": str(path), "init_states": len(states)}
                task["once"] = self._init_states == OFFICIAL_THEN_FRESH
                digest.update(states.tobytes())
            tasks.append(task)
        versions = installed_versions(*DISTRIBUTIONS, "robosuite", "mujoco", "numpy")
        files = "".join(read_text(Path(task["file"])) for task in tasks)
        versions["task_files"] = hashlib.sha256(files.encode()).hexdigest()[:16]
        versions["init_states"] = self._init_states if named else digest.hexdigest()[:16]
        versions |= default_renderer()
        return {"tasks": tasks, "versions": versions, "controller": installed_controller()}


def instruction_of(task: str) -> str:
    """Policies were trained on the file's name. The sentence inside the file often differs."""
    return re.sub(r"^[A-Z_]*(SCENE\d+|HUMAN)_", "", task).replace("_", " ")
