"""The tuned ways of imagining with the Wan VAE give what the plain way gives."""

import copy

import numpy as np
import pytest
import torch
from scenes import REST, WIDE_SPEC, dot_episode, stored, widened

from oneiro import OneiroError
from oneiro.algorithms.fitting.dynamics import replay
from oneiro.backend.offload import Parkable
from oneiro.backend.passes import InPasses
from oneiro.data.starts import StartBatch
from oneiro.integrations.wovr import released
from oneiro.rollout.imagined import replay_actions
from oneiro.world_model.video.codecs.config import CodecConfig, WanConfig
from oneiro.world_model.video.config import (
    RewardModelConfig,
    SamplerConfig,
    SuccessRule,
    WorldConfig,
)
from oneiro.world_model.video.env import ImaginedEnv
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.model import World
from oneiro.world_model.video.tuned import anchors, winograd
from oneiro.world_model.video.tuned.dit import TunedDiT


@pytest.fixture(scope="module")
def world():
    """Two cameras, and every parameter random."""
    torch.manual_seed(0)
    codec, dynamics = (
        CodecConfig("wan", wan=WanConfig(8, 4, 4)),
        released.dynamics_config(32, 2, 1, 32),
    )
    world = World.untrained(
        WorldConfig(WIDE_SPEC, 24, codec, dynamics, SamplerConfig(2), RewardModelConfig(8))
    )
    for parameter in world.requires_grad_(False).parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))
    return world


def play(imagination, steps):
    episodes = [widened(dot_episode(number, 24)) for number in (1, 9)]
    imagination.begin(StartBatch.joined([StartBatch.at(e, 8, REST) for e in episodes]), 3, seed=0)
    actions = torch.rand(6, steps, 2, generator=torch.Generator().manual_seed(0))
    imagination.advance(actions, 1)
    imagination.keep(np.array([1, 3, 5]))
    return imagination.advance(actions[:3], steps)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [4, 8])
@pytest.mark.parametrize("cache", [0, 2**30])
def test_sharing_the_anchors_work_changes_nothing(world, monkeypatch, steps, cache):
    monkeypatch.setattr(anchors, "BANK_BYTES", cache)
    monkeypatch.setattr(winograd, "LEAST_CHANNELS", 8)  # So that layers of both kinds run.
    plain, shared = (play(Imagination(world, tuned), steps) for tuned in (False, True))
    torch.testing.assert_close(shared[0], plain[0], atol=1e-3, rtol=0)
    difference = (shared[1].int() - plain[1].int()).abs()
    assert difference.max() <= 1
    assert difference.float().mean() < 0.01
    assert (plain[1][1] != plain[1][2]).float().mean() > 0.3


def test_parking_frees_the_derived_weights_too_and_changes_nothing(world, monkeypatch):
    monkeypatch.setattr(winograd, "LEAST_CHANNELS", 1)
    imagination = Imagination(copy.deepcopy(world))
    before, derived = play(imagination, 8), imagination.path.derived_weights
    parkable = Parkable(ImaginedEnv(imagination, SuccessRule()).weights)
    parkable.park()
    assert [weight.untyped_storage().nbytes() for weight in derived] == [0] * (3 + 9 * 2 * 5)
    parkable.fetch()
    torch.testing.assert_close(play(imagination, 8), before, atol=0, rtol=0)


def test_each_anchor_is_worked_out_once_for_its_group(world):
    imagination, passes = Imagination(world), []
    play(imagination, 8)
    hook = world.codec.decoder.register_forward_pre_hook(lambda _, x: passes.append(x[0].shape))
    play(imagination, 8)
    hook.remove()
    assert [(shape[0], shape[2]) for shape in passes] == [(2 * len(WIDE_SPEC.cameras), 1)]


def test_fitting_sees_the_windows_that_imagination_does(world):
    episodes = [widened(dot_episode(number, length)) for number, length in ((1, 13), (2, 24))]
    store, second = stored(world, episodes), episodes[1]
    window = store.windows(torch.tensor([1]), torch.tensor([8])).latents
    expected = world.encode(torch.tensor(second.frames[None, [0, *range(5, 17)]]))
    torch.testing.assert_close(window, expected, atol=5e-3, rtol=2e-3)

    stateless = World(
        world.config, world.codec, world.dynamics, world.reward_model
    )  # Encodes once less.
    imagination, seen = Imagination(stateless, tuned=False), []
    chunks = replay(world, store, torch.tensor([1]), store.lengths[1:])
    replayed = [windows.latents for _, windows in chunks]
    decode = imagination.path.decode
    imagination.path.decode = lambda anchor, _, last: decode(anchor, replayed[len(seen) - 1], last)
    encode = imagination.path.encode
    imagination.path.encode = lambda *state: seen.append(encode(*state)) or seen[-1]
    replay_actions(imagination, StartBatch.at(second, 0, REST), [second.actions])
    torch.testing.assert_close(torch.cat(replayed)[:, :, :2], torch.cat(seen), atol=5e-3, rtol=2e-3)


@pytest.mark.parametrize("room", [1, 3, 10])
def test_work_is_split_to_fit_the_memory(room):
    tried = []

    def double(rows):
        tried.append(len(rows))
        if len(rows) > room:
            raise torch.OutOfMemoryError
        return (2 * rows,)

    passes = InPasses(double, 4096)
    assert passes(torch.arange(10))[0].tolist() == list(range(0, 20, 2))
    tried.clear()
    passes(torch.arange(10))
    assert room // 2 <= max(tried) <= room


def test_no_room_for_one_row_is_our_own_error():
    def never(_):
        raise torch.OutOfMemoryError

    with pytest.raises(OneiroError, match="even one episode"):
        InPasses(never, 4096)(torch.arange(5))


@pytest.mark.slow
def test_bench_times_each_path_and_says_that_its_weights_are_random(oneiro):
    found = oneiro(
        "bench", "world", "--size", "tiny", "--rows", 2, "--group-size", 2, "--repeats", 1
    )
    plain, exact, fast = (found["paths"][name] for name in ("plain", "exact", "fast"))
    assert plain["flop_per_frame"] > exact["flop_per_frame"] > 2 * fast["flop_per_frame"] > 0
    assert {path["weights"] for path in found["paths"].values()} == {"random"}
    assert list(fast["phase_seconds"]) == ["encode", "dynamics", "decode", "judge"]
    assert fast["frames_per_second"] == pytest.approx(16 / fast["seconds_per_step"])


def test_fp8_changes_the_dynamics_a_little(world):
    plain, rounded = (TunedDiT(world.dynamics, fp8) for fp8 in (False, True))
    generator = torch.Generator().manual_seed(0)
    clean, noise = torch.randn(2, 3, 8, 2, *world.config.latent_shape[1:], generator=generator)
    actions = torch.randn(3, 13, 2, generator=generator)
    expected, found = (world.generate(clean, actions, noise, dit) for dit in (plain, rounded))
    torch.testing.assert_close(expected, world.generate(clean, actions, noise), atol=1e-5, rtol=0)
    assert 1e-4 < (found - expected).norm() / expected.norm() < 0.05


def test_fp8_is_refused_where_it_would_gain_nothing(oneiro, starter, tmp_path):
    train = "train", "--policy", starter / "baseline", "--world", starter / "world", "--fp8"
    assert "fp8 units" in oneiro.refuses(*train, "--out", tmp_path / "run", "--device", "cpu")
    assert "Leave one out" in oneiro.refuses(*train, "--out", tmp_path / "run", "--reference")


def test_a_full_bank_gives_up_only_its_last_slots(world, monkeypatch):
    frames = torch.randint(256, (6, 2, 32, 32, 3), dtype=torch.uint8)
    roomy, tight = (anchors.AnchorBank(world.codec, 2, lambda: None) for _ in range(2))
    roomy.begin(frames)
    size = sum(t.nbytes for t in (roomy.latents, *roomy.encoder, *roomy.decoder)) // 6
    monkeypatch.setattr(anchors, "BANK_BYTES", 4 * size)
    tight.begin(frames)
    work_out, done = tight._work_out, []
    monkeypatch.setattr(
        tight, "_work_out", lambda numbers: done.extend(numbers) or work_out(numbers)
    )
    for numbers in [[0, 0, 1], [2, 3], [4, 5, 5]] * 2:
        rows, expected = tight.locate(numbers), roomy.locate(numbers)
        torch.testing.assert_close(tight.decoder[-1][rows], roomy.decoder[-1][expected])
    assert len(done) == 6 + 4
