"""Opens and samples a keyframe store of CodeWorld-Safe's real size, whose pictures are holes.

python benchmarks/keyframe_store.py --draws 200 --groups 60
"""

from __future__ import annotations

import io
import math
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import tyro

from oneiro.core.libero import LIBERO_ENV
from oneiro.integrations.initial_states import open_starts

KEYFRAMES, EPISODES, CELLS, PART_BYTES = 47_658, 8_867, 40, 4 * 2**30
PICTURE = (512, 256, 3)


def write_sparse_parts(path: Path, shape: tuple[int, ...]) -> None:
    header = io.BytesIO()
    description = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, description)
    size = header.tell() + math.prod(shape)
    for number, begin in enumerate(range(0, size, PART_BYTES)):
        with path.with_name(f"{path.name}.part_{number:02d}").open("wb") as file:
            file.write(b"" if number else header.getvalue())
            file.truncate(min(PART_BYTES, size - begin))


def write_store(folder: Path) -> None:
    random = np.random.default_rng(0)
    episodes = np.arange(KEYFRAMES) * EPISODES // KEYFRAMES
    cells = episodes % CELLS
    np.savez_compressed(
        folder / "meta.npz",
        mem_actions=random.random((KEYFRAMES, 4, 7), np.float32),
        states=random.random((KEYFRAMES, 8), np.float32),
        uid=[f"rollouts/obstacle_avoidance_human/episode_{n:06d}" for n in episodes],
        tcell=[f"obstacle_avoidance_human_L0_t{n}" for n in cells],
        instruction=[f"{'pick it up and ' * 6}put it on plate {n}" for n in cells],
        task_id=cells % 15,
        t0=8 * random.integers(1, 64, KEYFRAMES),
        kind=random.integers(4, size=KEYFRAMES),
    )
    write_sparse_parts(folder / "anchor.npy", (KEYFRAMES, *PICTURE))
    write_sparse_parts(folder / "memory.npy", (KEYFRAMES, 4, *PICTURE))


def main(draws: int = 200, groups: int = 60, parent: Path | None = None) -> None:
    """A draw is one iteration's starts. `parent` must be on a file system with sparse files."""
    with tempfile.TemporaryDirectory(dir=parent) as name:
        folder = Path(name)
        writer = multiprocessing.Process(target=write_store, args=(folder,))
        writer.start()  # Apart, so that its memory is not counted.
        writer.join()
        size = sum(path.stat().st_size for path in folder.iterdir())
        began = time.perf_counter()
        pool = open_starts(folder, LIBERO_ENV, "The world")
        opened = time.perf_counter()
        read = sum(pool.draw(groups, 1.0, seed).frames.nbytes for seed in range(draws))
        seconds = time.perf_counter() - opened
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10  # Linux counts KiB.
    print(
        f"{len(pool.keyframes):,} keyframes, {size / 1e9:.1f} GB, opened in {opened - began:.2f} s"
    )
    print(f"{draws} draws of {groups} read {read / 1e9:.1f} GB, {seconds / draws:.3f} s each")
    print(f"The process peaked at {peak:.0f} MiB")


if __name__ == "__main__":
    tyro.cli(main)
