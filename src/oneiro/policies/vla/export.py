"""Writing a policy in the layout that it came in."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oneiro.backend.weights import VERSION_KEY, write_safetensors
from oneiro.core.files import FORMAT_VERSION, write_bytes
from oneiro.core.monitor import Monitor
from oneiro.policies.config import POLICY_WEIGHTS, PolicyConfig, Precision
from oneiro.policies.folders import NORM_STATS_FILE, RLINF_SHARDED, weight_files
from oneiro.policies.lerobot.names import ADAPTER_FILE, ADAPTER_WEIGHTS, TRAINING_RECORDS
from oneiro.policies.orbax.files import own_entries
from oneiro.policies.papers import set_card_aside
from oneiro.policies.vla.merging import BEARABLE_ROUNDING, merged, survey
from oneiro.policies.vla.spec import CheckpointSpec
from oneiro.policies.vla.stored import rewrite

LEFT_BEHIND = ("train_state", *TRAINING_RECORDS, *RLINF_SHARDED)


def write_changed(
    spec: CheckpointSpec,
    config: PolicyConfig,
    changes: Mapping[str, Tensor],
    out: Path,
    precision: Precision,
    monitor: Monitor,
) -> dict[str, Any]:
    """The checkpoint with any adapter and `changes` merged in. The rest of its folder is copied."""
    files = weight_files(spec.weights_folder)
    count, rounding = survey(spec, changes)
    needs_fp32 = rounding > BEARABLE_ROUNDING or spec.layout == "orbax"  # Its writer widens.
    widened = precision == "fp32" or (precision == "auto" and needs_fp32)
    wider: list[str] = []

    def change(name: str, old: Tensor) -> Tensor | None:
        if (new := merged(spec, changes, name, old)[1]) is old:
            return None
        is_held_whole = precision == "auto" and spec.loaded_as(name) == torch.float32
        if not (widened or is_held_whole):
            return new.to(old.dtype)
        if new.dtype != old.dtype:
            wider.append(name)
        return new

    left_out, target = files, out
    if spec.adapter:
        left_out = [spec.folder / name for name in (ADAPTER_FILE, ADAPTER_WEIGHTS)]
    elif files == [spec.folder]:  # Orbax's folder itself was named, and not the one above it.
        left_out, target = own_entries(spec.folder), out / "params"
    _copy_the_rest(spec.folder, left_out, out)
    set_card_aside(out)
    rewrite(spec.weights_folder, files, target, change)
    spec.write_settings(out, config.spec.cameras, widened and bool(count))
    _write_config(spec, config, out)
    if rounding > BEARABLE_ROUNDING:
        monitor.warn(_rounding_warning(spec, rounding, widened))
    elif wider:
        monitor.info(f"{len(wider)} changed tensors are now stored in fp32, as they are run.")
    return {"changed_tensors": count, "rounding": rounding, "widened": widened}


def _rounding_warning(spec: CheckpointSpec, rounding: float, widened: bool) -> str:
    text = f"What training changed is so small that bf16 rounds it by {rounding:.0%}."
    if not spec.loads_fp32_if_told:
        stored = "It is stored in fp32, but the" if widened else "The"
        return (
            f"{text} {stored} maker's code loads it in bf16, so `eval` measures it in bf16 too. "
            "Train for longer, or at a higher learning rate, to keep more of it."
        )
    if widened:
        return f"{text} It is stored in fp32, and config.json has LeRobot load it in fp32."
    return f"{text} Pass --precision fp32."


def write_new(spec: CheckpointSpec, config: PolicyConfig, weights: Mapping[str, Tensor]) -> None:
    """Completes the folder of a checkpoint that has no weights yet. Unused tensors are zeros."""
    stored = {name: torch.zeros(shape) for name, shape in spec.shapes.items()}
    for name, tensor in stored.items():
        for ours, view in spec.views(name, tensor).items():
            view.copy_(weights[ours].detach())
    stamp = {"format": "pt", VERSION_KEY: str(FORMAT_VERSION)}
    write_safetensors(spec.folder / POLICY_WEIGHTS, stored, stamp)
    _write_config(spec, config, spec.folder)


def _copy_the_rest(folder: Path, weights: list[Path], out: Path) -> None:
    def skipped(place: str, names: list[str]) -> list[str]:
        return [n for n in names if n[0] == "." or n in LEFT_BEHIND or Path(place, n) in weights]

    # Contents only: files in a cache may be links, and read-only.
    shutil.copytree(folder, out, ignore=skipped, copy_function=shutil.copyfile, dirs_exist_ok=True)
    for place in (out, *out.rglob("*/")):
        place.chmod(place.stat().st_mode | 0o200)


def _write_config(spec: CheckpointSpec, config: PolicyConfig, out: Path) -> None:
    # The maker's code reads the checkpoint's own statistics, so those must be the ones in use.
    for path in list(out.rglob(NORM_STATS_FILE)) if spec.outside_statistics else ():
        write_bytes(path, spec.outside_statistics or b"")
    options = spec.copy_given_files(out, relative=True)
    origin = config.base.fingerprint if config.base else None
    replace(config, vla=options, base=None, trained_from=origin).save(out)
