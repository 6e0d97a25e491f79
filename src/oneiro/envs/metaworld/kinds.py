"""From `metaworld/TASK` to an environment."""

from __future__ import annotations

import difflib
from dataclasses import replace

from oneiro.core.errors import OneiroError
from oneiro.envs.graphics import with_graphics
from oneiro.envs.installed import ask, launch_in
from oneiro.envs.kind import EnvKind
from oneiro.envs.metaworld.spec import ADAPTER_VERSION, MAX_STEPS, spec_of
from oneiro.envs.options import SimulatorOptions

MODULE = "oneiro.envs.metaworld.simulator"


def find_metaworld(parts: list[str], options: SimulatorOptions) -> EnvKind:
    launch, warnings = with_graphics(launch_in("metaworld", options), options.cuda_device)
    catalog = ask(launch, f"{MODULE}:Catalog")
    task = "/".join(parts).casefold().replace("_", "-").removesuffix("-v3")
    if task not in catalog["tasks"]:
        close = difflib.get_close_matches(task, catalog["tasks"], n=1)
        remedy = f"Did you mean {close[0]}?" if close else f"Use: {', '.join(catalog['tasks'])}."
        raise OneiroError(f"'{task:.60}' is not a TASK of metaworld/TASK. {remedy}")
    return EnvKind(
        f"metaworld/{task}",
        spec_of(task),
        MAX_STEPS,
        None,
        catalog["versions"] | {"adapter": str(ADAPTER_VERSION)},
        replace(launch, target=f"{MODULE}:MetaWorld", arguments={"task": task}, shared=True),
        meta={"suite": "metaworld", "task": 0},
        warnings=warnings,
    )
