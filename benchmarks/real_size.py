"""Peak memory over all processes, on a dataset of a real robot's size.

    python benchmarks/real_size.py --out runs/real-size [--episodes 50 500] [--workers 2 16]

Episodes last 10 s, with two 480 x 640 cameras at 30 fps. A few videos are encoded, in H.264 with
LeRobot's keyframe spacing, and hard links repeat them. `--workers 16` is what a machine with 16
cores chooses. Needs Linux, and for `latent` the image encoder.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import product
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from oneiro.data import layout

HEIGHT, WIDTH, FPS, STEPS, VIDEOS = 480, 640, 30, 300, 3
CAMERAS = ("observation.images.front", "observation.images.wrist")
JOINTS = [f"{name}.pos" for name in ("pan", "lift", "elbow", "flex", "roll", "gripper")]
TASK = "push the block"
SAMPLE_SECONDS = 0.2
COMMANDS = {
    "inspect": "inspect {data}",
    # It plans the run, and stops where it asks a person for rollouts.
    "improve": "improve {recipe} --out {out}",
    # The residual method's first work on given episodes. It is stopped after --seconds.
    "latent": "fit world {data} --kind latent --actions" + " absolute" * 6 + " --out {out}",
    "video": "fit world {data} --minutes 1 --out {out}",
}


def write_video(path: Path, seed: int) -> None:
    """A block that crosses a shaded table."""
    random = np.random.default_rng(seed)
    shade = np.linspace(60, 200, HEIGHT)[:, None, None] * random.uniform(0.6, 1, 3)
    table = np.broadcast_to(shade.astype(np.uint8), (HEIGHT, WIDTH, 3))
    with av.open(str(path), "w", format="mp4") as container:
        stream = container.add_stream("libx264", FPS, {"g": "2", "preset": "ultrafast"})
        stream.height, stream.width, stream.pix_fmt = HEIGHT, WIDTH, "yuv420p"
        for top, left in np.linspace(*random.integers(0, 400, (2, 2)), STEPS).astype(int):
            frame = table.copy()
            frame[top : top + 60, left : left + 60] = 220, 40, 30
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def write_dataset(root: Path, episodes: int, videos: list[Path]) -> None:
    """LeRobot v3.0. Every other episode succeeds, and the joints follow their targets."""
    steps, tables, listed = np.arange(STEPS), [], []
    for number in range(episodes):
        speeds = np.random.default_rng(number).normal(0, 0.02, (STEPS + 1, len(JOINTS))).cumsum(0)
        poses = (speeds.cumsum(0) + np.random.default_rng(number).uniform(-20, 20)).astype("f4")
        columns = {
            layout.STATE: list(poses[:-1]),
            layout.ACTION: list(poses[1:]),
            layout.SUCCESS: (steps >= STEPS - FPS) & (number % 2 == 0),
            "timestamp": (steps / FPS).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full(STEPS, number),
            "index": number * STEPS + steps,
            "task_index": np.zeros(STEPS, int),
        }
        tables.append(pa.table(columns))
        row = {"episode_index": number, "tasks": [TASK], "length": STEPS}
        row |= {"dataset_from_index": number * STEPS, "dataset_to_index": (number + 1) * STEPS}
        row |= {"data/chunk_index": 0, "data/file_index": 0}
        for view, key in enumerate(CAMERAS):
            place = dict(zip(("chunk_index", "file_index"), divmod(number, 1000), strict=True))
            path = _ready(root / layout.VIDEO_PATH.format(video_key=key, **place))
            path.hardlink_to(videos[(number + view) % len(videos)])
            clip = place | {"from_timestamp": 0.0, "to_timestamp": STEPS / FPS}
            row |= {f"videos/{key}/{name}": value for name, value in clip.items()}
        listed.append(row)
    first = {"chunk_index": 0, "file_index": 0}
    for name, table in (
        (layout.DATA_PATH.format(**first), pa.concat_tables(tables)),
        (layout.EPISODES_PATH.format(**first), pa.Table.from_pylist(listed)),
        (layout.TASKS, pa.table({"task_index": [0], "task": [TASK]})),
    ):
        pq.write_table(table, _ready(root / name), row_group_size=STEPS)
    camera = {"dtype": "video", "shape": [HEIGHT, WIDTH, 3], "names": None}
    joints = {"dtype": "float32", "shape": [len(JOINTS)], "names": JOINTS}
    features = dict.fromkeys(CAMERAS, camera) | {layout.STATE: joints, layout.ACTION: joints}
    features[layout.SUCCESS] = {"dtype": "bool", "shape": [1], "names": None}
    info = {
        "codebase_version": "v3.0", "robot_type": "so101_follower", "fps": FPS, "chunks_size": 1000,
        "total_episodes": episodes, "total_frames": episodes * STEPS, "total_tasks": 1,
        "data_path": layout.DATA_PATH, "video_path": layout.VIDEO_PATH, "features": features,
    }  # fmt: skip
    (root / layout.INFO).write_text(json.dumps(info))


def write_recipe(path: Path, data: Path) -> None:
    """With an untrained policy for that robot."""
    from oneiro.data.dataset import Dataset
    from oneiro.policies.config import MiniSize, PolicyConfig
    from oneiro.policies.mini import MiniPolicy

    policy = path.with_suffix(".policy")
    MiniPolicy(PolicyConfig("mini", Dataset(data).spec, MiniSize(chunk=48))).save(policy)
    names = json.dumps(str(policy)), json.dumps([str(data)])
    path.write_text(
        'method = "finetune"\nbudget = 500\npolicy = {}\ndatasets = {}\n'.format(*names)
    )


def _ready(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def resident_bytes(pid: int) -> list[int]:
    """Of a process and each of its descendants. A library that they share counts in each."""
    with suppress(OSError):
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        children = [int(child) for path in lists for child in path.read_text().split()]
        below = [size for child in children for size in resident_bytes(child)]
        return [pages * os.sysconf("SC_PAGE_SIZE"), *below]
    return []


def watch(words: list[str], seconds: float) -> dict[str, object]:
    """Runs a command to its end, or for so many `seconds`."""
    began, peak, line = time.monotonic(), [0], [sys.executable, "-m", "oneiro", *words]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and time.monotonic() < began + seconds:
            peak = max(peak, resident_bytes(process.pid), key=sum)
            time.sleep(SAMPLE_SECONDS)
        status = process.poll()
        process.kill()  # Its workers follow it.
    return {
        "peak_gib": round(sum(peak) / 2**30, 2),
        "main_gib": round(peak[0] / 2**30, 2),
        "processes": len(peak),
        "seconds": round(time.monotonic() - began),
        "status": "stopped" if status is None else status,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the datasets are kept here")
    parser.add_argument("--episodes", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 16])
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--seconds", type=float, default=300, help="the most for one command")
    args = parser.parse_args()
    out = args.out.resolve()
    videos = [_ready(out / f"video-{number}.mp4") for number in range(VIDEOS)]
    for number, path in enumerate(videos):
        if not path.exists():
            write_video(path, number)
    for name, workers, episodes in product(args.commands, args.workers, args.episodes):
        data, recipe = out / f"episodes-{episodes}", out / f"episodes-{episodes}.toml"
        if not recipe.exists():
            write_dataset(data, episodes, videos)
            write_recipe(recipe, data)
        with tempfile.TemporaryDirectory(dir=out) as scratch:
            places = {"data": data, "recipe": recipe, "out": f"{scratch}/out"}
            words = [word.format(**places) for word in COMMANDS[name].split()]
            result = watch([*words, "--workers", str(workers)], args.seconds)
        case = {"command": name, "episodes": episodes, "workers": workers}
        print(json.dumps(case | result), flush=True)


if __name__ == "__main__":
    main()
