"""Each row of a batch gets the noise that it would get alone."""

import pytest
import torch

from oneiro.backend.weights import CPU
from oneiro.policies.in_lerobot.seeding import SeededRows

DRAWS = {
    "randn": (True, lambda rows: torch.randn(rows, 5, 4) + torch.randn(size=(rows, 5, 1))),
    "normal": (True, lambda rows: torch.normal(mean=0.5, std=2.0, size=(rows, 20))),
    "nothing": (True, lambda rows: torch.ones(rows, 2)),
    "rand": (False, lambda rows: torch.randn(rows, 3) + torch.rand(rows, 3)),
    "batch last": (False, lambda rows: torch.randn(7, rows).T),
    "multinomial": (False, lambda rows: torch.ones(rows, 99).multinomial(1).float()),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_row_draws_what_it_would_alone_after_manual_seed(name):
    is_batched, draw = DRAWS[name]
    seeds, seeded, before = torch.tensor([5, 9, 2]), SeededRows(CPU), torch.get_rng_state()
    together = seeded(lambda rows: draw(len(rows)), torch.arange(3), seeds)
    assert torch.equal(torch.get_rng_state(), before)
    assert seeded.is_batched == is_batched
    for row, seed in enumerate(seeds.tolist()):
        torch.manual_seed(seed)
        torch.testing.assert_close(together[row], draw(1)[0])
