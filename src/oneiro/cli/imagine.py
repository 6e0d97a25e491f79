"""`oneiro imagine`"""

from __future__ import annotations

import io
import json
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from tyro.conf import FlagCreatePairsOff, Positional

from oneiro.api.options import OnDevice, Writing
from oneiro.core.errors import OneiroError, require_range, require_seed
from oneiro.core.files import format_stamp, write_bytes
from oneiro.core.hub import local_folder
from oneiro.runs.resume import check_output_file
from oneiro.world_model.video.config import MAX_SAMPLING_STEPS, require_one_way


@dataclass(frozen=True, kw_only=True)
class Args(Writing, OnDevice):
    world: Positional[Path]
    """The world model's folder or Hugging Face id."""
    start: Path
    """A folder of initial states, CodeWorld-Safe's keyframes, one of WoVR's .npy start files, a
    dataset, or a picture with the views from top to bottom."""
    actions: Path
    """A .npy file of T x D actions, at the robot's rate. All are played, even after a success."""
    out: Path
    """A .npz file for `frames` and `success`, or a .mp4 file for a video."""
    index: int = 0
    """Which initial state to begin from, or which episode's first frame."""
    instruction: str | None = None
    """The task that the reward model scores; by default the initial state's own, or the world
    model's only one."""
    seed: int = 0
    """Chooses the world model's noise."""
    sampling_steps: int | None = None
    """Denoising steps for each chunk; by default the world model's own. Fewer are faster."""
    fp8: FlagCreatePairsOff[bool] = False
    """Round the dynamics' matrix products to fp8: faster for a large world model, and less
    exact."""
    reference: FlagCreatePairsOff[bool] = False
    """Compute exactly as WoVR's environment does, or CodeWorld-Safe's, with all its quirks."""

    def __post_init__(self) -> None:
        require_seed(self, "seed")
        require_range(self, "sampling_steps", low=1, high=MAX_SAMPLING_STEPS)
        require_one_way(self.reference, self.fp8)


ESSENTIAL = "index", "instruction", "seed", "overwrite", "device"


def run(args: Args) -> dict[str, Any]:
    from oneiro.backend.device import fast_dtype, pick_device
    from oneiro.data.media import encode_video, require_video_support, stack_views
    from oneiro.data.timing import frame_actions
    from oneiro.integrations.initial_states import read_actions, read_start
    from oneiro.rollout.imagined import replay_actions
    from oneiro.world_model.video.imagination import Imagination, require_reference_world
    from oneiro.world_model.video.loading import load_world, read_world_config
    from oneiro.world_model.video.tuned.linear import require_fp8

    suffix = args.out.suffix.casefold()
    if suffix not in (".npz", ".mp4"):
        raise OneiroError(f"--out {args.out} must end in .npz or .mp4.")
    if suffix == ".mp4":
        require_video_support("give an --out that ends in .npz")
    check_output_file(args.out, args.overwrite)
    folder, device = local_folder(args.world), pick_device(args.device)
    config = read_world_config(folder)
    if args.reference:
        require_reference_world(config, args.world)
    if args.fp8:
        require_fp8(config.dynamics, device)
    spec = config.spec
    actions = frame_actions(read_actions(args.actions, spec), spec.frame_stride, spec.action)
    start = read_start(args.start, args.index, config.spec, args.reference)
    only_task = config.instructions[0] if len(config.instructions) == 1 else ""
    instruction = args.instruction or start.instructions[0] or only_task
    if not instruction and config.head.model.reads_instructions:
        raise OneiroError(f"Pass --instruction. The world knows: {list(config.instructions)}.")
    config.head.model.require_instructions(config, [instruction], str(args.start))

    world = load_world(folder, device, fast_dtype(device), args.sampling_steps)
    imagination = Imagination(world.without_costs(), reference=args.reference, fp8=args.fp8)
    start = replace(start, instructions=(instruction,))
    (played,) = replay_actions(imagination, start, [actions], args.seed)
    frames, success = stack_views(played.frames), played.success
    content = (
        _npz(frames, success) if suffix == ".npz" else encode_video(frames, spec.frame_rate, "mp4")
    )
    write_bytes(args.out, content, recorded=False)
    return {"out": str(args.out), "frames": len(frames), "imagined_success": float(success.max())}


def _npz(frames: np.ndarray, success: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, frames=frames, success=success)
    with zipfile.ZipFile(buffer, "a") as archive:  # As a comment, the version is no third array.
        archive.comment = json.dumps(format_stamp("imagined")).encode()
    return buffer.getvalue()


def summarise(result: dict[str, Any]) -> str:
    return (
        "Wrote {frames} imagined frames to {out}. "
        "The highest imagined probability of success is {imagined_success:.2f}."
    ).format(**result)
