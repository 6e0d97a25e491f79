"""Which recorded episodes a residual's imagined score begins from."""

import pytest
import torch

from oneiro.core.limits import MotionLimits
from oneiro.envs.tabletop.spec import ARM_SPEC
from oneiro.evaluation.model_based.latent import estimate
from oneiro.nn.sizes import LatentSize, VitSize
from oneiro.world_model.latent.config import LatentWorldConfig
from oneiro.world_model.latent.model import LatentWorld
from oneiro.world_model.latent.transitions import FOLDS, Transitions


def test_a_robots_score_does_not_begin_from_its_demonstrations():
    limits = MotionLimits((1,) * 4, (-5,) * 4, (5,) * 4, (1,) * 4, (1,) * 4)
    size = LatentSize(VitSize(8, 1, 1, 8, 2, 8, 0), 0, 2, 2, 8)
    world = LatentWorld(LatentWorldConfig(ARM_SPEC, size, 12, 12, limits=limits))
    rows, zeros = torch.arange(30), torch.zeros(30, dtype=torch.long)
    is_shown = rows >= 20  # The base repeats these exactly. Half of the rollouts succeed.
    data = Transitions(
        latents=torch.zeros(30, world.projection.size),
        residuals=0.2 * (~is_shown)[:, None].expand(-1, 4),
        events=(is_shown | (rows < 10)).float()[:, None],
        labelled=torch.ones(30, 1, dtype=torch.bool),
        remaining=zeros,
        folds=rows % FOLDS,
        tasks=zeros,
        datasets=is_shown.long(),
    )
    expected = estimate(world, data, lambda latents: 0 * latents[..., :4])
    assert (expected.episodes, expected.rates) == (20, [pytest.approx(0.5)])
