"""The sizes that stored files give for these networks. Readable without PyTorch."""

from __future__ import annotations

from dataclasses import dataclass

from oneiro.core.errors import OneiroError, require_range

# The image encoder averages its patch tokens into this many cells on a side.
CELLS = 8


@dataclass(frozen=True)
class VitSize:
    width: int
    blocks: int
    heads: int
    mlp: int
    patch: int
    grid: int
    """Patches on a side."""
    registers: int | None = None
    """DINOv2's. With them come a class token and a scale for each branch."""

    @property
    def side(self) -> int:
        return self.patch * self.grid

    @property
    def block_weights(self) -> int:
        return self.blocks * self.width * (4 * self.width + 2 * self.mlp)

    @property
    def kept_numbers(self) -> int:
        """What a backward pass needs of one picture."""
        return self.grid**2 * self.blocks * (9 * self.width + 2 * self.mlp)


@dataclass(frozen=True)
class LatentSize:
    encoder: VitSize
    tasks: int
    """Principal components that tell instructions apart."""
    tokens: int = 48
    """Those of each camera's tokens."""
    colours: int = 16
    """Those of each camera's colour moments."""
    hidden: int = 256
    """Width of every network that reads the latent state."""
    filmed: bool = False
    """The frames are a real robot's: compressed in its recordings, and under changing light."""
    waypoints: int = 0
    """Poses along the way that a demonstrator would take. With them comes a behaviour prior."""

    def __post_init__(self) -> None:
        require_range(self, "waypoints", low=0, high=64)
        require_range(self, "tasks", "tokens", "colours", low=0, high=1024)
        require_range(self, "hidden", low=1, high=4096)
        encoder = self.encoder
        require_range(encoder, "width", "mlp", "blocks", "heads", "patch", "grid", low=1, high=8192)
        if encoder.grid % CELLS or encoder.width % encoder.heads or encoder.registers != 0:
            raise OneiroError("'encoder' is not the size of a DINOv2. Restore the file.")
