"""`export`: a run's policy, in the layout that it came in."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from oneiro.backend.weights import CPU
from oneiro.core.errors import OneiroError
from oneiro.core.files import check_output_folder, staged_folder
from oneiro.core.hub import local_folder
from oneiro.core.monitor import Monitor
from oneiro.evaluation.rounds import ImproveFolder
from oneiro.policies.config import PLUGINS, POLICY_FILE, POLICY_WEIGHTS
from oneiro.policies.export import BEARABLE_ROUNDING, Precision, write_changed, written_names
from oneiro.policies.folders import architecture_of
from oneiro.policies.lerobot.adapter import find_adapter
from oneiro.policies.lerobot.names import PROCESSOR_FILE
from oneiro.policies.loading import open_policy
from oneiro.policies.pi05.statistics import STATISTICS_FILE
from oneiro.policies.plugins.saved import copy_saved, read_saved, replaceable_names
from oneiro.training.run_folder import RunFolder


def export(
    source: Path, out: Path, precision: Precision, overwrite: bool, monitor: Monitor
) -> dict[str, Any]:
    run = RunFolder(source)
    if run.exists() and not run.policy.exists():
        raise OneiroError(
            f"{source} has not finished. Continue it with `oneiro train --resume`, or export one "
            f"of {run.checkpoints}."
        )
    rounds = ImproveFolder(source)
    if rounds.exists() and not rounds.policy.exists():
        raise OneiroError(
            f"{source} has shown no policy to be better, so keep the one that you began with. "
            f"{rounds.report} says why."
        )
    source = local_folder(
        run.policy if run.exists() else rounds.policy if rounds.exists() else source
    )
    _require_apart(source, out)
    if (architecture := architecture_of(source)) in PLUGINS:
        return _export_plugin(source, architecture, out, overwrite)
    files = open_policy(source)
    if blueprint := files.blueprint:
        _require_apart(blueprint.folder, out)
        _require_apart(blueprint.weights_folder, out)
    check_output_folder(
        out, written_names(blueprint) if blueprint else (POLICY_FILE, POLICY_WEIGHTS), overwrite
    )
    result = {"policy": str(out), "architecture": files.config.architecture}
    with staged_folder(out) as folder:
        if blueprint is None:
            files.load(CPU)
            for name in (POLICY_FILE, POLICY_WEIGHTS):
                shutil.copyfile(files.folder / name, folder / name)
            return result | {"layout": "oneiro"}
        done = write_changed(blueprint, files.config, files.changes(), folder, precision)
    if blueprint.outside_statistics and (blueprint.folder / PROCESSOR_FILE).exists():
        monitor.warn(
            f"Training used the statistics in {out / STATISTICS_FILE}, and LeRobot will read "
            f"those of {PROCESSOR_FILE}. Make them the same."
        )
    if done.rounding > BEARABLE_ROUNDING:
        kept = (
            "It is stored in fp32, so load it in fp32."
            if done.widened
            else "Pass --precision fp32."
        )
        monitor.warn(
            f"What training changed is so small that the checkpoint's own precision would round it "
            f"by {done.rounding:.0%}. {kept}"
        )
    return result | {"layout": blueprint.layout} | vars(done)


def _export_plugin(source: Path, architecture: str, out: Path, overwrite: bool) -> dict[str, Any]:
    """What Oneiro saved is in the plug-in's layout already, so its code is not needed."""
    if architecture == "smolvla" and (adapter := find_adapter(source)):
        _require_apart(adapter.base, out)
    check_output_folder(out, replaceable_names(out), overwrite)
    with staged_folder(out) as folder:
        if (source / POLICY_FILE).is_file():
            copy_saved(source, folder)
        else:
            open_policy(source).load(CPU).save(folder)
        layout = read_saved(folder).factory or "lerobot"
    return {"policy": str(out), "architecture": architecture, "layout": layout}


def _require_apart(source: Path, out: Path) -> None:
    first, second = source.resolve(), out.resolve()
    if first.is_relative_to(second) or second.is_relative_to(first):
        raise OneiroError(f"--out {out} would overwrite its source, {source}. Choose another.")
