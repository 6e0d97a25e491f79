"""Recognising a policy's architecture by its folder's contents. This needs no PyTorch."""

from __future__ import annotations

import re
import zipfile
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from oneiro.core.errors import OneiroError
from oneiro.core.files import refuse_placeholder, what_is_missing
from oneiro.policies.config import POLICY_FILE
from oneiro.policies.folders import (
    OFT_ADAPTER,
    RESIDUAL_REMEDY,
    RLINF_CONVERTED,
    RLINF_RESULT,
    RLINF_SHARDED,
    checkpoint_of,
    lerobot_type,
    own_config,
    weight_files,
)
from oneiro.policies.lerobot.names import ADAPTER_WEIGHTS, CONFIG_FILE
from oneiro.policies.plugins.naming import factory_in, flagged_plugin
from oneiro.policies.registry import ARCHITECTURES, LEROBOT, PLUGIN

EXPERT, RANDOM = "expert", "random"
MOST_NAME_BYTES = 16 * 2**20


def find_architecture(folder: Path) -> str | None:
    """None if that is no policy. A policy that Oneiro cannot load is refused by name."""
    folder = checkpoint_of(folder)
    if config := own_config(folder):
        return config.architecture
    if factory_in(folder) or (flagged_plugin() and folder.is_dir()):
        return PLUGIN
    if (kind := lerobot_type(folder)) == "smolvla":
        return "smolvla"
    files = weight_files(folder)
    ours = [name for name, entry in ARCHITECTURES.items() if entry.in_lerobot]
    if files and kind not in (None, *ours):
        return LEROBOT
    for path in files:
        if architecture := _architecture_in(path):
            return architecture
    if not files:
        _refuse_unmerged(folder)
    return None


def _architecture_in(path: Path) -> str | None:
    if path.is_dir():
        return "pi05"
    refuse_placeholder(path)
    names = _tensor_names(path) if path.suffix == ".safetensors" else _pickled_names(path)
    matches = [name for name, one in ARCHITECTURES.items() if one.tensor and one.tensor in names]
    if path.name == ADAPTER_WEIGHTS:
        if "openvla_oft" in matches or "base_model.model.language_model." in names:
            raise _unmerged_oft(path.parent)
        return "pi05"
    if not matches and path.name == RLINF_RESULT:
        raise OneiroError(
            f"{path} is damaged, or is RLinf's result for another policy than OpenVLA-OFT and "
            f"pi0.5. Copy it again if it is one of those. {RESIDUAL_REMEDY}"
        )
    return matches[0] if matches else None


def _tensor_names(path: Path) -> str:
    try:
        with safe_open(path, "numpy") as file:
            return " ".join(file.keys())
    except SafetensorError as error:
        raise OneiroError(
            f"{path} is damaged or incomplete ({error}). Copy or download it again."
        ) from None


def _pickled_names(path: Path) -> str:
    """The start of a `torch.save` file's pickle, as text. It holds the names, and is not run."""
    with suppress(zipfile.BadZipFile, StopIteration), zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as pickled:
            return pickled.read(MOST_NAME_BYTES).decode("latin-1")
    with path.open("rb") as file:
        return file.read(MOST_NAME_BYTES).decode("latin-1")


def _refuse_unmerged(folder: Path) -> None:
    if (folder / OFT_ADAPTER / ADAPTER_WEIGHTS).is_file():
        raise _unmerged_oft(folder)
    for place in (folder / "actor", folder):
        if sharded := [place / name for name in RLINF_SHARDED if (place / name).is_dir()]:
            raise OneiroError(
                f"{sharded[0]} is RLinf's sharded training state, which is read by running a "
                "pickle. Have RLinf save the full weights, or convert a dcp_checkpoint with its "
                f"convert_dcp_to_pt.py --output_path {place / RLINF_CONVERTED}."
            )


def _unmerged_oft(folder: Path) -> OneiroError:
    return OneiroError(
        f"{folder} holds a LoRA adapter of OpenVLA-OFT without its base. Merge the two with "
        "OpenVLA-OFT's merge_lora_weights_and_save.py, and give the folder that it writes."
    )


def architecture_of(folder: Path) -> str:
    if server := re.match(r"([a-z]{2,}):/+(.+)", folder.as_posix()):  # A path has lost one slash.
        url = "://".join(server.groups())
        raise OneiroError(
            f"{url} is a policy behind a server, and this needs a policy's weights. The residual "
            f"method takes it: `oneiro improve --policy {url}`, or `oneiro train` in a latent "
            "world model."
        )
    for nested, marker in (("policy", POLICY_FILE), ("pretrained_model", CONFIG_FILE)):
        if (folder / nested / marker).is_file() and not (folder / marker).is_file():
            raise OneiroError(f"{folder} is not a policy. Did you mean {folder / nested}?")
    if architecture := find_architecture(folder):
        return architecture
    if (name := folder.as_posix().casefold()) in (EXPERT, RANDOM):
        raise OneiroError(
            f"The {name} policy is a script, and this needs a policy's weights. Clone a policy "
            "from demonstrations with `oneiro fit policy`, and give its folder."
        )
    if re.fullmatch(r"[\w.-]+:\d+", folder.as_posix()) and not folder.exists():
        raise OneiroError(f"There is no folder {folder}. For a server, write ws://{folder}.")
    contents = f"{POLICY_FILE}, and no weights of OpenVLA-OFT, pi0.5 or a LeRobot policy"
    raise OneiroError(
        f"{folder} is not a policy: {what_is_missing(folder, contents)}. Give a checkpoint's "
        "folder, one written by `oneiro fit policy`, or a run's `policy` folder. For a policy of "
        "another kind, add --plugin module:factory."
    )
