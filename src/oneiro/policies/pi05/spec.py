"""What a pi0.5 checkpoint's files say, in any of its layouts."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from oneiro.policies.footprint import Footprint
from oneiro.policies.lerobot.names import plain_name
from oneiro.policies.lerobot.processors import Processors
from oneiro.policies.lerobot.settings import Settings, update_settings
from oneiro.policies.pi05 import from_lerobot, tensors
from oneiro.policies.pi05.network import Pi05Size
from oneiro.policies.pi05.statistics import Range
from oneiro.policies.vla.spec import CheckpointSpec

USUAL_PROMPT_TOKENS = 24
# What openpi rounds to bf16 as it loads, and RLinf under its own names. JAX rounds everything.
ROUNDED = re.compile(
    r"paligemma_with_expert\.(?!.*(\.embeddings\.|input_layernorm|attention_layernorm|model\.norm))"
    r"|llm\.(?!.*norms\.)|img\.(?!stem|pos_embedding)"
)
FP32_WEIGHTS = re.compile(r"expert\.|prefix\.(siglip\.(patches|positions)|(layers\.\d+\.)?norm)")


@dataclass(kw_only=True)
class Pi05Spec(CheckpointSpec):
    size: Pi05Size
    actions: Range
    state: Range | None
    settings: Settings
    steps: Processors
    """In other layouts than LeRobot's, these two hold only defaults."""
    relative: np.ndarray | None
    """[D] flags for the numbers that count from the state at the start of their chunk."""
    chosen_chunk: int | None
    """The chunk that a flag, a world model or a saved policy chose. No default is exported."""

    @property
    def footprint(self) -> Footprint:
        size, options = self.size, self.options
        patches, rows = len(options.cameras or ()) * size.siglip.grid**2, options.horizon or 0
        prefix = patches * size.siglip.block_weights
        prefix += (patches + USUAL_PROMPT_TOKENS) * size.gemma.weights
        trained = size.expert.weights + (2 * size.expert.layers + 1) * 3 * size.expert.width**2
        step = 2.0 * rows * size.expert.weights
        memory = 4 * size.gemma.layers * size.gemma.head_size * (patches + USUAL_PROMPT_TOKENS)
        weights = sum(math.prod(s) for n, s in self.shapes.items() if "expert.lm_head" not in n)
        acting = 2.0 * prefix + (options.flow_steps or 0) * step
        kept = 2 * rows * size.expert.kept_numbers + memory
        return Footprint(weights, trained, 0, acting, step, kept, rows)

    def views(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        return tensors.views(name, tensor)

    def _given_files(self) -> dict[str, Path]:
        given = self.options.statistics
        return super()._given_files() | ({"statistics": Path(given)} if given else {})

    def keeps_fp32(self, name: str) -> bool:
        return bool(FP32_WEIGHTS.match(name))

    def is_rounded(self, name: str) -> bool:
        if self.layout == "lerobot":
            return self.settings.rounds(plain_name(name))
        return self.layout == "orbax" or bool(ROUNDED.match(plain_name(name)))

    @property
    def loads_fp32_if_told(self) -> bool:
        return self.layout == "lerobot"

    def write_settings(self, out: Path, cameras: Sequence[str], widened: bool) -> None:
        if self.layout == "lerobot":
            own_chunk = min(self.settings.n_action_steps or 1, self.options.horizon or 1)
            update_settings(
                out,
                input_features=from_lerobot.features(self.settings, self.steps, cameras),
                chunk_size=self.options.horizon,
                n_action_steps=self.chosen_chunk or own_chunk,
                num_inference_steps=self.options.flow_steps,
                dtype="float32" if widened else self.settings.dtype,
                use_peft=False,
            )
