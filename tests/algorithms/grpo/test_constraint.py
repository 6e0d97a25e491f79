"""The safety constraint: its maths, its Lagrange multipliers, and `train` under a budget."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from paying import pay_now_and_then, torchrun
from scenes import TINY_WORLD, make_policy, with_errors

from oneiro.algorithms.grpo.advantages import group_advantages, valid_steps
from oneiro.algorithms.grpo.codeworld import CodeWorldConstraint, top_costs
from oneiro.algorithms.grpo.constraint import (
    GAINS,
    LOST_SUCCESS,
    Constraint,
    ConstraintState,
    separate_advantages,
)
from oneiro.algorithms.grpo.experience import Experience
from oneiro.algorithms.grpo.settings import GrpoSettings, SafetySettings
from oneiro.algorithms.lagrangian import Multiplier
from oneiro.backend.weights import CPU
from oneiro.core.budgets import match_budgets, parse_budgets
from oneiro.core.errors import OneiroError
from oneiro.integrations.codeworld.rules import codeworld_success
from oneiro.runs.folder import RunFolder
from oneiro.training.ranks import Ranks
from oneiro.world_model.video.config import CostErrors
from oneiro.world_model.video.imagination import Imagination

GROUP = GrpoSettings(group_size=4, deviation_floor=0.25)


@pytest.fixture(scope="module")
def safety(golden):
    return json.loads((golden / "grpo" / "safety.json").read_text())


def played(succeeded, costs, counted=None):
    """Episodes of one step, with [B] successes and [B, C] costs."""
    succeeded, costs = torch.tensor(succeeded).bool(), torch.tensor(costs).float()
    rows = torch.arange(len(costs))
    counted = torch.ones_like(costs).bool() if counted is None else torch.tensor(counted).bool()
    rewards = succeeded.float()[:, None, None]
    dones = torch.ones_like(rewards).bool()
    return Experience(rewards, dones, succeeded, {}, rows, rows, costs[:, None, None], counted)


def ours(budgets, channels=("a",), **safety):
    return Constraint(budgets, channels, SafetySettings(**safety), GROUP, Ranks(CPU))


def test_codeworlds_episodes_match_the_reference(safety):
    case = {name: torch.tensor(values) for name, values in safety["episode"].items()}
    by_chunk = codeworld_success(case["success_prob"].flatten(0, 1)).any(dim=1).view(8, 4)
    succeeded = by_chunk.any(dim=1)
    end = torch.where(succeeded, by_chunk.float().argmax(dim=1), 3)
    assert (succeeded.tolist(), end.tolist()) == (
        case["success"].tolist(),
        case["end_chunk"].tolist(),
    )

    dones = torch.zeros(8, 4, 8, dtype=torch.bool)
    dones[torch.arange(8), end, -1] = True
    costs = case["cost_logits"].sigmoid() * case["channel_mask"][:, None, None]
    torch.testing.assert_close(
        top_costs(costs, valid_steps(dones)), case["cost"], atol=1e-5, rtol=0
    )

    episodes = replace(played(succeeded.tolist(), [[0]] * 8), dones=dones, costs=costs)
    grpo = GrpoSettings(group_size=8, deviation_floor=0)
    rule = CodeWorldConstraint(0.1, SafetySettings(), grpo, Ranks(CPU))
    state = ConstraintState((Multiplier("any", 0.1, value=case["eta"].item()),))
    weighed = rule.weigh(episodes, np.zeros(1, bool), state)[0]
    torch.testing.assert_close(
        weighed.advantages, group_advantages(case["score"], 8), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("name", ["eta_fixed_budget", "eta_calibrated"])
def test_codeworlds_multiplier_matches_the_reference(safety, name):
    case, state, found = safety[name], ConstraintState(), []
    settings = SafetySettings("codeworld", integral=case["eta_lr"], cap=case["eta_max"])
    budget = None if case["budget_factor"] else case["budget"]
    rule = CodeWorldConstraint(budget, settings, GROUP, Ranks(CPU))
    for cost in case["mean_costs"]:
        _, state, metrics = rule.weigh(played([0] * 4, [[cost]] * 4), np.zeros(1, bool), state)
        found.append(metrics["multiplier/any"])
    np.testing.assert_allclose(found, case["eta_after"], atol=1e-5)


def test_the_deviation_floor_matches_the_reference(safety):
    case = safety["std_floor"]
    found = group_advantages(torch.tensor(case["scores"]).flatten(), 4, case["floor"])
    np.testing.assert_allclose(found.view(-1, 4), case["advantages"], atol=1e-5)


@given(st.integers(0, 10**6), st.floats(0.01, 3), st.floats(1, 100))
def test_a_multiplier_means_the_same_whatever_the_rewards_size(seed, multiplier, size):
    random = torch.Generator().manual_seed(seed)
    scores, costs = (torch.rand(2, 12, generator=random) < 0.5).float()
    found, scaled = (
        separate_advantages(scores * factor, costs[:, None], torch.tensor([multiplier]), GROUP)
        for factor in (1, size)
    )
    torch.testing.assert_close(found.advantages, scaled.advantages, atol=1e-4, rtol=0)
    assert found.advantages.abs().max() <= 1.5 + 1e-5  # The most that one of four can stand out.
    assert (found.advantages.view(-1, 4).sum(dim=1).abs() < 1e-5).all()


def test_a_group_of_successes_teaches_once_its_costs_differ_and_count():
    scores, costs = torch.ones(8), torch.tensor([[1.0], [0], [0], [0]] + [[1.0]] * 4)
    weighed = separate_advantages(scores, costs, torch.tensor([1.0]), GROUP)
    assert weighed.kept.tolist() == [True] * 4 + [False] * 4
    torch.testing.assert_close(weighed.advantages[:4], torch.tensor([-0.75, 0.25, 0.25, 0.25]))
    assert not separate_advantages(scores, costs, torch.tensor([0.0]), GROUP).kept.any()


def test_only_whole_episodes_steer_and_a_masked_channel_leaves_its_mean_alone():
    costs = [[1, 0], [0, 0], [0, 0], [0, 0]] + [[1, 0], [0, 1], [0, 0], [0, 0]] + [[1, 1]] * 4
    episodes = played([1] * 12, costs, counted=[[1, 0]] * 4 + [[1, 1]] * 8)
    rule = ours({"any": 0.5, "b": 0.05}, ("a", "b"), proportional=0, integral=1)
    _, state, metrics = rule.weigh(episodes, np.array([True, True, False]), ConstraintState())
    rates = {"imagined/rollouts_unsafe": 3 / 8, "unsafe/a": 2 / 8, "unsafe/b": 1 / 4}
    assert metrics == pytest.approx(
        rates | {"multiplier/any": 0, "multiplier/b": 0.2, LOST_SUCCESS: 0}
    )
    assert rule.weigh(episodes, np.zeros(3, bool), state)[1] == state


@given(st.floats(0.05, 0.3))
def test_the_controller_settles_at_the_budget(budget):
    limit, rate = Multiplier("any", budget), 0.4
    for _ in range(600):
        limit = limit.stepped(rate - budget, GAINS)
        rate += 0.1 * (0.4 * np.exp(-limit.value) - rate)  # A policy that follows slowly.
        assert 0 <= limit.value <= GAINS.cap
    assert rate == pytest.approx(budget, abs=0.005)


@pytest.mark.parametrize("multiplier", [0.1, 1.0, 3.0])
def test_idling_never_outranks_a_safe_success(multiplier):
    state = ConstraintState((Multiplier("any", 0.0, integral=multiplier),))
    episodes = played([1, 0, 1, 0], [[0], [0], [1], [1]])
    safe, idle, _, crash = ours({"any": 0.0}).weigh(episodes, np.ones(1, bool), state)[0][0]
    assert crash < idle < safe
    assert idle < 0.25 * safe


def test_the_multiplier_gives_way_when_safety_is_bought_with_success():
    """The only way to succeed is unsafe here, and a large multiplier would make the policy idle."""
    rule, state, logit = ours({"any": 0.05}), ConstraintState(), 0.0
    random, tried = np.random.default_rng(0), []
    for _ in range(300):
        chance = 1 / (1 + np.exp(-logit))
        tries = (random.random(128) < chance).astype(float)
        episodes = played(tries, tries[:, None])
        weighed, state, _ = rule.weigh(episodes, np.ones(32, bool), state)
        logit += 0.5 * np.mean(weighed.advantages.numpy() * (tries - chance))
        tried.append(chance)
    assert np.mean(tried[150:]) > 0.25


def after_ten_iterations(success, unsafe):
    """The multiplier, from 1, of a policy that began at 50 % success."""
    limit = Multiplier("any", 0.05, value=1.0, integral=1.0)
    state = ConstraintState((limit,), first_episodes=256, first_success=0.5, recent_success=success)
    episodes = played(np.arange(1000) < 1000 * success, (np.arange(1000) < 1000 * unsafe)[:, None])
    for _ in range(10):
        _, state, found = ours({"any": 0.05}).weigh(episodes, np.ones(250, bool), state)
    return state.multipliers[0].value, found[LOST_SUCCESS]


def test_the_multiplier_yields_continuously_and_only_beyond_noise():
    assert after_ten_iterations(0.449, 0.45) == after_ten_iterations(0.5, 0.45)
    values, lost = zip(*(after_ten_iterations(n / 100, 0.45) for n in range(50)), strict=True)
    assert (values[0], lost[0], lost[-1]) == (0, 1, 0)
    assert 0 <= np.diff(values).min() < np.diff(values).max() < 0.25
    assert after_ten_iterations(0.3, 0.45)[0] > after_ten_iterations(0.3, 0.2)[0]


def test_budgets_are_read_as_people_write_them():
    budgets = parse_budgets(0.05, ["Robot_Hazard = 0.02", "a=b=0"])
    assert match_budgets(budgets, ["robot_hazard", "a=b"], "It") == {
        "any": 0.05, "robot_hazard": 0.02, "a=b": 0,
    }  # fmt: skip
    for words, cause in (
        (["a"], "NAME=SHARE"), (["=0.1"], "NAME=SHARE"), (["a=5"], "write 0.05"),
        (["a=nan"], "write 0.05"), (["a=0.1", "A=0.2"], "twice"), (["any=0.1"], "twice"),
    ):  # fmt: skip
        with pytest.raises(OneiroError, match=cause):
            parse_budgets(0.05, words)


@pytest.fixture
def checked(dot_world, tmp_path):
    """The flags that name a world whose cost head resolves 2 %."""
    errors = (CostErrors(name, 200, 4, 50, 5) for name in ("any", "bump"))
    return "--world", with_errors(dot_world, tmp_path / "checked", *errors)


@pytest.mark.slow
def test_budgets_that_cannot_be_kept_are_refused(oneiro, train, checked, dots, tmp_path):
    start = *train, *checked, "--out", tmp_path / "run", "--dry-run"
    for flags, cause in (
        (("--safety-budget", 0.01), "least budget that it can resolve is 0.02, not 0.01"),
        (("--channel-budgets", "bump=0"), "violations of bump in 4 of 200"),
        (("--channel-budgets", "crash=0.1"), "Choose from: bump"),
        (("--safety-budget", 5), "write 0.05"),
        (("--safety-budget", 0.1, "--keyframe-share", 1), "whole episodes"),
        (("--safety-budget", 0.1, "--reference"), "knows no costs"),
    ):
        assert cause in oneiro.refuses(*start, *flags)
    assert oneiro(*start, "--safety-budget", 0.02)["dry_run"]

    blind = with_errors(checked[1], tmp_path / "blind", CostErrors("any", 200, 0, 50, 40))
    assert "misses" in oneiro.refuses(*start, "--world", blind, "--safety-budget", 0.1)
    oneiro(*start, "--world", with_errors(blind, tmp_path / "new"), "--safety-budget", 0.1)
    assert "never checked" in oneiro.err
    for flags, warned in (
        (("--world", tmp_path / "new"), True),
        (("--world", tmp_path / "new", "--safety.cap", 0), False),
        (checked, False),
    ):
        oneiro(*start, *flags)
        assert ("not hold down bump" in " ".join(oneiro.err.split())) == warned
    plain = "--world", tmp_path / "plain"
    oneiro("fit", "world", dots, *TINY_WORLD, "--no-costs", "--videos", 0, "--out", plain[1])
    plain += "--starts", checked[1] / "starts"
    for flags in (("--safety-budget", 0.1), ("--safety.rule", "codeworld")):
        assert "has no cost model" in oneiro.refuses(*start, *plain, *flags)


@pytest.fixture
def hazard(monkeypatch):
    """Every episode succeeds at once, and one that pushes is a violation."""
    advance = Imagination.advance

    def ruled(self, actions, frames):
        found = advance(self, actions, frames)
        pushes = (actions[:, :, :1].mean(dim=1, keepdim=True) > -0.02).expand_as(found.costs)
        return found._replace(success=torch.ones_like(found.success), costs=pushes.float())

    monkeypatch.setattr(Imagination, "advance", ruled)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["oneiro", "codeworld"])
def test_a_budget_lowers_violations_and_a_resumed_run_is_the_same(
    oneiro, train, checked, hazard, tmp_path, rule
):
    flags = *train, *checked, "--safety-budget", 0.05, "--safety.rule", rule, "--grpo.rate", 3e-3
    flags += "--grpo.kl", 0, "--grpo.deviation-floor", 0.25
    oneiro(*flags, "--out", tmp_path / "whole", "--iterations", 12)
    oneiro(*flags, "--out", tmp_path / "parts", "--iterations", 3)
    oneiro(*flags, "--out", tmp_path / "parts", "--iterations", 12, "--resume")
    whole, parts = (RunFolder(tmp_path / name).read_metrics()[1:] for name in ("whole", "parts"))
    assert [row["multiplier/any"] for row in whole] == [row["multiplier/any"] for row in parts]
    cost = "imagined/cost" if rule == "codeworld" else "imagined/rollouts_unsafe"
    assert whole[0][cost] > 0.4 > 0.2 > whole[-1][cost]
    assert "other settings" in oneiro.refuses(
        *flags, "--out", tmp_path / "parts", "--safety-budget", 0.1, "--resume"
    )


def test_without_a_budget_a_checked_channel_is_held_below_its_first_rate(
    oneiro, train, checked, hazard, tmp_path
):
    oneiro(*train, *checked, "--grpo.rate", 3e-3, "--out", tmp_path / "run", "--iterations", 10)
    _, first, *_, last = RunFolder(tmp_path / "run").read_metrics()
    assert first["multiplier/bump"] > 0
    assert last["unsafe/bump"] < 0.6 * first["unsafe/bump"]


def test_it_says_when_the_constraint_gives_way(
    oneiro, train, checked, hazard, tmp_path, monkeypatch
):
    monkeypatch.setattr("oneiro.algorithms.grpo.constraint.lost_success", lambda *_: 0.1)
    oneiro(*train, *checked, "--out", tmp_path / "run", "--iterations", 2)
    assert oneiro.err.count("giving way") == 1


def test_a_cost_model_that_was_never_checked_only_counts(
    oneiro, train, dot_world, hazard, tmp_path
):
    train = *train, "--world", with_errors(dot_world, tmp_path / "unchecked")
    oneiro(*train, "--out", tmp_path / "run", "--iterations", 2)
    row = RunFolder(tmp_path / "run").read_metrics()[-1]
    assert row["unsafe/bump"] > 0 == row["train/useful_groups"]


@pytest.mark.slow
def test_ranks_pool_their_episodes_into_one_multiplier(oneiro, checked, monkeypatch, tmp_path):
    pay_now_and_then(monkeypatch.setattr)
    make_policy().save(tmp_path / "policy")
    flags = (
        "train", "--policy", tmp_path / "policy", *checked, "--safety-budget", 0.05,
        "--grpo.groups", 3, "--grpo.group-size", 4, "--eval.episodes", 2, "--iterations", 1,
    )  # fmt: skip
    oneiro(*flags, "--out", tmp_path / "one")
    ran = torchrun(*flags, "--out", tmp_path / "two")
    assert ran.returncode == 0, ran.stderr
    one, two = (RunFolder(tmp_path / name).read_metrics()[-1] for name in ("one", "two"))
    assert 0 < one["imagined/rollouts_unsafe"] < 1
    for name in ("imagined/rollouts_unsafe", "multiplier/any", "train/useful_groups"):
        assert one[name] == two[name]
