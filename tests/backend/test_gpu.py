"""The tuned GPU paths against the plain ones."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scenes import TINY_SIZES, WIDE_SPEC, dot_episode, widened, write_dataset

from oneiro.algorithms.fitting.distill import student_config
from oneiro.algorithms.fitting.settings import DistillSettings
from oneiro.backend.graphs import bucket_size
from oneiro.core.interfaces import Observation
from oneiro.data.starts import Starts
from oneiro.policies.loading import open_policy
from oneiro.workflows.bench.errors import rounding_errors
from oneiro.workflows.bench.inputs import random_actions, random_starts, random_world
from oneiro.workflows.bench.settings import INSTRUCTIONS, sized_config
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.loading import load_world

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_batches_share_few_sizes_with_little_waste():
    sizes = {rows: bucket_size(rows) for rows in range(1, 129)}
    assert sorted(set(sizes.values())) == [8, 12, 16, 24, 32, 48, 64, 96, 128]
    assert all(rows <= size <= max(8, 1.5 * rows) for rows, size in sizes.items())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_the_tuned_path_imagines_what_the_plain_one_does_as_the_batch_shrinks(starter, device):
    starts = Starts(starter / "world/starts").draw(20, 0.5, seed=0)
    actions = torch.rand(3, 40, 8, 4, generator=torch.Generator().manual_seed(0)).to(device) - 0.5
    results = []
    for tuned in (False, True):
        imagination = Imagination(load_world(starter / "world", torch.device(device)), tuned)
        imagination.begin(starts, group_size=2, seed=0)
        frames = []
        for chunk, kept in zip(
            actions, (np.arange(3, 38), np.arange(0, 35, 4), np.arange(1)), strict=True
        ):
            frames.append(imagination.advance(chunk[imagination.rows], 1)[1].float())
            imagination.keep(kept)
        results.append(torch.cat(frames))
    moved = (results[0][:35] - results[0][40:75]).abs().mean()
    assert (results[0] - results[1]).abs().mean() < 0.1 * moved


@needs_gpu
@pytest.mark.parametrize("rows", [1, 8, 9])
def test_a_deployed_policy_acts_as_the_loaded_one_does(starter, rows):
    files, device = open_policy(starter / "baseline"), torch.device("cuda")
    starts = Starts(starter / "world/starts").draw(rows, 0.5, seed=0)
    seen = Observation(np.arange(rows), starts.frames[:, -1], None, tuple(starts.instructions))
    np.testing.assert_array_equal(files.deploy(device).act(seen), files.load(device).act(seen))


@needs_gpu
@pytest.mark.parametrize("kind", ["light", "points", "wan"])
def test_a_captured_fit_learns(oneiro, tmp_path, kind):
    episodes = [widened(dot_episode(n, 24, success_at=15 if n % 2 else None)) for n in range(20)]
    dots = write_dataset(tmp_path / "dots", episodes, spec=WIDE_SPEC)
    steps = "--codec-fit.steps", 400, "--dynamics-fit.steps", 400, "--head-fit.steps", 400
    flags = *TINY_SIZES, *steps, "--codec.kind", kind, "--codec-fit.batch", 32, "--workers", 1
    found = oneiro("fit", "world", dots, "--out", tmp_path / "w", *flags)
    assert found["held_out"]["codec_psnr"] > {"light": 25, "points": 18, "wan": 18}[kind]


@needs_gpu
def test_the_tuned_path_rounds_no_worse_than_plain_bf16():
    world = random_world(sized_config("tiny"), torch.device("cuda"), torch.bfloat16)
    errors = rounding_errors(world, fp8=torch.cuda.get_device_capability() >= (8, 9))
    for result in ("encoded", "generated", "frames"):
        assert 0 < errors["exact"][result] < 1.5 * errors["plain"][result]
    assert errors.get("exact with fp8", errors["exact"])["generated"] < 0.1


@needs_gpu
@pytest.mark.parametrize("bundle", ["wovr", "codeworld"])
def test_a_whole_iteration_runs_in_a_wan_world(oneiro, bundle):
    flags = "--size", "tiny", "--bundle", bundle, "--policy", "pi05", "--episodes", 8
    assert oneiro("bench", "train", *flags, "--steps", 16)["frames_per_second"] > 0


@needs_gpu
def test_graphs_follow_the_anchors_as_their_bank_grows():
    world = random_world(sized_config("tiny"), torch.device("cuda"), torch.bfloat16)
    graphed, eager = Imagination(world), Imagination(world)
    for groups in (2, 4, 3):
        for imagination in (graphed, eager):
            imagination.begin(random_starts(world.config, groups), 2, seed=0)
        actions = random_actions(world, 2 * groups)
        found = graphed.advance(actions, 1)[1].float()
        expected = eager.advance(actions, 1, lambda _, work: work())[1].float()
        assert (found - expected).abs().mean() < 0.1 * (expected[0] - expected[-1]).abs().mean()


@needs_gpu
@pytest.mark.parametrize("fast", [False, True])
def test_a_graph_of_two_views_and_codeworlds_heads_gives_what_eager_calls_do(fast):
    config = sized_config("tiny", "codeworld")
    config = student_config(config, DistillSettings()) if fast else config
    world = random_world(config, torch.device("cuda"), torch.bfloat16)
    graphed, eager = Imagination(world), Imagination(world, graphs=False)
    for tasks in (INSTRUCTIONS[:2], INSTRUCTIONS[1:]):  # The second only replays the graph.
        starts, results = replace(random_starts(config, 2), instructions=tasks), []
        for imagination in (graphed, eager):
            imagination.begin(starts, 4, seed=0)
            results.append(imagination.advance(random_actions(world, 8), 1))
        for name in ("success", "costs", "state"):
            found, expected = (getattr(result, name) for result in results)
            torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


@needs_gpu
def test_two_views_round_no_worse_than_plain_bf16():
    world = random_world(sized_config("tiny", "codeworld"), torch.device("cuda"), torch.bfloat16)
    errors = rounding_errors(world, fp8=False)
    for result in ("encoded", "generated", "frames", "costs"):
        assert 0 < errors["exact"][result] < 1.5 * errors["plain"][result]
