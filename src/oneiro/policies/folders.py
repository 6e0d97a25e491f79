"""Where a policy's folder keeps its settings and weights. This needs no PyTorch."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_json
from oneiro.policies.config import POLICY_FILE, POLICY_WEIGHTS, PolicyConfig, read_config
from oneiro.policies.lerobot.names import ADAPTER_WEIGHTS, CONFIG_FILE
from oneiro.policies.orbax.files import find_params

INDEX_FILE, SHARDS = "model.safetensors.index.json", "model-*-of-*.safetensors"
RLINF_RESULT, RLINF_CONVERTED = "full_weights.pt", "model.pt"
# Where weights lie in a checkpoint. All but the first are RLinf's.
PLACES = ("", "actor/model_state_dict", "model_state_dict", "actor")
RLINF_SHARDED = ("dcp_checkpoint", "local_shard_checkpoint")
NORM_STATS_FILE = "norm_stats.json"
OFT_ADAPTER = "lora_adapter"
RESIDUAL_REMEDY = (
    "The residual method takes it: serve it as openpi's or RPent's server does, and give that URL "
    "to `oneiro improve --policy`. To fine-tune it, wrap it as a plug-in (--plugin module:factory)."
)


def own_config(folder: Path) -> PolicyConfig | None:
    return read_config(folder) if (folder / POLICY_FILE).is_file() else None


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


def lerobot_type(folder: Path) -> object:
    with suppress(OneiroError):  # Whatever needs the file says what is wrong with it.
        return read_json(folder / CONFIG_FILE).get("type")
    return None
