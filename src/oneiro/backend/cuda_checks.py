"""Why this PyTorch cannot use a GPU, and what to do about it."""

from __future__ import annotations

import os
import subprocess
import sys
from functools import cache

import torch

from oneiro.core.errors import OneiroError

BUILDS = "https://pytorch.org/get-started/locally"
SECONDS_TO_LIST = 10
# PyTorch raises the second where it lacks CUDA's own library.
CUDA_ERRORS = RuntimeError, AssertionError


def open_gpu(device: torch.device) -> None:
    """Make it current, and run one kernel: PyTorch also counts GPUs that it has no kernels for."""
    try:
        torch.cuda.set_device(device)  # Graphs are captured on the current device.
        torch.ones(1, device=device).add(1).item()
    except CUDA_ERRORS as error:
        raise OneiroError(
            f"PyTorch {torch.__version__} cannot use the GPU {device}: {_first_line(error)}. "
            f"{_remedy(device)}, or pass --device cpu."
        ) from None


def why_no_gpu() -> str:
    """The cause and the remedy, where PyTorch sees none."""
    if _hidden():
        return "CUDA_VISIBLE_DEVICES hides them all. Unset it"
    if not (torch.version.cuda or torch.version.hip):
        return f"PyTorch {torch.__version__} is built without CUDA. Install a CUDA build ({BUILDS})"
    try:
        torch.cuda.init()
    except CUDA_ERRORS as error:
        said = f" ({_first_line(error)})"
    else:
        said = ""
    if not _gpus_of_driver():
        return f"CUDA did not start{said}. Check NVIDIA's driver with `nvidia-smi`"
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        said += f", with CUDA_VISIBLE_DEVICES={visible}"
    return (
        f"CUDA {torch.version.cuda} did not start{said}. Update NVIDIA's driver, or install a "
        f"PyTorch built for the CUDA version that `nvidia-smi` shows ({BUILDS})"
    )


@cache  # Once is enough.
def warn_of_unused_gpu() -> None:
    if not _hidden() and (gpus := _gpus_of_driver()):
        print(
            f"warning: This runs on the CPU, although the machine has a GPU ({gpus[0]}). "
            f"{why_no_gpu()}. To keep to the CPU, pass --device cpu.",
            file=sys.stderr,
        )


def _remedy(device: torch.device) -> str:
    try:
        name = torch.cuda.get_device_name(device)
        major, minor = torch.cuda.get_device_capability(device)
        built_for = torch.cuda.get_arch_list()
    except CUDA_ERRORS:
        return "Check NVIDIA's driver with `nvidia-smi`"
    # A kernel also runs on the later GPUs of its own generation.
    if torch.version.hip or any(f"sm_{major}{older}" in built_for for older in range(minor + 1)):
        return "See whether another program holds it, choose another with --device cuda:N"
    return (
        f"The {name} needs kernels for sm_{major}{minor}, and this build has "
        f"{', '.join(built_for)}. Install a build that has them ({BUILDS})"
    )


def _gpus_of_driver() -> list[str]:
    command = "nvidia-smi", "--query-gpu=name", "--format=csv,noheader"
    try:
        listed = subprocess.run(
            command, capture_output=True, text=True, timeout=SECONDS_TO_LIST, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return listed.stdout.strip().splitlines()


def _hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")[:200]
