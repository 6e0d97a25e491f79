"""`oneiro bench world`"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from oneiro.api.options import OnDevice, settings_in
from oneiro.api.terminal import Terminal
from oneiro.workflows.bench.settings import BenchSettings


@dataclass(frozen=True, kw_only=True)
class Args(OnDevice, BenchSettings):
    pass


ESSENTIAL = "size", "bundle", "world", "rows", "paths", "device"


def run(args: Args) -> dict[str, Any]:
    from oneiro.backend.device import pick_device
    from oneiro.workflows.bench.world import bench_world

    return bench_world(settings_in(args, BenchSettings), pick_device(args.device), Terminal())


def summarise(result: dict[str, Any]) -> str:
    limit = result["matrix_flop_per_second"] / 1e12
    lines = [
        "{device}, PyTorch {torch}, {precision}, {rows} rows, {cameras} view(s). ".format(**result)
        + f"A large matrix product reaches {limit:.3g} TFLOP/s."
    ]
    for name, path in result["paths"].items():
        phases = (f"{phase} {1000 * spent:,.1f}" for phase, spent in path["phase_seconds"].items())
        memory = f", peak {peak / 2**30:.1f} GiB" if (peak := path["peak_gpu_bytes"]) else ""
        name += " with fp8" if name == "fast" and result["fp8"] else ""
        lines += [
            "{name}: {frames_per_second:,.1f} imagined frames/s with {weights} weights, "
            "{share_of_limit:.0%} of the limit".format(name=name, **path),
            f"  ms a step: {', '.join(phases)}. Warm-up {path['warm_up_seconds']:.2f} s{memory}.",
        ]
    for name, errors in result.get("errors", {}).items():
        listed = ", ".join(f"{what} {error:.2e}" for what, error in errors.items())
        lines.append(f"Relative error of {name} against fp32: {listed}.")
    return "\n".join(lines)
