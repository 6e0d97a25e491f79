"""A SmolVLA's folder again, with its trained weights in the precision that they came in."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from oneiro.policies.folders import weight_files
from oneiro.policies.lerobot.names import ADAPTER_FILE, ADAPTER_WEIGHTS, TRAINING_RECORDS
from oneiro.policies.lerobot.settings import update_settings
from oneiro.policies.papers import set_card_aside
from oneiro.policies.plugins.saved import OUR_NAMES
from oneiro.policies.smolvla.spec import SmolVlaSpec
from oneiro.policies.vla.stored import rewrite


def write_checkpoint(source: SmolVlaSpec, trained: Mapping[str, Tensor], out: Path) -> None:
    """An adapter is merged in, so the result needs no base."""
    adapter, weights = source.adapter, weight_files(source.weights_folder)
    left_out = (*OUR_NAMES, *TRAINING_RECORDS, ADAPTER_FILE, ADAPTER_WEIGHTS)
    for path in source.folder.rglob("*"):
        inside = path.relative_to(source.folder)
        skipped = inside.parts[0] in left_out or any(part[0] == "." for part in inside.parts)
        if path.is_file() and not skipped and path not in weights:
            (out / inside).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, out / inside)
    set_card_aside(out)
    generator = torch.Generator().manual_seed(0)

    def change(name: str, old: Tensor) -> Tensor | None:
        if name in trained:
            return rounded_fairly(trained[name].detach().cpu(), old.dtype, generator)
        return adapter.applied(name, old).to(old.dtype) if adapter else None

    rewrite(source.weights_folder, weights, out, change)
    chunk, flow_steps = source.options.chunk, source.options.flow_steps
    update_settings(out, n_action_steps=chunk, num_steps=flow_steps, use_peft=False)


def rounded_fairly(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """To either neighbour in `dtype`, with the chances that leave the mean where it was.

    LeRobot holds most of the expert in bf16, whatever its file does. RL moves a weight by less than
    half a step of that, so rounding to the nearest would give the old weight back.
    """
    near = values.to(dtype)
    rest = values - near.to(values.dtype)
    far = torch.nextafter(near, torch.where(rest > 0, torch.inf, -torch.inf).to(dtype))
    step = far.to(values.dtype) - near.to(values.dtype)
    return torch.where(torch.rand(values.shape, generator=generator) < rest / step, far, near)
