"""The demo's training on two cores, of which another program keeps one busy.

    python benchmarks/shared_cpu.py [--iterations 120] [--repeats 3] [--idle]

It compares the default threads with one thread, and with the spinning that is GNU OpenMP's own
default. Needs Linux.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import oneiro

STARTER = Path(oneiro.__file__).parent / "starter"
THREADS = {
    "default": {},
    "one thread": {"OMP_NUM_THREADS": "1"},
    "spinning": {"GOMP_SPINCOUNT": "300000"},
}


def train(changes: dict[str, str], iterations: int) -> tuple[float, float]:
    """Seconds by the clock, and of CPU time."""
    unset = ("OMP_", "GOMP_", "MKL_")
    environ = {key: value for key, value in os.environ.items() if not key.startswith(unset)}
    with tempfile.TemporaryDirectory() as scratch:
        line = [
            sys.executable, "-m", "oneiro", "train", "--recipe", "demo", "--device", "cpu",
            "--world", STARTER / "world", "--policy", STARTER / "baseline",
            "--iterations", str(iterations), "--out", Path(scratch) / "run",
        ]  # fmt: skip
        began, used = time.monotonic(), sum(os.times()[2:4])
        subprocess.run(line, env=environ | changes, check=True, stdout=subprocess.DEVNULL)
        return time.monotonic() - began, sum(os.times()[2:4]) - used


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=120)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--idle", action="store_true", help="keep no core busy")
    args = parser.parse_args()
    os.sched_setaffinity(0, cores := sorted(os.sched_getaffinity(0))[:2])
    rival = subprocess.Popen([sys.executable, "-c", "" if args.idle else "while True: pass"])
    os.sched_setaffinity(rival.pid, cores[:1])
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in THREADS}
    try:
        for name in [*THREADS] * args.repeats:
            times[name].append(train(THREADS[name], args.iterations))
    finally:
        rival.kill()
    for name, runs in times.items():
        seconds, cpu_seconds = (round(median(part), 1) for part in zip(*runs, strict=True))
        print(json.dumps({"threads": name, "seconds": seconds, "cpu_seconds": cpu_seconds}))


if __name__ == "__main__":
    main()
