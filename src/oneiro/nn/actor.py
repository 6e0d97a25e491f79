"""The network that turns a latent state into a residual."""

from __future__ import annotations

from torch import Tensor, nn

from oneiro.nn.ensemble import Ensemble


class Actor(nn.Module):
    """It begins at zero, and so as the base policy."""

    def __init__(self, latent: int, hidden: int, actions: int) -> None:
        super().__init__()
        self.network = Ensemble(1, latent, hidden, actions)

    def forward(self, latents: Tensor) -> Tensor:
        """[..., Z] to [..., D], from -1 to 1 in units of the bound."""
        residuals = self.network(latents.reshape(1, -1, latents.shape[-1])).tanh()
        return residuals.view(*latents.shape[:-1], -1)
