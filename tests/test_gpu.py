"""The tuned GPU paths against the plain ones."""

import numpy as np
import pytest
import torch
from scenes import TINY_SIZES

from oneiro.backend.graphs import bucket_size
from oneiro.episodes.starts import Starts
from oneiro.world.imagination import Imagination
from oneiro.world.loading import load_world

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
@pytest.mark.parametrize("kind", ["light", "points"])
def test_a_captured_fit_learns(oneiro, dots, tmp_path, kind):
    steps = "--codec-fit.steps", 400, "--dynamics-fit.steps", 400, "--head-fit.steps", 400
    flags = *TINY_SIZES, *steps, "--codec.kind", kind
    found = oneiro("fit", "world", dots, "--out", tmp_path / "w", *flags)
    assert found["held_out"]["codec_psnr"] > {"light": 25, "points": 18}[kind]
