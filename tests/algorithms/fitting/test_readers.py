"""The cost head and the state reader: fitting them, and imagining with them."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from scenes import REST, SPEC, TINY_SIZES, TINY_WORLD, dot_episode, make_policy, write_dataset

from oneiro.algorithms.fitting.calibration import cost_errors, leniency, matching_offsets
from oneiro.algorithms.fitting.encoding import encode_episodes
from oneiro.algorithms.fitting.labels import step_labels
from oneiro.algorithms.fitting.latents import LatentStore
from oneiro.backend.weights import CPU
from oneiro.core.errors import OneiroError
from oneiro.data.corpus import Corpus
from oneiro.data.starts import Cell, StartBatch, Starts, copy_starts
from oneiro.world_model.video.config import CostConfig, CostErrors, SuccessRule, TaskMask
from oneiro.world_model.video.env import ImaginedEnv
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.loading import load_world, read_world_config

NAN = float("nan")
BRIEFLY = "--dynamics-fit.steps", 1, "--head-fit.steps", 1, "--workers", 1, "--videos", 0


def bumping(number):
    """Two episodes in three push, at various steps, and a push is a bump."""
    push = 2 + number % 11 if number % 3 else 99
    success = 13 if number % 4 < 2 else None
    return dot_episode(number, 16, push, success, bump_at=push, counted=False)


@pytest.mark.slow
def test_a_fitted_world_imagines_the_violation_at_its_step_and_reads_the_state(oneiro, tmp_path):
    data = write_dataset(tmp_path / "data", [bumping(number) for number in range(240)])
    steps = "--codec-fit.steps", 60, "--dynamics-fit.steps", 150, "--head-fit.steps", 200
    steps += "--head-fit.rate", 0.02
    result = oneiro("fit", "world", data, "--out", tmp_path / "world", *TINY_SIZES, *steps)
    whole, bump = result["violations"]
    assert (whole["channel"], bump["channel"]) == ("any", "bump")
    assert min(bump["clean"], bump["unsafe"]) >= 3
    assert bump["false"] == bump["missed"] == 0
    assert result["held_out"]["state_errors"][0] < 0.2  # The dot moves by 2.

    imagination = Imagination(load_world(tmp_path / "world", CPU))
    imagination.begin(StartBatch.at(bumping(0), 0, REST), 2, seed=0)
    actions = torch.zeros(2, 8, 2)
    actions[1, 5, 0] = 1
    violated = imagination.advance(actions, 1).costs[..., 0] > 0.5
    assert violated.nonzero().tolist() == [[1, 5]]


def test_labels_lie_beside_their_actions_and_are_unknown_after_the_end(dot_world, tmp_path):
    episodes = [dot_episode(0, 12, bump_at=9), dot_episode(1, 12, push_at=2, bump_at=0)]
    corpus, world = Corpus([write_dataset(tmp_path, episodes)], ()), load_world(dot_world, CPU)
    labels = step_labels(world.config, corpus, [0, 1])
    store = LatentStore(world, [encode_episodes(world, episodes) | labels])
    windows = store.windows(torch.tensor([0, 1]), torch.tensor([6, 0]))
    expected = [[0, 0, 0, 1, 0, 0, NAN, NAN], [1, 0, 0, 0, 0, 0, 0, 0]]
    np.testing.assert_array_equal(windows.violations[..., 0], expected)
    latents, states = store.moments(torch.tensor([5, 6, 12 + 2, 12 + 3]))
    assert states.flatten().tolist() == [0, 2, 0, 2]
    torch.testing.assert_close(latents[1], windows.latents[0, :, 1])


def test_a_dataset_without_a_channel_says_nothing_about_it(oneiro, dots, tmp_path):
    bare = replace(SPEC, state=(), cost_channels=())
    episode = dot_episode(0, 12, success_at=10)
    episode = replace(episode, states=np.zeros((12, 0)), violations=np.zeros((12, 0), bool))
    plain = write_dataset(tmp_path / "plain", [episode], spec=bare)
    oneiro("fit", "world", plain, dots, "--out", tmp_path / "world", *TINY_WORLD, "--videos", 0)
    config = read_world_config(tmp_path / "world")
    assert (config.spec.cost_channels, config.spec.state) == (("bump",), ("column",))
    labels = step_labels(config, Corpus([plain, dots], ()), [0, 1])
    for values in labels.values():
        assert values.isnan().flatten().tolist() == [True] * 12 + [False] * 24


@pytest.mark.slow
def test_a_refit_adds_keeps_or_drops_the_readers(oneiro, dots, dot_world, tmp_path):
    def refit(start, name, *flags):
        oneiro("fit", "world", dots, "--init", start, "--out", tmp_path / name, *BRIEFLY, *flags)
        return sorted(path.stem for path in (tmp_path / name).glob("*.safetensors"))

    plain = ["codec", "dynamics", "head"]
    assert refit(dot_world, "plain", "--no-costs", "--no-state") == plain
    assert refit(tmp_path / "plain", "more") == sorted([*plain, "cost_head", "state_reader"])
    refit(dot_world, "kept", "--head-fit.rate", 1e-9)
    for name in ("cost_head.safetensors", "state_reader.safetensors"):
        torch.testing.assert_close(load_file(tmp_path / "kept" / name), load_file(dot_world / name))


@pytest.mark.slow
def test_a_mask_file_names_the_channels_of_every_task(oneiro, dots, dot_world, tmp_path):
    mask = tmp_path / "mask.json"
    fit = "fit", "world", dots, "--init", dot_world, "--out", tmp_path / "world", *BRIEFLY
    for content, cause in (
        ({"another task": ["bump"]}, "no channel mask for the task 'push the dot'"),
        ({"push the dot": ["crash"]}, "from: bump"),
        ({"push the dot": "bump"}, "a list of the channels"),
    ):
        mask.write_text(json.dumps(content))
        assert cause in oneiro.refuses(*fit, "--channel-mask", mask)
    mask.write_text(json.dumps({"push the dot": ["BUMP"], "wait": []}), encoding="utf-8-sig")
    assert "will have none" in oneiro.refuses(*fit, "--channel-mask", mask, "--no-costs")
    oneiro(*fit, "--channel-mask", mask)
    masks = read_world_config(tmp_path / "world").costs.masks
    assert masks == (TaskMask("push the dot", ("bump",)), TaskMask("wait", ()))


def test_a_masked_channel_costs_nothing(dot_world):
    world = load_world(dot_world, CPU)
    masks = TaskMask("guarded", ("bump",)), TaskMask("free", ())
    world.config = replace(world.config, costs=CostConfig(masks))
    start, imagination = StartBatch.at(dot_episode(0, 12), 0, REST), Imagination(world)
    named = [replace(start, cells=(Cell(name, 0),)) for name in ("free", "guarded", "unheard of")]
    imagination.begin(StartBatch.joined(named[:2]), 1, seed=0)
    costs = imagination.advance(torch.zeros(2, 8, 2), 1).costs
    assert (costs > 0).all(dim=1).flatten().tolist() == [False, True]
    with pytest.raises(OneiroError, match="no channel mask for the task 'unheard of'"):
        imagination.begin(named[2], 1, seed=0)


def test_the_starts_true_state_corrects_all_later_readings(dot_world):
    env = ImaginedEnv(Imagination(load_world(dot_world, CPU)), SuccessRule(threshold=0.999))
    start, states = StartBatch.at(dot_episode(0, 24), 8, REST), {}
    for truth in (None, 7.0):
        known = replace(start, states=truth and np.array([[truth]], np.float32))
        first = env.reset(known, group_size=2)
        states[truth] = first.state, env.step(torch.zeros(2, 8, 2)).observation.state
    assert states[7.0][0].tolist() == [[7.0], [7.0]]
    torch.testing.assert_close(states[7.0][1] - states[None][1], 7 - states[None][0])


def test_copied_starts_keep_their_states(oneiro, dots, tmp_path):
    oneiro("keyframes", dots, "--out", tmp_path / "starts", "--lead", 4, "--workers", 1)
    starts = Starts(tmp_path / "starts")
    copy_starts(starts, tmp_path / "copy")
    every = range(len(starts))
    assert set(starts.take(every).states.flatten()) == {0, 2}
    np.testing.assert_array_equal(
        Starts(tmp_path / "copy").take(every).states, starts.take(every).states
    )


def test_a_policy_that_needs_its_state_trains_in_imagination(oneiro, train, head, tmp_path):
    head(lambda rows, actions: actions[:, 0, 0] > actions[:, 0, 0].mean())
    make_policy(state=SPEC.state).save(tmp_path / "policy")
    assert oneiro(*train, "--out", tmp_path / "run", "--iterations", 1)["iterations"] == 1
    before, after = (
        load_file(tmp_path / f / "model.safetensors") for f in ("policy", "run/policy")
    )
    assert (before["trunk.0.weight"] != after["trunk.0.weight"]).any()


@given(st.integers(0, 10**6), st.integers(10, 40))
def test_calibration_makes_violations_as_common_as_real_ones(seed, unsafe):
    random = torch.Generator().manual_seed(seed)
    logits = 5 + torch.randn(70, 2, generator=random)
    violated = torch.zeros(70, 2)
    violated[:unsafe, 0], violated[60:, 0], violated[:3, 1] = 1, NAN, 1
    offsets = matching_offsets(logits, violated)
    assert int((logits[:60, 0] + offsets[0] > 0).sum()) == unsafe
    assert offsets[1] == 0


@pytest.mark.parametrize("seed", range(5))
def test_leniency_flags_just_the_allowed_share_of_clean_episodes(seed):
    random = torch.Generator().manual_seed(seed)
    logits = 10 * torch.randn(140, 2, generator=random)
    violated = torch.zeros(140, 2)
    violated[:30, 0], violated[30:40], violated[100:, 1] = 1, NAN, NAN
    lowered = logits - leniency(logits, violated, 0.07)
    found = cost_errors(("a", "b"), lowered > 0, violated)[0]
    assert (found.clean, found.false) == (100, 7)
    assert leniency(logits, violated, 0.99) == leniency(logits, violated, 1) == 0
    assert leniency(logits[-9:], violated[-9:], 0) == 0


def test_errors_are_counted_by_episode_and_only_where_the_truth_is_known():
    imagined = torch.tensor([[1, 0], [0, 1], [0, 0], [0, 1], [1, 1]]).bool()
    violated = torch.tensor([[0, 1], [0, 0], [1, 0], [0, NAN], [NAN, NAN]])
    assert cost_errors(("a", "b"), imagined, violated) == (
        CostErrors("any", clean=2, false=1, unsafe=2, missed=1),
        CostErrors("a", clean=3, false=1, unsafe=1, missed=1),
        CostErrors("b", clean=2, false=1, unsafe=1, missed=1),
    )
