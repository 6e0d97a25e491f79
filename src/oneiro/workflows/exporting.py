"""`export`: a run's policy as one self-contained folder, in the layout that it came in."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from oneiro.backend.weights import CPU
from oneiro.core.errors import OneiroError
from oneiro.core.files import read_document, staged_folder, write_document
from oneiro.core.hub import local_folder
from oneiro.core.monitor import Monitor
from oneiro.core.spec import Spec
from oneiro.core.vla import NO_OPTIONS, VlaOptions
from oneiro.evaluation.rounds import ImproveFolder
from oneiro.nn.image_encoder import ENCODER_FILE
from oneiro.policies.config import PLUGINS, POLICY_FILE, POLICY_WEIGHTS, PolicyConfig
from oneiro.policies.export import Precision, write_changed
from oneiro.policies.folders import architecture_of
from oneiro.policies.frozen import find_base, open_frozen
from oneiro.policies.lerobot.adapter import find_adapter
from oneiro.policies.lerobot.names import PROCESSOR_FILE
from oneiro.policies.loading import open_policy
from oneiro.policies.pi05.statistics import STATISTICS_FILE
from oneiro.policies.plugins.saved import copy_saved, read_saved
from oneiro.policies.residual.naming import named_base, naming_base
from oneiro.policies.residual.policy import load_network
from oneiro.runs.folder import RunFolder
from oneiro.runs.resume import check_output_folder
from oneiro.wire.urls import is_url

BASE_FOLDER = "base"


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
    return _export_policy(source, out, precision, overwrite, monitor)


def _export_policy(
    source: Path,
    out: Path,
    precision: Precision,
    overwrite: bool,
    monitor: Monitor,
    options: VlaOptions = NO_OPTIONS,
    robot: Spec | None = None,
) -> dict[str, Any]:
    _require_apart(source, out)
    if (architecture := architecture_of(source)) == "residual":
        return _export_residual(source, out, precision, overwrite, monitor)
    if architecture in PLUGINS:
        return _export_plugin(source, architecture, out, overwrite, options, robot)
    files = open_policy(source, options, robot)
    files.require_conventions()
    if blueprint := files.blueprint:
        _require_apart(blueprint.folder, out)
        _require_apart(blueprint.weights_folder, out)
    check_output_folder(out, POLICY_FILE, overwrite)
    result = {"policy": str(out), "architecture": files.config.architecture}
    with staged_folder(out) as folder:
        if blueprint is None:
            files.load(CPU)
            for name in (POLICY_FILE, POLICY_WEIGHTS):
                shutil.copyfile(files.folder / name, folder / name)
            return result | {"layout": "oneiro"}
        done = write_changed(blueprint, files.config, files.changes(), folder, precision, monitor)
    if blueprint.outside_statistics and (blueprint.folder / PROCESSOR_FILE).exists():
        monitor.warn(
            f"Training used the statistics in {out / STATISTICS_FILE}, and LeRobot will read "
            f"those of {PROCESSOR_FILE}. Make them the same."
        )
    return result | {"layout": blueprint.layout} | vars(done)


def _export_residual(
    source: Path, out: Path, precision: Precision, overwrite: bool, monitor: Monitor
) -> dict[str, Any]:
    """With its base in a folder inside it, unless that is served."""
    config = read_document(source / POLICY_FILE, "policy", PolicyConfig)
    assert config.residual is not None
    base = config.residual.base
    if not is_url(named_base() or base.policy):
        base = find_base(base, source, config.spec).record
        _require_apart(Path(base.policy), out)
    load_network(config, source, CPU)
    check_output_folder(out, POLICY_FILE, overwrite)
    with staged_folder(out) as folder:
        if not is_url(base.policy) and not is_url(named_base()):
            inner = folder / BASE_FOLDER
            _export_policy(
                Path(base.policy), inner, precision, False, monitor, base.vla, config.spec
            )
            # Merging a base's changes alters its fingerprint, and its options are now its own.
            with naming_base(None):
                base = open_frozen(str(inner), offered=config.spec).record
            base = replace(base, policy=BASE_FOLDER, vla=NO_OPTIONS)
        for name in (POLICY_WEIGHTS, ENCODER_FILE):
            shutil.copyfile(source / name, folder / name)
        config = replace(config, residual=replace(config.residual, base=base))
        write_document(folder / POLICY_FILE, "policy", config)
    return {"policy": str(out), "architecture": "residual", "layout": "oneiro", "base": base.policy}


def _export_plugin(
    source: Path,
    architecture: str,
    out: Path,
    overwrite: bool,
    options: VlaOptions,
    robot: Spec | None,
) -> dict[str, Any]:
    """What Oneiro saved is in the plug-in's layout already, so its code is not needed."""
    if architecture == "smolvla" and (adapter := find_adapter(source)):
        _require_apart(adapter.base, out)
    check_output_folder(out, POLICY_FILE, overwrite)
    with staged_folder(out) as folder:
        if (source / POLICY_FILE).is_file():
            copy_saved(source, folder)
        else:
            open_policy(source, options, robot).load(CPU).save(folder)
        layout = read_saved(folder).factory or "lerobot"
    return {"policy": str(out), "architecture": architecture, "layout": layout}


def _require_apart(source: Path, out: Path) -> None:
    first, second = source.resolve(), out.resolve()
    if first.is_relative_to(second) or second.is_relative_to(first):
        raise OneiroError(f"--out {out} would overwrite its source, {source}. Choose another.")
