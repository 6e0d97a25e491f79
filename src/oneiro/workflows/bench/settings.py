"""Settings of `bench world` and `bench train`, and the sizes that they know."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from oneiro.algorithms.grpo.settings import MemorySettings
from oneiro.core.errors import OneiroError, require_range
from oneiro.integrations.codeworld.config import CostModelConfig, UsualCell, as_codeworld
from oneiro.integrations.wovr import released
from oneiro.world_model.video.codecs.config import WanConfig
from oneiro.world_model.video.config import WorldConfig

Size = Literal["tiny", "small", "released"]
Bundle = Literal["wovr", "codeworld"]
# As long as LIBERO-Spatial's longer ones, and unequal, so that there is padding to mask.
INSTRUCTIONS = tuple(f"move {'it and ' * count}then stop" for count in (8, 9, 10))

# The dynamics' width, blocks and feed-forward width; the VAE's two widths; a frame's side.
SIZES = {
    "tiny": (128, 2, 256, 8, 8, 64),
    "small": (512, 8, 2048, 32, 48, 128),
    "released": (3072, 30, 14336, 160, 256, 256),
}


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    size: Size = "small"
    """The size of a world model with random weights. `released` is the 5 B one."""
    bundle: Bundle = "wovr"
    """The released design to imitate. `codeworld` has two cameras and CodeWorld-Safe's cost
    model."""
    world: Path | None = None
    """A world model's folder or Hugging Face id, to time in its place."""
    rows: int = 8
    """Episodes that are imagined together."""
    group_size: int = 8
    """Episodes from each initial state."""
    paths: tuple[Literal["exact", "fast"], ...] = ("exact", "fast")
    """What to time beside the plain path. `fast` is a Wan VAE world model after `distill`."""
    fp8: bool = False
    """Run the fast path with --fp8."""
    errors: bool = False
    """Also measure how far each path's results are from those in fp32."""
    repeats: int = 3
    """Timed steps after the warm-up. Their median counts."""

    def __post_init__(self) -> None:
        require_range(self, "rows", "group_size", "repeats", low=1, high=4096)
        if self.rows % self.group_size:
            raise OneiroError(
                f"rows is {self.rows}, but must be a multiple of group_size, {self.group_size}."
            )


@dataclass(frozen=True, kw_only=True)
class TrainBenchSettings:
    policy: Literal["openvla_oft", "pi05"] = "openvla_oft"
    """The policy's architecture. It sees all of the world model's cameras."""
    size: Size = "small"
    """The world model's size. With `released`, the policy has its released size too."""
    bundle: Bundle = "wovr"
    """The released design to imitate, as in `bench world`."""
    path: Literal["exact", "fast"] = "exact"
    """The world model's path: `exact`, or `fast` as after `distill`."""
    episodes: int = 64
    """Imagined episodes in the iteration, in groups of 8."""
    steps: int = 32
    """Steps in each episode."""
    adapter_rank: int = 32
    """OpenVLA-OFT: the rank of its LoRA adapters. 0 trains every weight."""
    memory: MemorySettings = MemorySettings()

    def __post_init__(self) -> None:
        require_range(self, "episodes", "steps", low=8, high=4096)
        require_range(self, "adapter_rank", low=0, high=1024)
        if self.episodes % 8 or self.steps % 8:
            raise OneiroError("episodes and steps must be multiples of 8.")


def sized_config(size: Size, bundle: Bundle = "wovr") -> WorldConfig:
    width, blocks, ffn, encoder, decoder, side = SIZES[size]
    config = released.world_config(
        released.dynamics_config(width, width // released.HEAD_SIZE, blocks, ffn),
        WanConfig(len(released.WAN_MEAN), encoder, decoder),
        INSTRUCTIONS if bundle == "codeworld" else (),
    )
    if bundle == "codeworld":
        cells = tuple(UsualCell(text, f"cell {row}", row) for row, text in enumerate(INSTRUCTIONS))
        config = as_codeworld(config, CostModelConfig(cells=cells))
    return replace(config, spec=replace(config.spec, height=side, width=side))
