"""The time that a residual adds to one call of its base policy.

python benchmarks/residual_latency.py RUN/policy
"""

from __future__ import annotations

import argparse
import time

import numpy as np

from oneiro.backend.device import describe_device, pick_device
from oneiro.core.interfaces import Observation
from oneiro.policies.frozen import open_frozen
from oneiro.policies.residual.policy import ResidualPolicy

WARM_UP, CALLS = 20, 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("policy")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    policy = open_frozen(args.policy).load(args.device)
    assert isinstance(policy, ResidualPolicy)
    spec, generator = policy.spec, np.random.default_rng(0)
    proposal = np.tile(spec.action.center, (1, policy.chunk, 1))
    for size in dict.fromkeys([(spec.height, spec.width), (480, 640)]):
        seconds = []
        for _ in range(WARM_UP + CALLS):
            frames = generator.integers(256, size=(1, len(spec.cameras), *size, 3), dtype=np.uint8)
            state = np.zeros((1, len(spec.state)), np.float32)
            began = time.perf_counter()
            policy.correct(Observation(np.arange(1), frames, state, ("",)), proposal)
            seconds.append(time.perf_counter() - began)
        median, slow = 1000 * np.percentile(seconds[WARM_UP:], [50, 99])
        print(
            f"{len(spec.cameras)} cameras of {size[0]} x {size[1]} on "
            f"{describe_device(pick_device(args.device))}: {median:.2f} ms, and {slow:.2f} at the "
            "99th percentile."
        )


if __name__ == "__main__":
    main()
