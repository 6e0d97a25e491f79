"""Writing any policy as one self-contained folder, in the layout that it came in."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from oneiro.backend.weights import CPU
from oneiro.core.errors import OneiroError
from oneiro.core.files import PLUGIN_FILE, staged_folder
from oneiro.core.monitor import Monitor
from oneiro.core.spec import Spec
from oneiro.core.vla import NO_OPTIONS, VlaOptions
from oneiro.nn.image_encoder import ENCODER_FILE
from oneiro.policies.config import POLICY_FILE, POLICY_WEIGHTS, Precision, read_config
from oneiro.policies.detection import architecture_of
from oneiro.policies.frozen import find_base, open_frozen
from oneiro.policies.in_lerobot.checkpoint import open_checkpoint
from oneiro.policies.in_lerobot.choice import runs_in_lerobot
from oneiro.policies.loading import open_policy
from oneiro.policies.papers import CARD_FILE, carry_papers
from oneiro.policies.plugins.saved import copy_saved, read_saved
from oneiro.policies.registry import LEROBOT, RESIDUAL
from oneiro.policies.residual.correction import describe_residual, load_network
from oneiro.policies.residual.naming import named_base, naming_base
from oneiro.runs.resume import check_output_folder
from oneiro.wire.urls import is_url

BASE_FOLDER = "base"

Facts = dict[str, Any]


def export_policy(
    source: Path,
    out: Path,
    precision: Precision,
    overwrite: bool,
    monitor: Monitor,
    options: VlaOptions = NO_OPTIONS,
    robot: Spec | None = None,
    write_card: Callable[[Path, Facts], None] | None = None,
) -> Facts:
    """`write_card` is given the whole folder, just before that takes the place of `out`."""
    _require_apart(source, out)
    if (architecture := architecture_of(source)) == RESIDUAL:
        write = _residual_writer(source, out, precision, monitor)
    else:
        write = _writer(source, out, precision, monitor, options, robot)
    check_output_folder(out, POLICY_FILE, overwrite)
    with staged_folder(out, revised=[CARD_FILE] if write_card else []) as folder:
        facts = {"policy": str(out), "architecture": architecture} | write(folder)
        carry_papers(source, folder)
        if write_card:
            write_card(folder, facts)
    return facts


def _writer(
    source: Path,
    out: Path,
    precision: Precision,
    monitor: Monitor,
    options: VlaOptions,
    robot: Spec | None,
) -> Callable[[Path], Facts]:
    """Checks the source now. What it returns fills a folder."""
    if (source / POLICY_FILE).is_file() and (source / PLUGIN_FILE).is_file():
        # A plug-in that Oneiro saved is in its own layout already, so its code is not needed.
        def copy_plugin(folder: Path) -> Facts:
            copy_saved(source, folder)
            return {"layout": read_saved(source).layout}

        return copy_plugin
    if runs_in_lerobot(source):
        frozen = open_checkpoint(source, options, robot)

        def copy_frozen(folder: Path) -> Facts:
            frozen.export(folder)
            return {"architecture": LEROBOT, "layout": "lerobot"}

        return copy_frozen
    checkpoint = open_policy(source, options, robot)
    for other in checkpoint.other_folders():
        _require_apart(other, out)
    return lambda folder: checkpoint.export(folder, precision, monitor)


def _residual_writer(
    source: Path, out: Path, precision: Precision, monitor: Monitor
) -> Callable[[Path], Facts]:
    """Its base goes into a folder inside it, unless the base is behind a server."""
    config = read_config(source)
    assert config.residual is not None
    residual, given = config.residual, config.residual.base
    if not is_url(named_base() or given.policy):
        given = find_base(given, source, config.spec).record
        _require_apart(Path(given.policy), out)
    load_network(config, source, CPU)

    def write(folder: Path) -> Facts:
        base = given
        if not is_url(base.policy) and not is_url(named_base()):
            inner = folder / BASE_FOLDER
            export_policy(
                Path(base.policy), inner, precision, False, monitor, base.vla, config.spec
            )
            carry_papers(inner, folder)
            # Merging a base's changes alters its fingerprint, and its options are now its own.
            with naming_base(None):
                base = open_frozen(str(inner), offered=config.spec).record
            base = replace(base, policy=BASE_FOLDER, vla=NO_OPTIONS)
        for name in (POLICY_WEIGHTS, ENCODER_FILE):
            shutil.copyfile(source / name, folder / name)
        described = replace(config, residual=replace(residual, base=base))
        describe_residual(folder, described)
        return {"layout": "oneiro", "base": base.policy}

    return write


def _require_apart(source: Path, out: Path) -> None:
    first, second = source.resolve(), out.resolve()
    if first.is_relative_to(second) or second.is_relative_to(first):
        raise OneiroError(f"--out {out} would overwrite its source, {source}. Choose another.")
