"""Improve a policy step by step from Python: collect, fit, audit, train, evaluate and export.

python examples/whole_loop.py ENV POLICY

`oneiro.improve(env=ENV, policy=POLICY, out=...)` does the same in rounds, in one call.
"""

import argparse
from pathlib import Path

import oneiro

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("env", help="a real environment, such as tabletop")
parser.add_argument("policy", help="the policy to improve")
parser.add_argument("--out", type=Path, default=Path("runs/loop"))
parser.add_argument("--episodes", type=int, default=200, help="to learn from, and to evaluate on")
parser.add_argument("--steps", type=int, default=600, help="optimiser steps of each fit")
parser.add_argument("--encoder", default="facebook/dinov2-small")
parser.add_argument("--workers", type=int)
args = parser.parse_args()
out = args.out
# With `resume`, running the script again continues where it stopped.
common = {"workers": args.workers, "resume": True}

recorded = oneiro.collect(
    args.env,
    policy=args.policy,
    out=out / "episodes",
    episodes=args.episodes,
    noise=0.2,
    vary_noise=True,
    observe="calls",
    **common,
)
print(f"Recorded {recorded.episodes} episodes, of which {recorded.successes} succeeded.")

fitted = oneiro.fit_world(
    recorded.dataset,
    out=out / "world",
    kind="latent",
    policy=args.policy,
    encoder=args.encoder,
    steps=args.steps,
    **common,
)
audit = oneiro.audit(fitted.world)
if audit.failed:
    raise SystemExit(f"The world model failed its audit. {' '.join(audit.reasons)}")

trained = oneiro.train(world=fitted.world, out=out / "run", iterations=args.steps, **common)

# Only real episodes can show that the new policy is better.
measured = oneiro.evaluate(
    args.env,
    policy=trained.policy,
    baseline=args.policy,
    out=out / "evaluation",
    episodes=args.episodes,
    **common,
)
print(f"Measured success: {measured.success:.0%}. The verdict is: {measured.verdict}.")
if measured.verdict == "better":
    exported = oneiro.export(trained.run, out=out / "policy", overwrite=True)
    print(f"The improved policy is in {exported.policy}.")
