"""A residual for a real robot keeps its limits, whatever its weights and its base."""

import numpy as np
import pytest
import torch

from oneiro.backend.weights import CPU
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation, Scene
from oneiro.core.limits import MotionLimits
from oneiro.core.residual import BaseRecord
from oneiro.envs.tabletop.spec import ARM_SPEC as SPEC
from oneiro.nn.actor import Actor
from oneiro.nn.dinov2 import open_encoder
from oneiro.nn.projection import Projection
from oneiro.nn.sizes import LatentSize
from oneiro.nn.support import Support
from oneiro.policies.config import PolicyConfig, Residual
from oneiro.policies.residual.correction import ResidualNetwork, save_residual
from oneiro.policies.residual.policy import ResidualPolicy

LIMITS = MotionLimits(
    bound=(1, 1, 0.5, 2), low=(-9, -5, 2, 0), high=(9, 5, 11, 7), step=(0.4, 0.4, 0.3, 7),
    lead=(1, 1, 1, 7),
)  # fmt: skip
ROWS, CHUNK, CALLS, ROUNDING = 3, 6, 4, 1e-5
POSE = np.tile(np.array([0, 0, 6, 3], np.float32), (ROWS, 1))


class Base:
    spec, chunk = SPEC, CHUNK

    def __init__(self, generator, spread):
        self.generator, self.spread = generator, spread

    def act(self, observation, noise=None):
        moves = self.generator.normal(0, self.spread, (ROWS, CHUNK, 4))
        return (POSE[:, None] + moves).astype(np.float32)


def play(folder, encoder, seed, spread):
    """[ROWS, steps, D] under weights of any size and sign, some so large that they overflow."""
    generator, files = np.random.default_rng(seed), open_encoder(encoder)
    size = LatentSize(files.size, 0, 4, 4, 16)
    projection = Projection(SPEC, size)
    support = Support(projection.size)
    network = ResidualNetwork(projection, Actor(projection.size, size.hidden, 4), support)
    for tensor in network.state_dict().values():
        scale = 10.0 ** generator.choice([-3, 0, 1, 3, 30], p=[0.2, 0.4, 0.2, 0.18, 0.02])
        tensor.copy_(torch.tensor(generator.normal(0, scale, tensor.shape)))
    support.radius.fill_(generator.choice([-1, 1e30]))
    residual = Residual(BaseRecord("base", "", CHUNK), size, CHUNK, limits=LIMITS)
    config = PolicyConfig("residual", SPEC, residual=residual)
    save_residual(folder, config, files.load(CPU), network)
    policy = ResidualPolicy(config, Base(generator, spread), folder, CPU)
    act = policy.actor([Scene(0, row) for row in range(ROWS)], CHUNK)
    frames = generator.integers(256, size=(ROWS, 2, SPEC.height, SPEC.width, 3), dtype=np.uint8)
    seen = Observation(np.arange(ROWS), frames, POSE, ("",) * ROWS)
    return np.concatenate([act(seen) for _ in range(CALLS)], axis=1)


def test_no_weights_move_a_target_past_the_limits(tiny_encoder, tmp_path):
    furthest, played = 0, 0
    for seed in range(30):
        spread = (0, 50)[seed % 2]  # A base that holds still, and one that flails.
        try:
            targets = play(tmp_path, tiny_encoder, seed, spread)
        except OneiroError as error:
            assert "NaN" in str(error)  # noqa: PT017
            continue
        played += 1
        assert (targets >= LIMITS.low).all()
        assert (targets <= LIMITS.high).all()
        assert (np.abs(np.diff(targets, axis=1)) <= np.add(LIMITS.step, ROUNDING)).all()
        assert (np.abs(targets[:, 0] - POSE) <= np.add(LIMITS.lead, ROUNDING)).all()
        if not spread:
            furthest = max(furthest, (np.abs(targets - POSE[:, None]) / LIMITS.bound).max())
    assert played >= 20
    assert furthest == pytest.approx(1, abs=ROUNDING)


def test_the_residual_is_whole_among_recorded_states_and_gone_far_from_them():
    torch.manual_seed(0)
    recorded, fresh = torch.randn(2000, 20), torch.randn(500, 20)
    support = Support(20)
    support.fit(recorded, torch.arange(2000) // 10)
    assert (support(fresh) == 1).float().mean() > 0.97
    assert support(fresh + 4).max() == 0
    shares = support(torch.linspace(0, 4, 50)[:, None].expand(-1, 20))
    assert ((shares > 0) & (shares < 1)).any()
