"""Writing a policy in the layout that it came in."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from oneiro.backend.weights import VERSION_KEY, write_safetensors
from oneiro.core.files import FORMAT_VERSION, write_bytes, write_document
from oneiro.policies.config import POLICY_FILE, POLICY_WEIGHTS, PolicyConfig
from oneiro.policies.folders import weight_files
from oneiro.policies.lerobot.names import ADAPTER_FILE, ADAPTER_WEIGHTS
from oneiro.policies.pi05.statistics import STATISTICS_FILE
from oneiro.policies.vla import lora
from oneiro.policies.vla.blueprint import Blueprint
from oneiro.policies.vla.stored import read_file, rewrite

Precision = Literal["auto", "same", "fp32"]

# `auto` keeps the checkpoint's precision unless its rounding is more than this share of a change.
BEARABLE_ROUNDING = 0.25
LEFT_BEHIND = ("train_state",)


@dataclass(frozen=True)
class Exported:
    changed_tensors: int
    rounding: float
    """What the checkpoint's own precision does to the change, as a share of its size."""
    widened: bool


def write_changed(
    blueprint: Blueprint,
    config: PolicyConfig,
    changes: Mapping[str, Tensor],
    out: Path,
    precision: Precision = "auto",
) -> Exported:
    """The checkpoint with any adapter and `changes` merged in. The rest of its folder is copied."""
    files = weight_files(blueprint.weights_folder)
    count, rounding = _survey(blueprint, files, changes)
    needs_fp32 = rounding > BEARABLE_ROUNDING or blueprint.layout == "orbax"  # Its writer widens.
    widened = precision == "fp32" or (precision == "auto" and needs_fp32)

    def change(name: str, old: Tensor) -> Tensor | None:
        new = _merged(blueprint, changes, name, old)[1]
        return None if new is old else new if widened else new.to(old.dtype)

    merged = [blueprint.folder / name for name in (ADAPTER_FILE, ADAPTER_WEIGHTS)]
    _copy_the_rest(blueprint.folder, merged if blueprint.adapter else files, out)
    rewrite(blueprint.weights_folder, files, out, change)
    blueprint.write_settings(out, config.spec.cameras, widened and bool(count))
    _write_config(blueprint, config, out)
    return Exported(count, rounding, widened)


def write_new(blueprint: Blueprint, config: PolicyConfig, weights: Mapping[str, Tensor]) -> None:
    """Completes the folder of a checkpoint that has no weights yet. Unused tensors are zeros."""
    stored = {name: torch.zeros(shape) for name, shape in blueprint.shapes.items()}
    for name, tensor in stored.items():
        for ours, view in blueprint.views(name, tensor).items():
            view.copy_(weights[ours].detach())
    stamp = {"format": "pt", VERSION_KEY: str(FORMAT_VERSION)}
    write_safetensors(blueprint.folder / POLICY_WEIGHTS, stored, stamp)
    _write_config(blueprint, config, blueprint.folder)


def _merged(
    blueprint: Blueprint, changes: Mapping[str, Tensor], name: str, old: Tensor
) -> tuple[Tensor, Tensor]:
    """With the adapter, and then with `changes` too. What changes nothing makes no copy."""
    adapted = blueprint.adapter.applied(name, old) if blueprint.adapter else old
    found = {
        ours: weight
        for ours, view in blueprint.views(name, adapted).items()
        if (weight := lora.changed_weight(changes, ours, view)) is not None
    }
    if not found:
        return adapted, adapted
    new = adapted.to(torch.float32, copy=True)
    for ours, view in blueprint.views(name, new).items():
        if ours in found:
            view.copy_(found[ours])
    return adapted, new


def _survey(
    blueprint: Blueprint, files: list[Path], changes: Mapping[str, Tensor]
) -> tuple[int, float]:
    count, moved, lost = 0, 0.0, 0.0
    for path in files:
        for name, old in read_file(path).items():
            adapted, new = _merged(blueprint, changes, name, old)
            if new is not old:
                count += 1
                # A large adapter must not hide that training's own change is rounded away.
                moved += float((new - (adapted if changes else old)).square().sum())
                lost += float((new - new.to(blueprint.loaded_as(name, old.dtype))).square().sum())
    return count, (lost / moved) ** 0.5 if moved else 0.0


def _copy_the_rest(folder: Path, weights: list[Path], out: Path) -> None:
    def skipped(place: str, names: list[str]) -> list[str]:
        return [n for n in names if n[0] == "." or n in LEFT_BEHIND or Path(place, n) in weights]

    # Contents only: files in a cache may be links, and read-only.
    shutil.copytree(folder, out, ignore=skipped, copy_function=shutil.copyfile, dirs_exist_ok=True)
    for place in (out, *out.rglob("*/")):
        place.chmod(place.stat().st_mode | 0o200)


def _write_config(blueprint: Blueprint, config: PolicyConfig, out: Path) -> None:
    # The maker's code reads the checkpoint's own statistics, so those must be the ones in use.
    for path in list(out.rglob(STATISTICS_FILE)) if blueprint.outside_statistics else ():
        write_bytes(path, blueprint.outside_statistics or b"")
    options = blueprint.standing_alone(out, relative=True)
    origin = config.base.fingerprint if config.base else None
    write_document(
        out / POLICY_FILE, "policy", replace(config, vla=options, base=None, trained_from=origin)
    )
