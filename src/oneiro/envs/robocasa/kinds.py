"""From `robocasa/…` to an environment."""

from __future__ import annotations

import os
from dataclasses import replace

from oneiro.core.errors import OneiroError
from oneiro.envs.graphics import with_graphics
from oneiro.envs.installed import ask, launch_in
from oneiro.envs.kind import EnvKind, Task
from oneiro.envs.options import SimulatorOptions
from oneiro.envs.robocasa.spec import RESET_SEED_VARIABLE, SPEC

# Raise this with any change to the adapter that alters an episode: results record it.
ADAPTER_VERSION = 1
SIMULATOR = "oneiro.envs.robocasa.simulator:RoboCasa"


def find_robocasa(parts: list[str], options: SimulatorOptions) -> EnvKind:
    if len(parts) != 1:
        raise OneiroError(
            f"'{'/'.join(['robocasa', *parts])}' is not robocasa/TASK or robocasa/LIST, such as "
            "robocasa/OpenDrawer or robocasa/target50."
        )
    split, reset_seed = options.split or "target", _reset_seed()
    launch, warnings = with_graphics(launch_in("robocasa", options), options.cuda_device)
    catalog = ask(launch, "oneiro.envs.robocasa.catalog:Catalog", name=parts[0])
    horizons = catalog["horizons"]
    versions = catalog["versions"] | {"split": split, "adapter": str(ADAPTER_VERSION)}
    if reset_seed is not None:
        versions["reset_seed"] = str(reset_seed)
        warnings += (f"{RESET_SEED_VARIABLE} is set, so every episode of a task has one scene.",)
    layouts = None if reset_seed is None else 1
    arguments = {"tasks": list(horizons), "split": split, "reset_seed": reset_seed}
    return EnvKind(
        f"robocasa/{catalog['name']}",
        SPEC,
        max(horizons.values()),
        None,
        versions,
        replace(launch, target=SIMULATOR, arguments=arguments, compiles=True),
        tasks=tuple(Task(f"robocasa/{task}", steps, layouts) for task, steps in horizons.items()),
        has_expert=False,
        table="robocasa",
        meta={"task_name": catalog["name"], "split": split},
        warnings=warnings,
    )


def _reset_seed() -> int | None:
    if not (text := os.environ.get(RESET_SEED_VARIABLE, "").strip()):
        return None
    if not (text.isdecimal() and len(text) <= 10 and int(text) < 2**32):
        raise OneiroError(
            f"{RESET_SEED_VARIABLE} is '{text:.40}', but must be an integer from 0 to 2**32 - 1."
        )
    return int(text)
