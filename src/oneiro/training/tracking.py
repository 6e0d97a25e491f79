"""A copy of a command's metrics in Weights & Biases, for a caller who names a project there."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError, needing_extra
from oneiro.core.monitor import Monitor

# Only metrics and settings are sent: no output, code, commit, packages or facts of the machine.
SENDS_NO_MORE: dict[str, Any] = {
    "console": "off",
    "host": "",
    "save_code": False,
    "disable_git": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}

_current: ContextVar[_Tracker | None] = ContextVar("tracker", default=None)


@contextmanager
def tracking(project: str | None, out: Path, settings: Any, monitor: Monitor) -> Iterator[None]:
    """One W&B run for this call. A resumed command's runs share the group that `out` names."""
    if project is None:
        yield
        return
    # Otherwise it reports its own errors to its makers, whom the caller has not named.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    with needing_extra("--wandb", "wandb", "wandb"):
        import wandb
    entity, _, name = project.rpartition("/")
    if not name:
        raise OneiroError("--wandb names no project. Give PROJECT or ENTITY/PROJECT.")
    out = out.resolve()
    try:
        run = wandb.init(
            entity=entity or None, project=name, name=out.name, group=out.name, config=settings,
            reinit="create_new", settings=wandb.Settings(**SENDS_NO_MORE),
        )  # fmt: skip
    except (wandb.Error, ValueError) as error:
        raise OneiroError(
            f"Weights & Biases could not start a run ({error!s:.300}). Check --wandb and `wandb "
            "login`, set WANDB_MODE=offline, or leave the flag out."
        ) from None
    tracker, exit_code = _Tracker(run, out, monitor), 1
    token = _current.set(tracker)
    try:
        yield
        exit_code = 0
    finally:
        _current.reset(token)
        with tracker.surviving():
            run.finish(exit_code)


def track(folder: Path, axis: str, step: int, metrics: Mapping[str, float]) -> None:
    """Plots these against `axis`. A `folder` within the command's output prefixes their names."""
    if tracker := _current.get():
        tracker.log(folder, axis, step, metrics)


class _Tracker:
    def __init__(self, run: Any, out: Path, monitor: Monitor) -> None:
        self._run, self._out, self._monitor = run, out, monitor
        self._defined: set[str] = set()
        self._has_failed = False

    def log(self, folder: Path, axis: str, step: int, metrics: Mapping[str, float]) -> None:
        # W&B's own step may never go back, while each round counts its iterations from 0.
        with self.surviving():
            within = folder.resolve().relative_to(self._out)
            axis = (within / axis).as_posix()
            named = {(within / name).as_posix(): value for name, value in metrics.items()}
            for name in named.keys() - self._defined:
                self._run.define_metric(name, step_metric=axis)
            self._defined |= named.keys()
            self._run.log(named | {axis: step})

    @contextmanager
    def surviving(self) -> Iterator[None]:
        """It is only a copy, so its failure must not cost the run's real episodes."""
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                self._monitor.warn(f"Weights & Biases is missing metrics ({error!s:.200}).")
            self._has_failed = True
