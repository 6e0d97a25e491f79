"""What `fit world` costs: speed at the released size, bf16 against fp32, and memory against data.

python benchmarks/fitting.py speed --ranks 64 0
python benchmarks/fitting.py optimiser EPISODES
python benchmarks/fitting.py memory FEW_EPISODES MANY_EPISODES
"""

from __future__ import annotations

import copy
import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch
import tyro
from torch.utils.flop_counter import FlopCounterMode

from oneiro.algorithms.fitting.dynamics import dynamics_loss
from oneiro.algorithms.fitting.encoding import encode_episodes
from oneiro.algorithms.fitting.latents import LatentStore
from oneiro.algorithms.fitting.settings import WorldFitSettings
from oneiro.backend.device import describe_device, fast_dtype, pick_device
from oneiro.backend.inputs import TEXT_FEATURES
from oneiro.core.monitor import SILENT
from oneiro.data.corpus import Corpus
from oneiro.nn.lora import adapted
from oneiro.training.fit_loop import Schedule, Setup, fit
from oneiro.training.optimizers import FitOptimizer
from oneiro.training.ranks import Ranks
from oneiro.workflows.bench.inputs import random_world
from oneiro.workflows.bench.settings import Size, sized_config
from oneiro.workflows.demo import STARTER
from oneiro.world_model.video.flow import flow_loss
from oneiro.world_model.video.loading import load_world
from oneiro.world_model.video.model import World

H100_BF16_FLOPS = 700e12
WARM_UP_STEPS, RANDOM_FRAMES, POINTS = 3, 64, 5


def speed(
    size: Size = "released",
    ranks: tuple[int, ...] = (64, 0),
    batch: int = 16,
    recompute: bool = True,
    steps: int = 20,
    device: str = "auto",
) -> None:
    """Steps of the dynamics with adapters of each rank. Recomputing does not count as work."""
    where = pick_device(device)
    world = random_world(sized_config(size), where, fast_dtype(where))
    store, how, dynamics = _random_latents(world), WorldFitSettings(), world.dynamics
    print(f"{describe_device(where)}, random weights, batch {batch}, recompute {recompute}")
    for rank in ranks:
        dynamics.requires_grad_(True)
        with adapted(dynamics, dynamics.blocks, rank) if rank else nullcontext():
            dynamics.blocks.recompute = False
            with FlopCounterMode(display=False) as counter:
                dynamics_loss(world, store, how, Ranks(where), 1)(torch.zeros(())).backward()
            dynamics.blocks.recompute = recompute
            if where.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
            loss = dynamics_loss(world, store, how, Ranks(where), batch)
            for count in (WARM_UP_STEPS, steps):
                schedule = Schedule(count, learning_rate=1e-5, muon=False)
                done = fit("dynamics", dynamics, loss, schedule, SILENT, Setup(graphed=False))
        flops = counter.get_total_flops() * batch * done.steps / done.seconds
        peak = torch.cuda.max_memory_allocated() / 2**30 if where.type == "cuda" else float("nan")
        print(
            f"rank {rank}: {done.seconds / done.steps:.3f} s a step, {flops / 1e12:.1f} TFLOP/s "
            f"({flops / H100_BF16_FLOPS:.0%} of an H100's 700), {peak:.1f} GiB",
            flush=True,
        )


def _random_latents(world: World) -> LatentStore:
    config = world.config
    episode = {
        "latents": torch.randn(2 * RANDOM_FRAMES, *config.latent_shape),
        "actions": torch.rand(RANDOM_FRAMES, config.spec.action.size) - 0.5,
        "success": torch.zeros(RANDOM_FRAMES, dtype=torch.bool),
        "lengths": torch.tensor([RANDOM_FRAMES]),
        "text": torch.zeros(1, TEXT_FEATURES),
        "first_frames": torch.zeros(1),
    }
    return LatentStore(world, [episode])


def optimiser(
    episodes: Path, /, steps: int = 500, rate: float = 2e-5, batch: int = 32, device: str = "auto"
) -> None:
    """The starter's architecture from one random start, on the same batches, computing in bf16."""
    where = pick_device(device)
    starter = load_world(STARTER / "world", where, torch.float32)
    corpus = Corpus([episodes], starter.config.spec.cameras)
    store = LatentStore(starter, [encode_episodes(starter, corpus.stream(range(len(corpus))))])
    torch.manual_seed(0)
    first = World.untrained(starter.config).dynamics.to(where).bfloat16()

    for name in ("fp32", "bf16 with remainders", "plain bf16"):
        dynamics = copy.deepcopy(first).to(torch.float32 if name == "fp32" else torch.bfloat16)
        ours, losses = FitOptimizer(dynamics, muon=False), []
        ours.learning_rate.fill_(rate)
        if name == "plain bf16":  # AdamW moves the weights themselves, and the remainders stay 0.
            ours.adam.param_groups[0]["params"] = list(dynamics.parameters())
        torch.manual_seed(1)
        for _ in range(steps):
            windows, pure = store.draw(batch), torch.ones(batch, device=where)
            given = windows.latents, starter.scale_actions(windows.actions)
            with torch.autocast(where.type, torch.bfloat16):
                loss = flow_loss(dynamics, *given, torch.randn_like(given[0]), pure, 0 * pure, None)
            ours.step(loss.mean())
            losses.append(loss.mean().detach().float())
        curve = torch.stack(losses).view(POINTS, -1).mean(dim=1).tolist()
        print(f"| {name} | {' | '.join(f'{loss:.4g}' for loss in curve)} |", flush=True)


def memory(few: Path, many: Path, /, steps: int = 200) -> None:
    """The peak resident memory of each command, in one process on the CPU."""
    stages = [f"--{part}-fit.steps={steps}" for part in ("codec", "dynamics", "head")]
    fitting = "fit", "world", "--recipe", "tabletop", "--device", "cpu", *stages
    for name, words in {"fit world": fitting, "keyframes": ("keyframes",)}.items():
        peaks = [_peak_mib(*words, str(dataset)) for dataset in (few, many)]
        print(f"{name}: {peaks[0]:.0f} MiB, then {peaks[1]:.0f}: {peaks[1] / peaks[0]:.2f} times")


def _peak_mib(*words: str) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        line = sys.executable, "-m", "oneiro", *words, "--workers", "1", "--out", f"{scratch}/out"
        _, status, usage = os.wait4(subprocess.Popen(line, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return usage.ru_maxrss / 1024


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"speed": speed, "optimiser": optimiser, "memory": memory})
