"""The VAE, the classifiers and whole environment steps against the reference's vectors."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from bundles import classifier_weights, manifest, vectors

from oneiro.backend.inputs import from_pixels
from oneiro.data.starts import StartBatch
from oneiro.integrations.wovr import reference, released
from oneiro.integrations.wovr.reference import ReferenceEnv
from oneiro.integrations.wovr.reward_models import FrameClassifier, TaskClassifier
from oneiro.integrations.wovr.start_files import read_start_file
from oneiro.workflows.bench.settings import sized_config
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.loading import load_world

CPU = torch.device("cpu")


@pytest.fixture
def world(bundle):
    """The vectors were made without rounding the timestep."""
    world = load_world(bundle, CPU).requires_grad_(False)
    world.config = replace(world.config, sampler=replace(world.config.sampler, bf16_timestep=False))
    return world


def close(found, expected, tolerance):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def nearly_the_same_frames(found, expected, levels=1, share=0.001):
    difference = (found.int() - expected.int()).abs()
    assert difference.max() <= levels
    assert (difference > 0).float().mean() <= share


def test_the_vae(world, folder):
    case, vae = vectors(folder / "vae_io.safetensors"), world.codec
    frames = case["encode.pixels"].permute(0, 2, 3, 4, 1)
    close(vae.encode(frames), case["encode.latents"], 2e-5)
    close(vae.encode(frames[:, :5]), case["encode.latents"][:, :, :2], 2e-5)
    video = vae.decode_pictures(case["decode.latents"]).clamp(-1, 1)
    close(video.permute(0, 4, 1, 2, 3), case["decode.video"], 2e-5)
    close(vae.latent_mean.flatten(), case["latent_mean"].flatten(), 0)
    close(vae.latent_scale.flatten(), case["latent_std"].flatten(), 0)


DIFFUSERS_NAMES = {
    r"^conv1": "quant_conv",
    r"^conv2": "post_quant_conv",
    r"coder\.conv1": "coder.conv_in",
    r"head\.0": "norm_out",
    r"head\.2": "conv_out",
    r"middle\.0": "mid_block.resnets.0",
    r"middle\.1": "mid_block.attentions.0",
    r"middle\.2": "mid_block.resnets.1",
    r"downsamples\.(\d)\.downsamples\.2": r"down_blocks.\1.downsampler",
    r"upsamples\.(\d)\.upsamples\.3": r"up_blocks.\1.upsampler",
    r"(up|down)samples\.(\d)\.\1samples": r"\1_blocks.\2.resnets",
    r"residual\.0": "norm1",
    r"residual\.2": "conv1",
    r"residual\.3": "norm2",
    r"residual\.6": "conv2",
    "shortcut": "conv_shortcut",
}


@pytest.mark.slow
@torch.no_grad()
def test_the_vae_agrees_with_diffusers():
    diffusers = pytest.importorskip("diffusers", reason="needs diffusers, from the dev extra")
    from oneiro.world_model.video.codecs.config import WanConfig
    from oneiro.world_model.video.codecs.wan import WanCodec

    torch.manual_seed(0)
    ours, renamed = WanCodec(WanConfig(16, 10, 12), 32, 32), {}
    for name, tensor in ours.named_parameters():
        tensor.add_(0.03 * torch.randn_like(tensor))
        for old, new in DIFFUSERS_NAMES.items():
            name = re.sub(old, new, name)
        renamed[name] = tensor
    theirs = diffusers.AutoencoderKLWan(
        base_dim=10, decoder_base_dim=12, z_dim=16, is_residual=True,
        in_channels=12, out_channels=12, patch_size=2, scale_factor_spatial=16,
    )  # fmt: skip
    theirs.load_state_dict(renamed)
    pictures = torch.rand(2, 9, 48, 32, 3) * 2 - 1
    latents = theirs.encode(pictures.permute(0, 4, 1, 2, 3)).latent_dist.mode()
    close(ours.encode_pictures(pictures), latents, 1e-4)
    video = ours.decode_pictures(latents).clamp(-1, 1)
    close(video.permute(0, 4, 1, 2, 3), theirs.decode(latents).sample, 1e-4)


@pytest.mark.parametrize(("name", "bias"), [("resnet", 0.249), ("taskemb", 0.043)])
@torch.no_grad()
def test_the_classifiers(folder, tables, name, bias):
    case, plain = vectors(folder / "reward_io.safetensors"), name == "resnet"
    assert list(released.GOAL_TASKS) == tables["tasks"]["libero_goal"]
    config = replace(sized_config("tiny"), instructions=released.GOAL_TASKS)
    model = (FrameClassifier if plain else TaskClassifier)(config).eval()
    shapes = manifest(folder, "resnet_rm" if plain else "taskemb_resnet_rm")
    model.load_state_dict(classifier_weights(shapes, bias))
    tasks = model.tasks([f" {released.GOAL_TASKS[row]}\n" for row in case["task_ids"]], CPU)
    logits = model(from_pixels(case["images"][:, None]), tasks)
    close(logits, case[f"{name}.logit"], 2e-5)
    assert torch.equal(logits.sigmoid() > 0.5, case[f"{name}.success"].bool())


def test_the_pixel_maps(tables):
    table, levels = tables["pixels"], torch.arange(256, dtype=torch.uint8)
    assert reference.round_trip(levels).tolist() == table["round_trip"]
    assert reference.to_model(levels, torch.bfloat16).tolist() == table["to_model_bf16"]
    outputs = torch.tensor(table["from_model"]["input"])
    assert reference.from_model(outputs).tolist() == table["from_model"]["fp32"]
    assert reference.from_model(outputs.bfloat16()).tolist() == table["from_model"]["bf16"]


def test_the_reward_rule(tables):
    table, before = tables["reward_rule"], torch.zeros(4, dtype=torch.bool)
    for bits, expected in zip(torch.tensor(table["success"]).bool(), table["reward"], strict=True):
        assert reference.relative_rewards(bits, before).tolist() == expected
        before = bits[:, -1]


def test_a_small_start_is_resized(folder, tables):
    start = read_start_file(folder / "dataset/traj1.npy", released.LIBERO, truncate=True)
    seen = reference.round_trip(torch.tensor(start.frames[0, -1, 0, 100, ::16]))
    expected = torch.tensor(tables["resize"]["observation_row_100_cols_0_to_255_step_16"])
    assert (seen - expected).abs().max() <= 1
    assert (start.frames == start.frames[:, :1]).all()


@pytest.fixture(scope="module")
def starts(folder):
    files = (folder / "dataset" / name for name in ("traj0.npy", "traj0_kir.npy"))
    return StartBatch.joined([read_start_file(path, released.LIBERO) for path in files])


@pytest.mark.slow
def test_two_chunks(world, folder, starts, monkeypatch):
    case, generate, seen = vectors(folder / "rollout.safetensors"), world.generate, []

    def watched(clean, actions, noise, _tuned):
        seen.append((actions, noise, generate(clean, actions, noise)))
        return seen[-1][-1]

    monkeypatch.setattr(world, "generate", watched)
    imagination = Imagination(world, reference=True)
    imagination.begin(starts, 1, seed=5)
    for chunk, free in (("chunk0", False), ("chunk1", True)):
        probabilities, frames, *_ = imagination.advance(case[f"{chunk}.actions"], 8)
        actions, noise, latents = seen[-1]
        close(actions, case[f"{chunk}.action_window"], 0)
        close(noise, case["noise"][:, :, 2:], 0)
        close(latents, case[f"{chunk}.latents"], 1e-2 if free else 1e-4)
        share = 0.01 if free else 0.001
        nearly_the_same_frames(frames[:, :, 0, ::5, ::5], case[f"{chunk}.frames_sub"], 1, share)
        close(probabilities.logit(), case[f"{chunk}.reward_logit"], 1e-3)
    nearly_the_same_frames(frames[:, -1, 0], case["chunk1.last_frame"], 1, 0.01)


@pytest.mark.slow
def test_the_second_chunk_from_the_references_own_memory(world, folder, starts):
    case = vectors(folder / "rollout.safetensors")
    frames = np.concatenate(
        [starts.frames[:, :1], case["chunk0.memory_frames"][:, :, None]], axis=1
    )
    imagination = Imagination(world, reference=True)
    imagination.begin(replace(starts, frames=frames, actions=case["chunk0.actions"][:, 4:]), 1, 0)
    last = imagination.advance(case["chunk1.actions"], 1)[1][:, 0, 0]
    nearly_the_same_frames(last, case["chunk1.last_frame"])
    seen = reference.round_trip(last)[:, ::5, ::5]
    nearly_the_same_frames(seen, case["chunk1.observation_sub"], levels=2)


@pytest.mark.slow
def test_the_environment(world, folder, starts):
    case = vectors(folder / "rollout.safetensors")
    env = ReferenceEnv(Imagination(world, reference=True), horizon=16)
    seen = env.reset(starts)
    assert torch.equal(seen.frames[:, 0, ::5, ::5], case["reset.observation_sub"])
    for chunk in ("chunk0", "chunk1"):
        rows = seen.rows
        step = env.step(case[f"{chunk}.actions"][rows])
        assert torch.equal(step.reward, case[f"{chunk}.reward"][rows])
        terminated, truncated = (
            case[f"{chunk}.{n}"][rows, -1] for n in ("terminated", "truncated")
        )
        assert step.success.any(dim=1).tolist() == terminated.bool().tolist()
        assert step.done.tolist() == (terminated.bool() | truncated.bool()).tolist()
        if not len((seen := step.observation).rows):
            break
        expected = case[f"{chunk}.observation_sub"][seen.rows]
        nearly_the_same_frames(seen.frames[:, 0, ::5, ::5], expected, levels=2)
