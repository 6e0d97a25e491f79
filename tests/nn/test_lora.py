"""A policy's adapters: what is stored, loaded and merged is what was run."""

import copy

import pytest
import torch
from torch import nn

from oneiro.policies.vla import adapters


@pytest.mark.parametrize("rank", [1, 3, 8])
def test_stored_adapters_load_and_merge_to_the_same_function(rank):
    torch.manual_seed(rank)
    # The decoder has layers called `up` and `down` too, as an adapter's factors are.
    plain = nn.Sequential()
    plain.up, plain.between, plain.down = nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2, bias=False)
    trained, loaded, x = copy.deepcopy(plain), copy.deepcopy(plain), torch.randn(5, 3, 4)
    adapters.add_adapters(trained, rank)
    assert trained(x).equal(plain(x))

    stored = adapters.stored_parameters(trained)
    changes = {name: w.detach().normal_() for name, w in stored.items() if w.requires_grad}
    assert changes.keys() == {f"{a}.lora_{b}.default.weight" for a in ("up", "down") for b in "AB"}
    assert stored.keys() - changes.keys() == plain.state_dict().keys()

    adapters.load_adapters(loaded, changes)
    assert loaded(x).equal(trained(x))
    for name, weight in plain.state_dict().items():
        if (merged := adapters.changed_weight(changes, name, weight)) is not None:
            weight.copy_(merged)
    torch.testing.assert_close(plain(x), trained(x), atol=1e-4, rtol=1e-4)
