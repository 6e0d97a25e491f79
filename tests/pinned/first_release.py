"""The commands that wrote `first-release.tar.xz`, and how to unpack it."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

HERE = Path(__file__).resolve().parent
ARCHIVE = HERE / "first-release.tar.xz"
ROOT_MARK = b"/STORED_ROOT"
"""Stands in the archive's JSON files for the folder that they lie in."""

DYNAMICS = (
    "--dynamics.width 8 --dynamics.blocks 1 --dynamics.ffn 8 --dynamics.heads 1 "
    "--dynamics.time-features 4 --head.width 4 --videos 0"
)
LIGHT = "--codec.light.encoder-widths 2 --codec.light.decoder-widths 2 --codec.light.channels 2"
POINTS = (
    "--codec.kind points --codec.points.count 2 --codec.points.encoder-width 4 "
    "--codec.points.decoder-width 4"
)
WAN = (
    "--codec.kind wan --codec.wan.encoder-width 1 --codec.wan.decoder-width 1 "
    "--codec.wan.channels 2 --sampler.steps 2 --dynamics.prediction velocity"
)
NO_READERS = "--no-costs --no-state"
MINI = "--size.channels 4 --size.keypoints 2 --size.hidden 8"
VLA = (
    "--vla-size.side 8 --vla-size.patch 4 --vla-size.width 4 --vla-size.vision-width 4 "
    "--vla-size.heads 1 --vla-size.depth 1 --steps 3 --batch 4"
)
BRIEF = (
    "--codec-fit.steps 3 --dynamics-fit.steps 6 --head-fit.steps 3 "
    "--codec-fit.batch 16 --dynamics-fit.batch 32 --head-fit.batch 32"
)
STUDENT = (
    "--rollouts 12 --fidelity-groups 1 --exploration 0.5 --encoder-widths 2 2 2 "
    "--decoder-widths 2 2 2"
)
GRPO = "--grpo.groups 3 --grpo.group-size 4 --eval.episodes 4 --ignore-audit"
VLA_GRPO = f"--world world {GRPO} --grpo.group-size 8 --horizon 12 --adapter-rank 1"

# Each of these was run twice: to the end as NAME, and up to a Ctrl-C as NAME-unfinished.
RESUMABLE = {
    "rollouts": "collect slider:make --policy mini --episodes 32 --noise 0.4 --frames png --seed 2",
    "points": f"fit world rollouts {POINTS} {DYNAMICS} {BRIEF} {NO_READERS}",
    "run": f"train --policy mini --world world {GRPO} --grpo.exploration 0.5 --iterations 3",
    "result": "eval slider:make --policy run/policy --baseline mini --episodes 8 --videos 1",
    "rounds": "improve rounds.toml",
    "coached": "improve coached.toml",
}
ACTING = "collect slider:make --episodes 1 --frames png --policy"
WORLDS = "world", "points", "matched", "teacher", "student"
POLICIES = "mini", "openvla_oft", "pi05"
RUNS_WITH_A_POLICY = "run", "openvla_oft-run", "pi05-run", "coached"


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    for path in folder.rglob("*.json"):
        if ROOT_MARK in (text := path.read_bytes()):
            path.write_bytes(text.replace(ROOT_MARK, bytes(folder.resolve())))
    shutil.copy(HERE / "slider.py", folder)
    return folder


def actions_in(dataset):
    (path,) = Path(dataset).glob("data/*/*.parquet")
    return pq.read_table(path)["action"].to_pylist()


def imagined_in(oneiro, world, scratch):
    """The probabilities of success, and each frame's brightness, while the square is pushed."""
    actions, out = Path(scratch, "push.npy"), Path(scratch, f"{world}.npz")
    np.save(actions, np.tile(np.float32([0.8, -0.2]), (16, 1)))
    oneiro("imagine", world, "--start", "world/starts", "--actions", actions, "--out", out)
    with np.load(out) as imagined:
        return [*imagined["success"].tolist(), *(imagined["frames"] / 255).mean((1, 2, 3)).tolist()]
