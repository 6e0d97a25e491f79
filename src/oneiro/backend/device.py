"""Choosing a device and a precision."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from oneiro.backend.cuda_checks import open_gpu, warn_of_unused_gpu, why_no_gpu
from oneiro.core.errors import OneiroError

# Not cuDNN's attention, which compiles anew for each batch size.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
LARGE_CARD = 64 * 2**30
_CPU_BF16 = ContextVar("cpu_bf16", default=False)


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cpu":
            warn_of_unused_gpu()
    kind, _, index = name.casefold().partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise OneiroError(f"--device {name} is not a device. Use auto, cpu, cuda or cuda:N.")
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise OneiroError(
            f"--device {name}: PyTorch sees no GPU. {why_no_gpu()}, or use --device cpu."
        )
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise OneiroError(
            f"--device {name}: PyTorch sees {count} GPUs, numbered from 0. Choose one of those."
        )
    device = torch.device("cuda", int(index or 0))
    open_gpu(device)
    return device


def fast_dtype(device: torch.device) -> torch.dtype:
    """bf16 on a GPU that has it. Most CPUs would only emulate it."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = _CPU_BF16.get() and cpu_has_bf16()
    return torch.bfloat16 if native else torch.float32


def cpu_has_bf16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())


@contextmanager
def cpu_bf16(allowed: bool) -> Iterator[None]:
    """In here, a CPU that has bf16 instructions counts as a device with fast bf16."""
    earlier = _CPU_BF16.set(allowed)
    try:
        yield
    finally:
        _CPU_BF16.reset(earlier)


def mixed_precision(device: torch.device) -> torch.autocast:
    enabled = fast_dtype(device) == torch.bfloat16
    # Cached weight casts would go stale inside a captured graph.
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


def card_bytes(device: torch.device) -> int | None:
    """The GPU's memory, or as much of it as PyTorch has been told to use."""
    if device.type != "cuda":
        return None
    share = torch.cuda.get_per_process_memory_fraction(device.index)
    return int(share * torch.cuda.get_device_properties(device).total_memory)


def scaled_to_card(amount: int, device: torch.device) -> int:
    """A size that suits an 80 GB card: half of it for one of 40 GB, and a quarter for 24."""
    card = card_bytes(device) or LARGE_CARD
    return amount >> min(2, max(0, math.ceil(math.log2(LARGE_CARD / card))))


def release_memory() -> None:
    """An imagination and its kernels refer to each other, so dropping one frees nothing."""
    gc.collect()
    torch.cuda.empty_cache()


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"CPU, {threads} thread{'s' if threads > 1 else ''}"


def sent_to(device: torch.device, values: np.ndarray | Tensor) -> Tensor:
    """A plain copy to a GPU would first wait for all its work, and a shared one for its turn."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
