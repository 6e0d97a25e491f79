"""Trains the light codec that `bench world --size released` times, on 256 x 256 frames.

python benchmarks/light_codec.py --steps 2500 --batch 4
"""

from __future__ import annotations

import numpy as np
import torch
import tyro

from oneiro.algorithms.fitting.distill import student_config
from oneiro.algorithms.fitting.settings import DistillSettings
from oneiro.api.terminal import Terminal
from oneiro.backend.device import describe_device, pick_device
from oneiro.core.interfaces import Scene
from oneiro.data.episode import Episode
from oneiro.envs.tabletop.camera import RayCamera
from oneiro.envs.tabletop.physics import load_model
from oneiro.envs.tabletop.simulator import Tabletop
from oneiro.training.fit_loop import Schedule, fit
from oneiro.workflows.bench.settings import sized_config
from oneiro.world_model.video.codecs.clips import ClipPool
from oneiro.world_model.video.codecs.light import LightCodec

SEED, FRAMES = 940_000, 33


def record(scene: int, cameras: list[RayCamera]) -> Episode:
    table = Tabletop()
    instruction, frames = table.reset(Scene(SEED, scene)), []
    for action in (actions := table.expert_actions(FRAMES)):
        frames.append([camera.render(table.physics.data) for camera in cameras])
        table.step(action)
    unused = np.zeros((FRAMES, 0))
    return Episode(instruction, np.array(frames), unused, actions, unused, unused)


def psnr(pictures: torch.Tensor, truth: torch.Tensor) -> float:
    return float(10 * torch.log10(255**2 / (pictures.float() - truth.float()).square().mean()))


def main(steps: int = 2500, batch: int = 4, scenes: int = 60, held_out: int = 10) -> None:
    """Both of `tabletop`'s cameras watch the expert. The score is on other scenes."""
    device, settings = pick_device(), DistillSettings()
    config = student_config(sized_config("released"), settings)
    size, names = (config.spec.height, config.spec.width), ("front", "wrist")
    cameras = [RayCamera(load_model(), name, *size) for name in names]
    torch.manual_seed(0)
    codec = LightCodec(config.codec.light, config.spec.height, config.spec.width).to(device)
    pool = ClipPool([record(scene, cameras) for scene in range(scenes)], device)
    schedule = Schedule(steps, settings.codec_fit.rate)
    summary = fit("codec", codec, codec.loss(pool, batch), schedule, Terminal())
    print(f"{summary.steps} steps in {summary.seconds:.0f} s on {describe_device(device)}")

    fresh = np.stack([record(scenes + scene, cameras).frames for scene in range(held_out)])
    for name, clips in zip(names, torch.as_tensor(fresh, device=device).unbind(2), strict=True):
        with torch.no_grad():
            decoded = torch.cat([codec.decode(codec.encode(c), FRAMES) for c in clips.split(1)])
        mean = clips.float().mean(dim=(0, 1))
        print(f"{name}: {psnr(decoded, clips):.1f} dB; the mean frame gets {psnr(mean, clips):.1f}")


if __name__ == "__main__":
    tyro.cli(main)
