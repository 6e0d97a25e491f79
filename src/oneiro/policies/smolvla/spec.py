"""A SmolVLA's folder, vetted before LeRobot reads any of it, since its files can name code."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from oneiro.core.errors import OneiroError, require_range
from oneiro.core.files import read_json
from oneiro.core.hub import is_hub_id, local_folder
from oneiro.core.vla import VlaOptions
from oneiro.policies.in_lerobot.vetting import (
    Features,
    checked_chunk,
    refuse_code,
    require_safetensors,
)
from oneiro.policies.lerobot.names import CONFIG_FILE, OWN_STEPS, PROCESSOR_FILE, TOKENIZE
from oneiro.policies.lerobot.settings import Settings, known_part
from oneiro.policies.vla.peft_adapter import Adapter, find_adapter

TEXT_FILES = ("*.json", "*.txt", "*.model", "*.jinja")


@dataclass(frozen=True)
class _Config:
    vlm_model_name: str = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    num_steps: int = 10
    adapt_to_pi_aloha: bool = False

    def __post_init__(self) -> None:
        require_range(self, "num_steps", low=1, high=1024)
        if self.adapt_to_pi_aloha:
            raise OneiroError(
                "Oneiro cannot train with adapt_to_pi_aloha. Use the residual method, or fine-tune "
                "without it."
            )


@dataclass(frozen=True)
class SmolVlaSpec:
    folder: Path
    adapter: Adapter | None
    weights_folder: Path
    """Its base's, if it has an adapter."""
    options: VlaOptions
    """The cameras, chunk, horizon and flow steps are filled in."""
    camera_keys: tuple[str, ...]
    state_key: str
    """These keys are as the preprocessor takes them, before it renames any."""
    state_size: int
    action_size: int
    backbone: str
    tokenizer: str
    """Each is a folder or Hugging Face id, for `text_folder`."""


def read_spec(folder: Path, options: VlaOptions) -> SmolVlaSpec:
    table = read_json(path := folder / CONFIG_FILE)
    config, settings = known_part(_Config, table, path), known_part(Settings, table, path)
    features = Features(folder, OWN_STEPS["smolvla"])
    state_size = features.state_size()
    if TOKENIZE not in features.before:
        raise OneiroError(f"{folder / PROCESSOR_FILE} has no {TOKENIZE}. Restore the file.")

    cameras, horizon = options.cameras or features.trained_cameras(), settings.chunk_size
    chunk = checked_chunk(options.chunk or settings.n_action_steps or horizon, horizon, folder)
    flow_steps, adapter = options.flow_steps or config.num_steps, find_adapter(folder)
    weights_folder = adapter.base if adapter else folder
    require_safetensors(weights_folder)
    return SmolVlaSpec(
        folder,
        adapter,
        weights_folder,
        VlaOptions(cameras=cameras, chunk=chunk, horizon=horizon, flow_steps=flow_steps),
        features.camera_keys(cameras),
        features.state_key,
        state_size,
        features.action_size(),
        config.vlm_model_name,
        str(features.before[TOKENIZE].get("tokenizer_name") or config.vlm_model_name),
    )


def text_folder(name: str, checkpoint: Path, model_type: str | None = None) -> Path:
    """The settings and tokenizer of the language model. Its weights are in the checkpoint."""
    plain, _, revision = name.partition("@")
    folder = next((place for place in (checkpoint / name, Path(name)) if place.is_dir()), None)
    if folder is None and not is_hub_id(Path(plain)):
        raise OneiroError(
            f"{checkpoint} needs the language model's files in {name}, which is gone. Give their "
            f"place as vlm_model_name in {CONFIG_FILE}, and tokenizer_name in {PROCESSOR_FILE}."
        )
    folder = folder or local_folder(Path(plain), TEXT_FILES, revision or None)
    for path in folder.glob("*config*.json"):
        refuse_code(read_json(path), path)
    if model_type and (actual := read_json(folder / CONFIG_FILE).get("model_type")) != model_type:
        raise OneiroError(
            f"{folder} is a {actual!r:.60}, and SmolVLA needs a {model_type}. Correct "
            f"vlm_model_name in {checkpoint / CONFIG_FILE}."
        )
    return folder
