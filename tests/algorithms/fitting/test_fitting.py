"""`fit world` as it runs at full size: from others' weights, with adapters, from disk, on ranks."""

import copy
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from paying import torchrun
from safetensors.torch import load_file, save_file
from scenes import TINY_SIZES, TINY_WORLD, WIDE_SPEC, dot_episode, widened, write_dataset
from torch import nn

from oneiro.algorithms.fitting import latent_cache, rotation
from oneiro.algorithms.fitting.calibration import platt_scaling
from oneiro.algorithms.fitting.pretrained import needs_recompute
from oneiro.backend import device
from oneiro.core.libero import LIBERO
from oneiro.core.monitor import SILENT
from oneiro.integrations.wovr.released import DIT_FILE, VAE_FILE
from oneiro.nn.lora import adapted
from oneiro.training import fit_loop
from oneiro.training.fit_loop import Schedule, Setup, fit
from oneiro.training.optimizers import FitOptimizer
from oneiro.training.selection import UPDATES_PER_HORIZON
from oneiro.workflows.bench.settings import sized_config
from oneiro.world_model.video.config import DynamicsConfig
from oneiro.world_model.video.dit import DiT

BRIEFLY = "--dynamics-fit.steps", 2, "--head-fit.steps", 2, "--head.width", 8, "--workers", 1


def dynamics(world):
    return {name: t.float() for name, t in load_file(world / "dynamics.safetensors").items()}


def wide_dots(out, action=WIDE_SPEC.action):
    episodes = [widened(dot_episode(n, 10, success_at=6 if n % 2 else None)) for n in range(10)]
    episodes = [replace(e, actions=np.resize(e.actions, (10, action.size))) for e in episodes]
    return write_dataset(out, episodes, spec=replace(WIDE_SPEC, action=action))


@pytest.fixture
def stock(bundle, tmp_path):
    """The bundle as Wan2.2 is published: in shards, with layers for text and none for actions."""
    out = tmp_path / "stock"
    out.mkdir()
    tensors = {n: t for n, t in load_file(bundle / DIT_FILE).items() if "action" not in n}
    tensors["text_embedding.0.weight"] = torch.zeros(4, 4)
    for number in (0, 1):
        shard = dict(list(tensors.items())[number::2])
        save_file(shard, out / f"diffusion_pytorch_model-0000{number + 1}-of-00002.safetensors")
    for name in (VAE_FILE, "config.json"):
        shutil.copyfile(bundle / name, out / name)
    return out


@pytest.mark.slow
def test_adapters_on_stock_wan_change_only_the_blocks_by_their_rank(
    oneiro, bundle, stock, tmp_path
):
    data, out = wide_dots(tmp_path / "data"), tmp_path / "world"
    flags = "fit", "world", data, "--init", stock, "--out", out, *BRIEFLY
    assert "no layers for actions" in oneiro.refuses(*flags, "--new-actions", False)
    found = oneiro(*flags, "--adapter-rank", 2, "--dynamics-fit.rate", 0.1, "--recompute", True)
    assert (found["new_actions"], found["adapter_rank"]) == (True, 2)
    before, after = load_file(bundle / DIT_FILE), dynamics(out)
    assert after["action_mlp1.0.weight"].shape[1] == 2
    assert after["action_mlp2.2.weight"].any()
    for name in ("head.head.weight", "time_embedding.0.weight", "blocks.0.modulation"):
        assert torch.equal(after[name], before[name].half().float())
    name = "blocks.0.ffn.0.weight"
    values = torch.linalg.svdvals(after[name] - before[name].float())
    assert values[2] < 0.05 * values[0]
    assert oneiro("inspect", out)["cameras"] == ["left", "right"]
    assert [path.stem for path in (out / "videos").iterdir()] == ["episode-8"]


@pytest.mark.slow
@pytest.mark.parametrize(("reach", "new"), [(0.5, False), (90.0, True)])
def test_a_bundle_keeps_its_action_layers_only_for_a_robot_like_its_own(
    oneiro, bundle, tmp_path, reach, new
):
    action = replace(LIBERO.action, low=(-reach,) * 6 + (-1.0,), high=(reach,) * 6 + (1.0,))
    data, out = wide_dots(tmp_path / "data", action), tmp_path / "world"
    flags = "--init", bundle, "--out", out, "--cameras", "left", "--videos", 0
    found = oneiro("fit", "world", data, *flags, *BRIEFLY)
    assert (found["new_actions"], found["settings"]["dynamics_fit"]["rate"]) == (new, 1e-5)
    name = "action_mlp1.0.weight"
    assert ((dynamics(out)[name] - load_file(bundle / DIT_FILE)[name]).abs().max() > 0.01) == new
    scaling = json.loads((out / "world.json").read_text())["spec"]["action"]["high"]
    assert scaling == list((action if new else LIBERO.action).high)


@pytest.mark.slow
def test_a_bundles_actions_are_mapped_beside_adapters(oneiro, bundle, stock, tmp_path):
    fit = "fit", "world", wide_dots(tmp_path / "data"), "--out", tmp_path / "world", *BRIEFLY
    assert "knows no actions" in oneiro.refuses(*fit, "--init", stock, "--map-actions")
    assert "has the Wan VAE" in oneiro.refuses(*fit, "--init", bundle, "--train-decoder")
    flags = "--map-actions", "--adapter-rank", 2, "--recompute", True, "--videos", 0
    oneiro(*fit, "--init", bundle, "--cameras", "left", *flags)
    first = dynamics(tmp_path / "world")["action_mlp1.0.weight"]
    assert first.shape[1] == 2 * 2
    assert first.any()


@pytest.mark.slow
def test_recomputing_changes_no_weight(oneiro, dots, dot_world, tmp_path):
    oneiro("fit", "world", dots, "--out", tmp_path / "w", *TINY_WORLD, "--recompute", True)
    torch.testing.assert_close(dynamics(tmp_path / "w"), dynamics(dot_world), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("gib", "rank", "batch", "needed"),
    [(79, 64, 16, False), (79, 0, 16, False), (79, 0, 32, True), (24, 64, 16, True)],
)
def test_the_released_size_recomputes_only_where_the_card_has_no_room(gib, rank, batch, needed):
    assert needs_recompute(sized_config("released"), rank, batch, gib * 2**30) == needed


@pytest.mark.slow
def test_weight_decay_shrinks_the_dynamics_matrices_alone(oneiro, dots, tmp_path):
    sizes = {}
    for decay in (0, 10):
        out = tmp_path / str(decay)
        flags = "--weight-decay", decay, "--dynamics.width", 32, "--videos", 0
        oneiro("fit", "world", dots, "--out", out, *TINY_WORLD, *flags)
        sizes[decay] = dynamics(out)["blocks.0.self_attn.q.weight"].norm()
    assert sizes[10] < 0.95 * sizes[0]
    codecs = (load_file(tmp_path / str(decay) / "codec.safetensors") for decay in sizes)
    torch.testing.assert_close(*codecs, atol=0, rtol=0)


def test_adapters_on_bf16_blocks_get_the_gradients_that_fp32_gives():
    torch.manual_seed(0)
    exact = DiT(DynamicsConfig(width=32, heads=2, blocks=2, ffn=64), (4, 4, 4), 3)
    inputs = torch.randn(2, 4, 4, 4, 4), torch.full((2,), 500.0), torch.randn(2, 13, 3)
    gradients = []
    for dit, rounded in ((copy.deepcopy(exact).bfloat16(), True), (exact, False)):
        torch.manual_seed(1)
        with adapted(dit, dit.blocks, 4):
            with torch.autocast("cpu", torch.bfloat16, enabled=rounded):
                dit(*inputs, first=2).float().square().mean().backward()
            learning = [weight for weight in dit.parameters() if weight.requires_grad]
            gradients.append(torch.cat([weight.grad.flatten() for weight in learning]))
    assert 0 < (gradients[0] - gradients[1]).norm() < 0.05 * gradients[1].norm()


@pytest.mark.slow
def test_cached_latents_are_reused_until_their_episodes_change(
    oneiro, dots, dot_world, tmp_path, monkeypatch
):
    encoded, encode = [], latent_cache.encode_episodes

    def counting(world, episodes):
        found = encode(world, episodes)
        encoded.extend(found["lengths"].tolist())
        return found

    def episodes_encoded(*datasets):
        encoded.clear()
        flags = "--init", dot_world, "--cache", tmp_path / "cache", "--videos", 0, *BRIEFLY
        oneiro("fit", "world", *datasets, "--out", tmp_path / "w", "--overwrite", *flags)
        return len(encoded)

    monkeypatch.setattr(latent_cache, "encode_episodes", counting)
    own = shutil.copytree(dots, tmp_path / "own")
    more = write_dataset(tmp_path / "more", [dot_episode(n, 12) for n in range(3)])
    assert [episodes_encoded(own), episodes_encoded(own, more)] == [18, 3]
    (own / "success.csv").write_text("\n".join(f"{n},{int(n < 9)}" for n in range(20)))
    assert episodes_encoded(own, more) == 18


@pytest.mark.slow
def test_more_latents_than_fit_are_all_trained_on_in_turn(oneiro, tmp_path, monkeypatch):
    episodes = [dot_episode(n, 10, success_at=6 if n % 2 else None) for n in range(40)]
    data, reads, read = write_dataset(tmp_path / "d", episodes), [], latent_cache.Shard.read
    monkeypatch.setattr(latent_cache, "SHARD_BYTES", 1)
    monkeypatch.setattr(rotation, "HOST_ROOM", 1)
    monkeypatch.setattr(rotation, "FEWEST_PARTS", 3)
    monkeypatch.setattr(latent_cache.Shard, "read", lambda s: reads.append(s.numbers) or read(s))
    flags = *TINY_WORLD, "--dynamics-fit.steps", 40, "--videos", 0
    oneiro("fit", "world", data, "--out", tmp_path / "w", *flags)
    assert {n for numbers in reads for n in numbers} >= {n for n in range(40) if n % 10 < 8}


@given(st.lists(st.integers(1, 50), min_size=1, max_size=200), st.integers(1, 3000), st.integers(0))
def test_a_sample_fills_its_room_and_no_more(sizes, room, seed):
    chosen = rotation.sample_within(sizes, room, seed)
    held = sum(sizes[position] for position in chosen)
    assert len(set(chosen)) == len(chosen)
    assert held <= room or len(chosen) <= rotation.FEWEST_PARTS
    assert len(chosen) == len(sizes) or held + max(sizes) > room


@pytest.mark.slow
def test_two_ranks_fit_what_one_does(oneiro, dots, dot_world, tmp_path):
    flags = "fit", "world", dots, "--init", dot_world, *BRIEFLY, "--dynamics-fit.batch", 56
    oneiro(*flags, "--out", tmp_path / "one")
    done = torchrun(*flags, "--out", tmp_path / "two")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["held_out"]["failures"] == 2
    start, one, two = (
        torch.cat([t.flatten() for t in dynamics(folder).values()])
        for folder in (dot_world, tmp_path / "one", tmp_path / "two")
    )
    assert (two - one).norm() < 0.05 * (one - start).norm()


@pytest.mark.slow
def test_a_minute_gets_an_estimate_the_best_weights_and_an_outlook(
    oneiro, dots, tmp_path, monkeypatch
):
    now = [0.0]

    def step(self, loss, take=FitOptimizer.step):
        now[0] += 0.5
        take(self, loss)

    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr(FitOptimizer, "step", step)
    flags = "fit", "world", dots, "--out", tmp_path / "w", *TINY_SIZES, "--minutes", 1
    assert oneiro.call(*flags) == 0
    assert 50 < now[0] <= 60
    assert "The dynamics will take about 72 of its 20,000 steps" in oneiro.err
    assert "still falling" in oneiro.out
    found = json.loads((tmp_path / "w/world.json").read_text())["fit"]["dynamics"]
    assert found["kept_step"] == min(found["held_out_loss"], key=lambda point: point[1])[0]


def climb(schedule, setup=None, model=None):
    """Each step raises the one weight by the rate."""
    model = model or nn.Linear(1, 1, bias=False).apply(lambda m: nn.init.zeros_(m.weight))
    summary = fit("climb", model, lambda _: -model.weight.sum(), schedule, SILENT, setup or Setup())
    return model.weight.item(), summary


def test_a_fit_ends_with_the_weights_that_did_best_when_held_out():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    setup = Setup(held_out_loss=lambda: abs(model.weight.item() - 0.3))
    weight, summary = climb(Schedule(100, 0.01), setup, model)
    assert (weight, len(summary.curve)) == (pytest.approx(0.3, abs=0.02), 10)
    assert climb(Schedule(100, 0.01))[0] > 0.65


def test_the_average_trails_the_weights_by_its_horizon(monkeypatch):
    monkeypatch.setattr(fit_loop, "DECAY_SHARE", 1e-9)
    last, averaged = (climb(Schedule(400, 0.01, ema=ema))[0] for ema in (0, 0.9))
    assert last - averaged == pytest.approx(9 * 0.01, rel=1 / UPDATES_PER_HORIZON)


def test_bf16_weights_keep_updates_that_rounding_would_lose():
    def after_steps(model, step):
        for _ in range(300):
            step(-model.weight.float().sum())
        return model.weight.item()

    ours, plain = (nn.Linear(1, 1, bias=False, dtype=torch.bfloat16) for _ in range(2))
    for model in (ours, plain):
        nn.init.ones_(model.weight)
    optimizer, adam = FitOptimizer(ours, muon=False), torch.optim.Adam(plain.parameters(), 5e-4)
    optimizer.learning_rate.fill_(5e-4)
    assert after_steps(ours, optimizer.step) == pytest.approx(1.15, abs=0.02)
    assert after_steps(plain, lambda loss: (loss.backward(), adam.step(), adam.zero_grad())) == 1


def test_calibration_recovers_the_true_odds_and_refuses_too_few_outcomes():
    random = torch.Generator().manual_seed(0)
    scores = 4 * torch.randn(20_000, generator=random)
    outcomes = torch.rand(20_000, generator=random) < torch.sigmoid(0.5 * scores - 1)
    assert platt_scaling(scores, outcomes) == pytest.approx((0.5, -1), abs=0.05)
    assert platt_scaling(scores[:15], outcomes[:15]) is None
    assert platt_scaling(-scores, outcomes) is None


@pytest.mark.slow
@pytest.mark.parametrize(("asked", "offered"), [(True, True), (True, False), (False, True)])
def test_a_cpu_fits_in_bf16_only_if_asked_and_able(oneiro, tmp_path, monkeypatch, asked, offered):
    seen, forward = set(), DiT.forward

    def watched(self, *inputs, **named):
        if torch.is_grad_enabled():
            seen.add(torch.is_autocast_enabled("cpu"))
        return forward(self, *inputs, **named)

    monkeypatch.setattr(device, "cpu_has_bf16", lambda: offered)
    monkeypatch.setattr(DiT, "forward", watched)
    flags = (
        *TINY_WORLD,
        *BRIEFLY,
        "--codec-fit.steps",
        2,
        "--device",
        "cpu",
        *["--cpu-bf16"] * asked,
    )
    oneiro("fit", "world", wide_dots(tmp_path / "dots"), "--out", tmp_path / "world", *flags)
    assert seen == {asked and offered}
    assert device.fast_dtype(torch.device("cpu")) == torch.float32
