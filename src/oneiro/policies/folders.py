"""Recognising a policy's folder by its contents, without loading PyTorch."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_document, read_json, refuse_placeholder
from oneiro.policies.config import POLICY_FILE, POLICY_WEIGHTS, PolicyConfig
from oneiro.policies.lerobot.names import ADAPTER_WEIGHTS, CONFIG_FILE
from oneiro.policies.pi05.orbax_files import find_params
from oneiro.policies.plugins.naming import factory_in, flagged_plugin

INDEX_FILE = "model.safetensors.index.json"
RLINF_RESULTS = ("actor/model_state_dict/full_weights.pt", "model_state_dict/full_weights.pt")
MARKS = {
    "openvla_oft": "vision_backbone.",
    "smolvla": "vlm_with_expert.",
    "pi05": "action_in_proj.",
}


def own_config(folder: Path) -> PolicyConfig | None:
    path = folder / POLICY_FILE
    return read_document(path, "policy", PolicyConfig) if path.is_file() else None


def weight_files(folder: Path) -> list[Path]:
    """A checkpoint's safetensors files, its one pickle, or its one Orbax folder."""
    if (index := folder / INDEX_FILE).is_file():
        places = read_json(index).get("weight_map")
        if not isinstance(places, dict) or not all(
            isinstance(name, str) and Path(name).name == name for name in places.values()
        ):
            raise OneiroError(f"{index} does not list the folder's own files. Download it again.")
        return [folder / name for name in sorted(set(places.values()))]
    for name in (POLICY_WEIGHTS, *RLINF_RESULTS, "full_weights.pt", ADAPTER_WEIGHTS):
        if (folder / name).is_file():
            return [folder / name]
    return [params] if folder.is_dir() and (params := find_params(folder)) else []


def is_smolvla(folder: Path) -> bool:
    with suppress(OneiroError):  # Whatever needs the file says what is wrong with it.
        return read_json(folder / CONFIG_FILE).get("type") == "smolvla"
    return False


def find_architecture(folder: Path) -> str | None:
    if config := own_config(folder):
        return config.architecture
    if factory_in(folder) or (flagged_plugin() and folder.is_dir()):
        return "plugin"
    if is_smolvla(folder):
        return "smolvla"
    for path in weight_files(folder):
        if path.suffix != ".safetensors" or path.name == ADAPTER_WEIGHTS:
            return "pi05"
        refuse_placeholder(path)
        try:
            with safe_open(path, "numpy") as file:
                names = " ".join(file.keys())
        except SafetensorError as error:
            raise OneiroError(
                f"{path} is damaged or incomplete ({error}). Copy or download it again."
            ) from None
        for architecture, mark in MARKS.items():
            if mark in names:
                return architecture
    return None


def architecture_of(folder: Path) -> str:
    nested = folder / "policy"
    if (nested / POLICY_FILE).is_file() and not (folder / POLICY_FILE).is_file():
        raise OneiroError(f"{folder} is not a policy. Did you mean {nested}?")
    if architecture := find_architecture(folder):
        return architecture
    raise OneiroError(
        f"{folder} is not a policy: it has no {POLICY_FILE}, and no weights of OpenVLA-OFT, pi0.5 "
        "or SmolVLA. Give such a checkpoint, a folder written by `oneiro fit policy`, or a run's "
        "`policy` folder. For a policy of another kind, add --plugin module:factory."
    )
