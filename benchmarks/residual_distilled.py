"""How much of a residual's measured gain its distilled checkpoint keeps.

python benchmarks/residual_distilled.py RUN --out runs/distilled

RUN is a promoted run of `oneiro improve`. The base, the residual and the distilled policy play the
same fresh scenes. Run it again with the same --out to continue.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
from scipy.stats import bootstrap

import oneiro


def share_kept(base: np.ndarray, residual: np.ndarray, distilled: np.ndarray) -> float:
    """From each scene's outcome under the three policies."""
    return float((distilled.mean() - base.mean()) / (residual.mean() - base.mean()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--env", default="tabletop")
    parser.add_argument("--episodes", type=int, default=500)
    parser.add_argument("--seed", type=int, default=7_000_000, help="chooses the scenes")
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    usual = {"workers": args.workers, "resume": True}
    fitted = oneiro.fit_policy(teacher=args.run, out=args.out / "policy", **usual)
    print(f"{fitted.frames} frames; {fitted.steps} steps in {fitted.seconds:.0f} s")
    policies = {"base": fitted.base, "residual": fitted.teacher, "distilled": fitted.policy}
    scenes = {"episodes": args.episodes, "seed": args.seed, "videos": 0, "violation_videos": 0}
    outcomes = []
    for name, policy in policies.items():
        result = oneiro.evaluate(args.env, policy=policy, out=args.out / name, **scenes, **usual)
        print(f"{name}: measured success {result.success:.1%}, unsafe {result.unsafe:.1%}")
        outcomes.append(np.array(result.outcomes))
    resampled = bootstrap(outcomes, share_kept, paired=True, method="percentile", rng=0)
    low, high = resampled.confidence_interval
    print(f"Kept {share_kept(*outcomes):.0%} of the gain (95 % interval {low:.0%} to {high:.0%}).")


if __name__ == "__main__":
    main()
