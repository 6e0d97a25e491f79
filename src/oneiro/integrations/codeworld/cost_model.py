"""CodeWorld-Safe's cost model, a Transformer over actions and latents, with its tensor names."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from oneiro.core.records import from_plain
from oneiro.core.spec import WORLD_FILE
from oneiro.data.starts import Cell, StartBatch
from oneiro.integrations.codeworld.config import CostModelConfig
from oneiro.world_model.video.config import CHUNK, CLEAN_LATENTS, NEW_LATENTS, WorldConfig
from oneiro.world_model.video.readers import CostModel

STEM_WIDTH, STEM_STRIDE, FFN_WIDTHS = 128, 2, 4


class TransformerCostModel(CostModel):
    """Nothing in `forward` comes from the host, so it can be part of a CUDA graph."""

    lat_mu: Tensor
    lat_sd: Tensor
    act_mu: Tensor
    act_sd: Tensor

    def __init__(self, config: WorldConfig) -> None:
        super().__init__()
        self._size = size = _settings(config)
        spec, width, self._cameras = config.spec, size.width, len(config.spec.cameras)
        channels, rows, columns = config.codec.settings.latent_shape(spec.height, spec.width)
        for name, shape in (("lat", (1, channels, 1, 1, 1)), ("act", (spec.action.size,))):
            self.register_buffer(f"{name}_mu", torch.zeros(shape))
            self.register_buffer(f"{name}_sd", torch.ones(shape))

        def codes(count: int) -> nn.Parameter:
            return nn.Parameter(torch.zeros(count, width))

        if size.latents:
            self.stem = nn.Sequential(
                nn.Conv2d(channels, STEM_WIDTH, 3, STEM_STRIDE, padding=1),
                nn.GELU(),
                nn.Conv2d(STEM_WIDTH, width, 3, padding=1),
            )
            self.view_emb, self.slot_emb = codes(self._cameras), codes(CLEAN_LATENTS + NEW_LATENTS)
            self.pos_emb = codes(rows * columns // STEM_STRIDE**2)
        self.act = nn.Sequential(
            nn.Linear(spec.action.size, width), nn.GELU(), nn.Linear(width, width)
        )
        self.step_emb, self.task_emb = codes(CHUNK), nn.Embedding(size.tasks, width)
        layer = nn.TransformerEncoderLayer(
            width, size.heads, FFN_WIDTHS * width, 0.0, _gelu, batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, size.layers, enable_nested_tensor=False)
        self.norm, self.cost_head = nn.LayerNorm(width), nn.Linear(width, len(spec.cost_channels))

    @staticmethod
    def mask_names(config: WorldConfig, tasks: Sequence[str]) -> Sequence[str]:
        """Its masks are by cell, which a recording does not name."""
        size, known = _settings(config), {text.casefold() for text in config.instructions}
        return [size.cell_of(t).name if t.strip().casefold() in known else t for t in tasks]

    @staticmethod
    def require_cells(config: WorldConfig, cells: Sequence[Cell]) -> None:
        size = _settings(config)
        for cell in cells:
            size.row_of(*cell)

    def tasks(self, starts: StartBatch, device: torch.device) -> Tensor:
        cells = starts.cells or [self._size.cell_of(text) for text in starts.instructions]
        return torch.tensor(
            [self._size.row_of(cell.name, cell.row) for cell in cells], device=device
        )

    def forward(self, window: Tensor, actions: Tensor, tasks: Tensor) -> Tensor:
        """[B, C, 4, V * h, w] latents, [B, 8, D] raw actions and [B] rows to [B, 8, channels]."""
        steps = self.act((actions - self.act_mu) / self.act_sd) + self.step_emb
        tokens = [steps, self.task_emb(tasks)[:, None]]
        if self._size.latents:
            tokens.append(self._picture_tokens(window))
        return self.cost_head(self.norm(self.encoder(torch.cat(tokens, dim=1))[:, :CHUNK]))

    def _picture_tokens(self, window: Tensor) -> Tensor:
        """[B, views * latents * N, width]"""
        latents, views = self._size.latents, self._size.views
        even = (window[:, :, :latents] - self.lat_mu) / self.lat_sd
        grids = even.unflatten(3, (self._cameras, -1)).permute(0, 3, 2, 1, 4, 5)[:, :views]
        cells = self.stem(grids.flatten(0, 2)).flatten(2).mT.unflatten(0, grids.shape[:3])
        places = self.view_emb[:views, None, None] + self.slot_emb[:latents, None] + self.pos_emb
        return (cells + places).flatten(1, 3)


def _settings(config: WorldConfig) -> CostModelConfig:
    return from_plain(CostModelConfig, config.cost_model, f"'cost_model' in {WORLD_FILE}")


def _gelu(x: Tensor) -> Tensor:
    """Given its own GELU, PyTorch would fuse the layer, and on a GPU take the tanh form."""
    return nn.functional.gelu(x)
