"""Returns, folds and the audit's statistics, against plain loops."""

from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oneiro.core.residual import residual_bound
from oneiro.envs.tabletop.spec import ARM_SPEC, SPEC
from oneiro.evaluation.audits.cross_validation import MOST_ERROR, _high_error, area_under_curve
from oneiro.world_model.latent.model import Rollout
from oneiro.world_model.latent.transitions import FOLDS, FoldSampler, Transitions, joined

lengths = st.lists(st.integers(1, 6), min_size=FOLDS, max_size=12)


def transitions(lengths, seed=0):
    generator, rows = torch.Generator().manual_seed(seed), sum(lengths)
    episodes = torch.repeat_interleave(torch.tensor(lengths))
    return Transitions(
        latents=episodes[:, None].float(),
        residuals=torch.zeros(rows, 1),
        events=(torch.rand(rows, 2, generator=generator) < 0.2).float(),
        labelled=torch.ones(rows, 2, dtype=torch.bool),
        remaining=torch.cat([torch.arange(length).flip(0) for length in lengths]),
        folds=episodes % FOLDS,
        tasks=0 * episodes,
        datasets=0 * episodes,
    )


@given(lengths, st.integers(0, 99))
def test_a_recorded_return_discounts_the_next_event_of_its_own_episode(lengths, seed):
    data = transitions(lengths, seed)
    for row, event in product(range(len(data)), range(2)):
        ahead = data.events[row : row + int(data.remaining[row]) + 1, event].tolist()
        expected = 0.9 ** ahead.index(1) if 1 in ahead else 0
        assert float(data.returns(0.9)[row, event]) == pytest.approx(expected, abs=1e-6)


@given(lengths)
def test_no_member_is_given_its_own_fold_and_each_is_given_all_others(lengths):
    data = transitions(lengths)
    torch.manual_seed(0)
    for member, rows in enumerate(FoldSampler(data)(1000)):
        assert set(rows.tolist()) == set((data.folds != member).nonzero()[:, 0].tolist())


@given(lengths, st.randoms(use_true_random=False))
def test_episodes_stay_whole_when_split_and_joined(lengths, random):
    data, kept = transitions(lengths), torch.tensor([random.random() < 0.5 for _ in lengths])
    again = joined([data.of_episodes(kept), data.of_episodes(~kept)])
    order = again.latents[again.first_rows, 0].long()
    assert sorted(order.tolist()) == list(range(len(lengths)))
    assert torch.equal(again.outcomes, data.outcomes[order])


def test_an_imagined_return_is_that_of_sampled_episodes():
    generator = np.random.default_rng(0)
    chances, last, discount = generator.uniform(0, 0.5, (4, 2)), np.array([0.7, 0.4]), 0.9
    draws = generator.random((200_000, 5, 2)) < np.vstack([chances, last])
    # A violation counts up to the chunk that succeeds, and the last value stands for what follows.
    ended = draws[..., 0].cumsum(axis=1) - draws[..., 0] > 0
    draws &= ~ended[..., None]
    sampled = (draws.any(axis=1) * discount ** draws.argmax(axis=1)).mean(axis=0)
    rollout = Rollout(None, None, torch.tensor(chances)[:, None, None])
    found = rollout.returns(torch.tensor(last)[None, None], discount)[0, 0]
    assert found.tolist() == pytest.approx(sampled, abs=0.005)


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=30))
def test_the_auc_is_the_share_of_pairs_in_order(pairs):
    scores, labels = map(torch.tensor, zip(*pairs, strict=True))
    wins = [(a > b) + (a == b) / 2 for a, high in pairs for b, low in pairs if high and not low]
    expected = pytest.approx(np.mean(wins)) if wins else None
    assert area_under_curve(scores.float(), labels) == expected


def test_a_demonstration_is_out_of_a_residuals_reach():
    data = transitions([5] * FOLDS)
    data.residuals[:5], data.residuals[5] = 3.0, 3.0
    assert data.reachable[data.first_rows].tolist() == [False, True, True, True, True]


def test_the_bound_tells_deltas_targets_and_grippers_apart():
    assert residual_bound(SPEC.action).tolist() == pytest.approx([0.3, 0.3, 0.3, 0.6])
    assert residual_bound(ARM_SPEC.action).tolist() == pytest.approx([0.15, 0.15, 0.15, 0.6])


def test_an_error_just_over_the_limit_does_not_read_as_the_limit():
    (reason,) = _high_error(MOST_ERROR + 0.003)
    assert "have 80.3% of" in reason
