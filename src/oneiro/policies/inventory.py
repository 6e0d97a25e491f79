"""Finding and reading the weights of a third party's checkpoint, so that no file is ignored."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from oneiro.backend.weights import read_tensors
from oneiro.core.errors import OneiroError
from oneiro.core.files import WEIGHT_FILES, fingerprint
from oneiro.policies.folders import OFT_ADAPTER, RLINF_SHARDED, own_config, weight_files
from oneiro.policies.lerobot.processors import all_steps
from oneiro.policies.orbax.files import MANIFEST_FILE

HEAD, PROJECTOR = "action_head", "proprio_projector"
SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".distcp")
# What only training reads, and the statistics of processor steps that are no longer listed.
IDLE_FILES = re.compile(
    r"(optim|scheduler|lr_scheduler|scaler|rng_state|random_states|training_|trainer_|metadata)"
    r"|value_head|critic|policy_(pre|post)processor"
)
# The same, other steps' checkpoints, and the adapter that OpenVLA-OFT has merged into its shards.
IDLE_FOLDERS = re.compile(
    r"\..*|train(ing)?_state|critic|wandb|checkpoints|(checkpoint-|global_step_)?\d+|"
    + "|".join((OFT_ADAPTER, *RLINF_SHARDED))
)


def oft_part(folder: Path, part: str) -> Path | None:
    """OpenVLA-OFT keeps each added network in a file such as action_head--150000_checkpoint.pt."""
    if (own := own_config(folder)) and own.vla and own.vla.center_crop is None:
        return None  # Oneiro trained its action tokens, and only copied those files along.
    paths = sorted(folder.glob(f"{part}*checkpoint*.pt"))
    if len(paths) > 1:
        raise OneiroError(
            f"{folder} holds {paths[0].name} and {paths[1].name}. Keep only the one from the same "
            "step as the other weights."
        )
    return paths[0] if paths else None


def require_accounted(folder: Path, further: list[Path]) -> None:
    """`further` are the files that are read besides the main weights."""
    used = weight_files(folder)
    read = {*used, *further}
    if unread := [path for path in _weights_under(folder) if path not in read]:
        names = ", ".join(path.relative_to(folder).as_posix() for path in unread[:4])
        raise OneiroError(
            f"{folder} holds weights that would not be run: {names}. Oneiro would read "
            f"{used[0].relative_to(folder).as_posix() if used else 'nothing'}. Keep only the "
            "weights that the policy acts with in the folder, and move the others out of it."
        )


def read_weights(folder: Path) -> dict[str, Tensor]:
    """The tensors of a checkpoint whose main weights are safetensors files."""
    return {n: tensor for path in weight_files(folder) for n, tensor in read_tensors(path).items()}


def checkpoint_fingerprint(folder: Path) -> str:
    """It also covers the files that are run but lie outside the usual patterns."""
    usual = {path for pattern in WEIGHT_FILES for path in folder.glob(pattern)}
    further = [p for p in weight_files(folder) + oft_parts(folder) if p.is_file()]
    names = [glob.escape(str(p.relative_to(folder))) for p in further if p not in usual]
    return fingerprint(folder, (*WEIGHT_FILES, *names))


def oft_parts(folder: Path) -> list[Path]:
    return [path for part in (HEAD, PROJECTOR) if (path := oft_part(folder, part))]


def processor_states(folder: Path) -> list[Path]:
    """The statistics of LeRobot's processor steps."""
    return [folder / Path(step.state_file).name for step in all_steps(folder)]


def _weights_under(folder: Path) -> Iterator[Path]:
    for place, inner, files in os.walk(folder):
        inner[:] = sorted(name for name in inner if not IDLE_FOLDERS.fullmatch(name))
        if MANIFEST_FILE in files:
            inner.clear()
            yield Path(place)
        for name in sorted(files):
            if name.endswith(SUFFIXES) and name[0] != "." and not IDLE_FILES.match(name):
                yield Path(place, name)
