"""A PEFT adapter's folder: LoRA, and any layers saved whole, over a base that lies elsewhere."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oneiro.backend.weights import non_finite, read_tensors, refuse_faults
from oneiro.core.errors import OneiroError, require_positive
from oneiro.core.files import read_json
from oneiro.core.hub import is_hub_id, local_folder
from oneiro.policies.folders import lerobot_type, weight_files
from oneiro.policies.inventory import read_weights
from oneiro.policies.lerobot.names import ADAPTER_FILE, ADAPTER_WEIGHTS, plain_name
from oneiro.policies.lerobot.settings import known_part, read_settings
from oneiro.policies.vla.adapters import factors_fit, merged_weight

DOWN, UP, PEFT_PREFIX = ".lora_A.weight", ".lora_B.weight", "base_model."
# With any of these, a layer is no longer its base plus a scaled product.
VARIANTS = (
    "use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "layer_replication",
    "target_parameters", "trainable_token_indices", "alora_invocation_tokens", "arrow_config",
    "kasa_config", "monteclora_config",
)  # fmt: skip
# The others, such as PiSSA, begin by changing the base.
HARMLESS_INITS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class AdapterSettings:
    peft_type: str
    base_model_name_or_path: str
    revision: str | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    use_rslora: bool = False
    init_lora_weights: Any = True

    def __post_init__(self) -> None:
        require_positive(self, "lora_alpha")
        for pattern in self.alpha_pattern:
            try:
                re.compile(_ending(pattern))
            except re.error:
                raise OneiroError(f"{pattern!r:.60} in alpha_pattern is not a pattern.") from None

    def scale(self, layer: str, rank: int) -> float:
        own = (a for key, a in self.alpha_pattern.items() if re.fullmatch(_ending(key), layer))
        return float(next(own, self.lora_alpha) / (rank**0.5 if self.use_rslora else rank))


@dataclass(frozen=True)
class Adapter:
    base: Path
    replaced: dict[str, Tensor]
    factors: dict[str, tuple[Tensor, Tensor]]
    """[out, rank], scaled, and [rank, in]. Both tables go by the plain names of the weights."""

    def applied(self, name: str, old: Tensor) -> Tensor:
        """One of the base's tensors: itself if it is left alone, and otherwise in fp32."""
        name = _weight_name(name)
        if name not in self.replaced and name not in self.factors:
            return old
        new = self.replaced.get(name, old)
        if name in self.factors:
            return merged_weight(new, *self.factors[name])
        return new.to(torch.float32, copy=True)


def find_adapter(folder: Path) -> Adapter | None:
    return read_adapter(folder) if weight_files(folder) == [folder / ADAPTER_WEIGHTS] else None


def read_adapter(folder: Path) -> Adapter:
    if lerobot_type(folder) != "smolvla":
        read_settings(folder)  # An adapter of another policy is refused before its base is fetched.
    settings = _read_adapter_settings(folder / ADAPTER_FILE)
    base = _find_base(folder, settings)
    shapes = {_weight_name(name): tensor.shape for name, tensor in read_weights(base).items()}
    # Acting never runs a language head.
    stored = {
        name.removeprefix(PEFT_PREFIX).removeprefix("model.").replace(".base_layer", ""): tensor
        for name, tensor in read_tensors(folder / ADAPTER_WEIGHTS).items()
        if ".lm_head." not in name
    }
    replaced, factors = {}, {}
    faults = non_finite(stored)
    for name, tensor in stored.items():
        layer = name.removesuffix(DOWN).removesuffix(UP)
        if layer == name and tensor.shape == shapes.get(_weight_name(name)):
            replaced[_weight_name(name)] = tensor
        elif pair := _factors(stored, layer, shapes.get(weight := _weight_name(f"{layer}.weight"))):
            factors[weight] = pair[0] * settings.scale(layer, len(pair[1])), pair[1]
        else:
            faults.append(f"{name} does not fit its base, {base}")
    refuse_faults(folder / ADAPTER_WEIGHTS, faults)
    return Adapter(base, replaced, factors)


def _ending(pattern: str) -> str:
    return rf"(.*\.)?({pattern})"


def _weight_name(name: str) -> str:
    """The token embedding is tied, and a base holds it under either name or both."""
    return plain_name(name).replace(
        "paligemma.lm_head", "paligemma.model.language_model.embed_tokens"
    )


def _factors(
    stored: Mapping[str, Tensor], layer: str, shape: tuple[int, ...] | None
) -> tuple[Tensor, Tensor] | None:
    up, down = stored.get(layer + UP), stored.get(layer + DOWN)
    if up is None or down is None or shape is None or not factors_fit(shape, up, down):
        return None
    return up.flatten(1).float(), down.flatten(1).float()


def _read_adapter_settings(path: Path) -> AdapterSettings:
    table = read_json(path)
    settings = known_part(AdapterSettings, table, path)
    unknown = [key for key in VARIANTS if table.get(key)]
    if settings.peft_type.upper() != "LORA":
        unknown.append("peft_type")
    if settings.init_lora_weights not in HARMLESS_INITS:
        unknown.append("init_lora_weights")
    if unknown:
        raise OneiroError(
            f"{path} has '{unknown[0]}' {table[unknown[0]]!r:.60}, and Oneiro applies only plain "
            "LoRA. Merge it with PEFT's merge_and_unload, save that policy, and give its folder."
        )
    return settings


def _find_base(folder: Path, settings: AdapterSettings) -> Path:
    name = Path(settings.base_model_name_or_path)
    remedy = f"Give its place as base_model_name_or_path in {folder / ADAPTER_FILE}."
    # LeRobot wrote the path as it was typed, and reads it from the working directory.
    base = next((place for place in (folder / name, name) if place.is_dir()), name)
    if is_hub_id(base):
        try:
            base = local_folder(name, revision=settings.revision)
        except OneiroError as error:
            raise OneiroError(f"The base of the adapter {folder}: {error} {remedy}") from None
    files = weight_files(base)
    if not files or any(p.name == ADAPTER_WEIGHTS or p.suffix != ".safetensors" for p in files):
        raise OneiroError(
            f"{folder} is an adapter of {name}, where there is no whole checkpoint. {remedy}"
        )
    return base
