"""How near a latent state lies to the recorded ones, beyond which a residual knows nothing."""

from __future__ import annotations

import torch
from torch import Tensor, nn

REFERENCES = 1024
# This share of the recorded states gets the whole residual.
FAMILIAR = 0.99
# In units of that share's radius, the distance at which nothing is left of the residual.
FAR = 1.5


class Support(nn.Module):
    references: Tensor
    radius: Tensor

    def __init__(self, latent: int) -> None:
        super().__init__()
        self.register_buffer("references", torch.zeros(REFERENCES, latent))
        self.register_buffer("radius", torch.ones(()))

    def forward(self, latents: Tensor) -> Tensor:
        """[N, Z] to [N]: 1 among the recorded states, and fading to 0 far from them."""
        distances = torch.cdist(latents, self.references).min(dim=1).values / self.radius
        return ((FAR - distances) / (FAR - 1)).clamp(0, 1)

    def fit(self, latents: Tensor, episodes: Tensor) -> None:
        """`episodes` gives each row's episode. Neighbours count only from other episodes."""
        rows = torch.linspace(0, len(latents) - 1, REFERENCES, device=latents.device).long()
        self.references.copy_(latents[rows])
        distances = torch.cdist(latents, self.references)
        distances[episodes[:, None] == episodes[rows]] = torch.inf
        self.radius.copy_(distances.min(dim=1).values.quantile(FAMILIAR).clamp(min=1e-6))
