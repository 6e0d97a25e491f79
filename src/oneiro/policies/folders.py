"""Recognising a policy's folder by its contents, without loading PyTorch."""

from __future__ import annotations

import re
import zipfile
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_document, read_json, refuse_placeholder
from oneiro.policies.config import POLICY_FILE, POLICY_WEIGHTS, PolicyConfig
from oneiro.policies.lerobot.names import ADAPTER_WEIGHTS, CONFIG_FILE
from oneiro.policies.pi05.orbax_files import find_params
from oneiro.policies.plugins.naming import factory_in, flagged_plugin

INDEX_FILE, SHARDS = "model.safetensors.index.json", "model-*-of-*.safetensors"
RLINF_RESULT, RLINF_CONVERTED = "full_weights.pt", "model.pt"
# Where weights lie in a checkpoint. All but the first are RLinf's.
PLACES = ("", "actor/model_state_dict", "model_state_dict", "actor")
RLINF_SHARDED = ("dcp_checkpoint", "local_shard_checkpoint")
OFT_ADAPTER = "lora_adapter"
MARKS = {
    "openvla_oft": "vision_backbone.",
    "smolvla": "vlm_with_expert.",
    "pi05": "action_in_proj.",
}
MOST_NAME_BYTES = 16 * 2**20
RESIDUAL_REMEDY = (
    "The residual method takes it: serve it as openpi's or RPent's server does, and give that URL "
    "to `oneiro improve --policy`. To fine-tune it, wrap it as a plug-in (--plugin module:factory)."
)


def own_config(folder: Path) -> PolicyConfig | None:
    path = folder / POLICY_FILE
    return read_document(path, "policy", PolicyConfig) if path.is_file() else None


def weight_files(folder: Path) -> list[Path]:
    """A checkpoint's safetensors files, its one pickle, or its one Orbax folder."""
    for place in PLACES:
        if files := _whole_weights(folder / place):
            return files
    if (folder / ADAPTER_WEIGHTS).is_file():
        return [folder / ADAPTER_WEIGHTS]
    return [params] if folder.is_dir() and (params := find_params(folder)) else []


def _whole_weights(place: Path) -> list[Path]:
    if (index := place / INDEX_FILE).is_file():
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not all(
            isinstance(name, str) and Path(name).name == name for name in shards.values()
        ):
            raise OneiroError(f"{index} does not list the folder's own files. Download it again.")
        return [place / name for name in sorted(set(shards.values()))]
    for name in (POLICY_WEIGHTS, RLINF_RESULT, RLINF_CONVERTED):
        if (place / name).is_file():
            return [place / name]
    return sorted(place.glob(SHARDS))


def checkpoint_of(path: Path) -> Path:
    """RLinf names a result by its file, which stands for the folder of its step."""
    if path.name not in (RLINF_RESULT, RLINF_CONVERTED) or not path.is_file():
        return path
    depth = max(len(Path(p).parts) for p in PLACES if path.match(str(Path(p, path.name))))
    return path.parents[depth]


def _lerobot_type(folder: Path) -> object:
    with suppress(OneiroError):  # Whatever needs the file says what is wrong with it.
        return read_json(folder / CONFIG_FILE).get("type")
    return None


def is_smolvla(folder: Path) -> bool:
    return _lerobot_type(folder) == "smolvla"


def find_architecture(folder: Path) -> str | None:
    """None if that is no policy. One that Oneiro cannot load is refused as what it is."""
    folder = checkpoint_of(folder)
    if config := own_config(folder):
        return config.architecture
    if factory_in(folder) or (flagged_plugin() and folder.is_dir()):
        return "plugin"
    if is_smolvla(folder):
        return "smolvla"
    files = weight_files(folder)
    if files and (kind := _lerobot_type(folder)) not in (None, "pi05"):
        raise OneiroError(
            f"{folder} is a LeRobot policy of the type {kind!r:.40}, and Oneiro loads only pi05 "
            f"and smolvla itself. {RESIDUAL_REMEDY}"
        )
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
    found = next((kind for kind, mark in MARKS.items() if mark in names), None)
    if path.name == ADAPTER_WEIGHTS:
        if found == "openvla_oft" or "base_model.model.language_model." in names:
            raise _unmerged_oft(path.parent)
        return "pi05"
    if found is None and path.name == RLINF_RESULT:
        raise OneiroError(
            f"{path} is damaged, or is RLinf's result for another policy than OpenVLA-OFT and "
            f"pi0.5. Copy it again if it is one of those. {RESIDUAL_REMEDY}"
        )
    return found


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
    raise OneiroError(
        f"{folder} is not a policy: it has no {POLICY_FILE}, and no weights of OpenVLA-OFT, pi0.5 "
        "or SmolVLA. Give such a checkpoint, a folder written by `oneiro fit policy`, or a run's "
        "`policy` folder. For a policy of another kind, add --plugin module:factory."
    )
