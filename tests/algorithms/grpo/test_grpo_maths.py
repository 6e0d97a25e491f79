"""Advantages and losses: the reference's vectors, cases worked by hand, and properties."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oneiro import OneiroError
from oneiro.algorithms.grpo.advantages import (
    episode_scores,
    group_advantages,
    kept_episodes,
    valid_steps,
)
from oneiro.algorithms.grpo.losses import grpo_loss, step_kl
from oneiro.algorithms.grpo.settings import GrpoSettings, LossSettings
from oneiro.policies.openvla.policy import token_log_prob


def cases(golden, name):
    return json.loads((golden / "grpo" / name).read_text())


def close(found, expected, name, rtol=0.0):
    expected = torch.tensor(expected, dtype=torch.float32)
    torch.testing.assert_close(
        found.float(), expected, atol=1e-5, rtol=rtol, msg=lambda m: f"{name}: {m}"
    )


def test_reference_advantages(golden):
    for name, case in cases(golden, "advantages.json").items():
        size, by_chunk = case["group_size"], case["reward_type"] == "chunk_level"
        steps = valid_steps(torch.tensor(case["dones"]).bool())
        valid = steps.any(dim=2, keepdim=True) if by_chunk else steps
        scores = episode_scores(torch.tensor(case["rewards"]), valid)
        close(valid, case["valid"], name)
        close(steps.sum(dim=(1, 2)), case["length"], name)
        close(scores, case["scores"], name)
        if size == 1:
            with pytest.raises(OneiroError, match="at least 2"):
                GrpoSettings(group_size=size)
            continue
        if bounds := case["filter_bounds"]:  # The reference keeps a group by its mean score.
            means = scores.view(-1, size).mean(dim=1).repeat_interleave(size)
            valid = valid & ((bounds[0] <= means) & (means <= bounds[1]))[:, None, None]
        close(valid, case["loss_mask"], name)
        close(group_advantages(scores, size)[:, None, None] * valid, case["advantages"], name)


def test_reference_losses_and_gradients(golden):
    for name, case in cases(golden, "loss.json").items():
        if case.get("clip_log_ratio_max"):  # Oneiro has no such clamp.
            continue
        level = case["logprob_type"].removesuffix("_level")
        clips = case["clip_low"], case["clip_high"], case["dual_clip"]
        log_probs = torch.tensor(case["logprobs"], requires_grad=True)
        limit = case["max_episode_steps"]
        loss = grpo_loss(
            log_probs,
            *(torch.tensor(case[key]) for key in ("old_logprobs", "advantages", "loss_mask")),
            LossSettings(level, *clips),
            limit / torch.tensor(case["length"]) if limit else None,
        )
        loss.value.backward()
        close(loss.value, case["loss"], name)
        close(log_probs.grad, case["grad_logprobs"], name)
        close(loss.ratio, case["metrics"]["ratio"], name)
        # The reference divides these two by steps instead of entries.
        entries_per_step = 3 if level == "token" else 1
        close(loss.approx_kl * entries_per_step, case["metrics"]["approx_kl"], name)
        close(loss.clip_fraction * entries_per_step, case["metrics"]["clip_fraction"], name)


def test_reference_kl_and_tokens(golden):
    found = cases(golden, "kl_and_tokens.json")
    pair = (torch.tensor(found["kl"]["logprob"]), torch.tensor(found["kl"]["ref_logprob"]))
    close(step_kl(*pair), found["kl"]["k3"], "k3", rtol=1e-6)
    case = found["categorical"]
    logits, tokens = torch.tensor(case["logits"]), torch.tensor(case["tokens"])
    log_prob = token_log_prob(logits, tokens, case["temperature"])
    close(log_prob, case["logprob"], "log_prob", rtol=1e-6)


def test_one_success_in_four_by_hand():
    # The mean is 1/4 and the n - 1 deviation 1/2.
    close(group_advantages(torch.tensor([1.0, 0, 0, 0]), 4), [1.5, -0.5, -0.5, -0.5], "plain")
    close(group_advantages(torch.tensor([0.1, 0, 0, 0]), 4, 0.25), [0.3, -0.1, -0.1, -0.1], "floor")


def test_an_overflow_in_a_masked_entry_stays_out_of_the_gradient():
    log_probs = torch.tensor([[[0.1]], [[500.0]]], requires_grad=True)
    mask = torch.tensor([[1], [0]])
    grpo_loss(
        log_probs, torch.zeros(2, 1, 1), -torch.ones(2, 1), mask, LossSettings()
    ).value.backward()
    close(log_probs.grad.flatten(), [1.1051709, 0.0], "gradient")


@given(st.lists(st.lists(st.integers(-5, 5), min_size=4, max_size=4), min_size=1, max_size=6))
def test_advantages_are_centred_keep_their_order_and_ignore_an_offset(groups):
    scores = torch.tensor(groups, dtype=torch.float64)
    advantages = group_advantages(scores.flatten(), 4).view(-1, 4)
    assert advantages.sum(dim=1).abs().max() < 1e-9
    assert torch.equal(advantages.argsort(stable=True), scores.argsort(stable=True))
    torch.testing.assert_close(group_advantages(scores.flatten() + 7, 4).view(-1, 4), advantages)
    assert kept_episodes(scores.flatten(), 4)[::4].tolist() == [len(set(g)) > 1 for g in groups]


@given(st.lists(st.booleans(), min_size=6, max_size=6))
def test_valid_steps_end_with_the_first_done(flags):
    length = flags.index(True) + 1 if any(flags) else 6
    found = valid_steps(torch.tensor(flags).view(1, 2, 3))
    assert found.flatten().tolist() == [step < length for step in range(6)]
