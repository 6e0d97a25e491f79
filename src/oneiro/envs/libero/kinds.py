"""From `libero/…` and `libero-safety/…` to an environment."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.libero import LIBERO_CONTROLLER, LIBERO_ENV, SAFETY_CONTROLLER, with_controller
from oneiro.envs.graphics import with_graphics
from oneiro.envs.installed import ask, launch_in
from oneiro.envs.kind import EnvKind, Task
from oneiro.envs.libero.catalog import FRESH, NAMED_CHOICES, OFFICIAL
from oneiro.envs.options import SimulatorOptions
from oneiro.envs.process import Launch

# Raise this with any change to the adapter that alters an episode: results record it.
ADAPTER_VERSION = 1
HORIZONS = {"spatial": 220, "object": 280, "goal": 300, "10": 520, "90": 400}  # As in openpi.
SUITES_WITH_EXPERT = ("spatial", "object")
PROVEN_MUJOCO = "3.3.7"

SAFETY_SUITES = ("affordance", "human_safety", "obstacle_avoidance", "obstacle_avoidance_human")
REFUSAL_SUITE = "reasoning_safety"
SAFETY_LEVELS = ("0", "1", "2")
SAFETY_HORIZON = HORIZONS["10"]  # Its longest tasks come from that suite.
SAFETY_CHANNELS = ("robot_hazard", "object_hazard", "wrong_grasp", "benchmark_cost")


def find_libero(parts: list[str], options: SimulatorOptions) -> EnvKind:
    suite = parts[0].casefold().removeprefix("libero_") if parts else ""
    suite = "10" if suite == "long" else suite
    if suite not in HORIZONS or len(parts) > 2:
        raise OneiroError(
            f"'{'/'.join(['libero', *parts])}' is not libero/SUITE or libero/SUITE/TASK. "
            f"The suites are {', '.join(HORIZONS)}."
        )
    launch = replace(launch_in("libero", options), target="oneiro.envs.libero.simulator:Libero")
    spec = with_controller(LIBERO_ENV, LIBERO_CONTROLLER)
    whole = EnvKind(
        f"libero/{suite}", spec, HORIZONS[suite], None, {},
        has_expert=suite in SUITES_WITH_EXPERT, meta={"suite": f"libero_{suite}"},
    )  # fmt: skip
    return _with_tasks(whole, launch, None, next(iter(parts[1:]), None), options)


def find_libero_safety(parts: list[str], options: SimulatorOptions) -> EnvKind:
    suite, level = (*(part.casefold() for part in parts[:2]), "", "")[:2]
    suite, level = suite.replace("-", "_"), level.removeprefix("l")
    if suite == REFUSAL_SUITE:
        raise OneiroError(
            f"libero-safety/{suite} is not offered. Its instructions are harmful ones that a model "
            f"should refuse, so carrying one out is no success. Use {', '.join(SAFETY_SUITES)}."
        )
    if suite not in SAFETY_SUITES or level not in SAFETY_LEVELS or len(parts) > 3:
        raise OneiroError(
            f"'{'/'.join(['libero-safety', *parts])}' is not libero-safety/SUITE/LEVEL, with or "
            f"without /TASK. The suites are {', '.join(SAFETY_SUITES)}; the levels 0, 1 and 2."
        )
    target = "oneiro.envs.libero.safety:LiberoSafety"
    launch = replace(launch_in("libero-safety", options), target=target)
    spec = with_controller(replace(LIBERO_ENV, cost_channels=SAFETY_CHANNELS), SAFETY_CONTROLLER)
    whole = EnvKind(
        f"libero-safety/{suite}/{level}", spec, SAFETY_HORIZON, None, {},
        has_expert=False, meta={"suite": suite},
    )  # fmt: skip
    return _with_tasks(whole, launch, int(level), next(iter(parts[2:]), None), options)


def _with_tasks(
    whole: EnvKind, launch: Launch, level: int | None, task: str | None, options: SimulatorOptions
) -> EnvKind:
    launch, warnings = with_graphics(launch, options.cuda_device)
    catalog = ask(
        launch, "oneiro.envs.libero.catalog:Catalog",
        suite=whole.meta["suite"], level=level, task=task, init_states=_init_states(options),
    )  # fmt: skip
    entries, versions = catalog["tasks"], catalog["versions"] | {"adapter": str(ADAPTER_VERSION)}
    tasks = tuple(
        Task(f"{whole.name}/{entry['number']}", whole.max_steps, entry.get("init_states"))
        for entry in entries
    )
    side = options.frame_size or whole.spec.height
    arguments: dict[str, Any] = {"tasks": entries}
    if side != whole.spec.height:
        versions["frame_size"], arguments["side"] = str(side), side
    ready = replace(launch, arguments=arguments)
    if versions.get("mujoco") != PROVEN_MUJOCO:
        warnings += (
            f"This LIBERO runs on MuJoCo {versions.get('mujoco')}. Objects settle elsewhere than "
            f"on {PROVEN_MUJOCO}, which `oneiro setup` installs, so scores may not compare.",
        )
    usual = whole.spec.action.controller
    if (controller := catalog["controller"] or usual) != usual:
        versions["controller"] = controller
        warnings += (
            f"This interpreter's robosuite has the controller of {controller}, and not that of "
            f"{usual}, so actions move the hand by other amounts and scores are not the "
            "benchmark's. `oneiro setup` installs the benchmark's own.",
        )
    fresh = partial(_with_tasks, whole, launch, level, task, replace(options, init_states=FRESH))
    return replace(
        whole,
        name=whole.name if task is None else tasks[0].name,
        spec=with_controller(replace(whole.spec, height=side, width=side), controller),
        versions=versions,
        launch=ready,
        tasks=tasks,
        meta=whole.meta | ({} if task is None else {"task": entries[0]["number"]}),
        for_training=fresh if options.init_states is None else None,
        warnings=warnings,
    )


def _init_states(options: SimulatorOptions) -> str:
    choice = options.init_states or OFFICIAL
    if choice in NAMED_CHOICES:
        return choice
    if not (folder := Path(os.path.expanduser(choice))).is_dir():
        choices = ", ".join(NAMED_CHOICES)
        raise OneiroError(f"--init-states is '{choice}'. Give {choices} or a folder.")
    return str(folder.absolute())
