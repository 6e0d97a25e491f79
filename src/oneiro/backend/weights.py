"""Reading and writing tensors strictly, in ways that cannot run code."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from oneiro.core.errors import OneiroError
from oneiro.core.files import FORMAT_VERSION, check_stamp, refuse_placeholder, staged_file
from oneiro.core.pickled import stand_ins

ModuleT = TypeVar("ModuleT", bound=nn.Module)

# safetensors orders several metadata keys at random. With one, equal weights give equal files.
VERSION_KEY = "oneiro.format_version"
CPU = torch.device("cpu")


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with staged_file(path) as aside:
        write_safetensors(aside, plain, {VERSION_KEY: str(FORMAT_VERSION)})


def write_safetensors(
    path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None
) -> None:
    """The library leaves a file that only its owner can read, whatever the umask."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata)
    path.chmod(mode)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors are mapped, so their shapes cost no reading."""
    refuse_placeholder(path)
    try:
        with safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get(VERSION_KEY, FORMAT_VERSION)
            check_stamp({"format": "oneiro.tensors", "format_version": version}, "tensors", path)
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise OneiroError(
            f"{path} is damaged or incomplete ({error}). Copy or download it again."
        ) from None


def read_pickle(path: Path, with_arrays: bool = False) -> Any:
    """Someone else's `torch.save` file. NumPy's arrays come as the stand-ins of `core.pickled`."""
    refuse_placeholder(path)
    try:
        with torch.serialization.safe_globals(list(stand_ins()) if with_arrays else []):
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        allowed = "tensors and arrays" if with_arrays else "tensors"
        fault = f"names something other than {allowed}" if "GLOBAL" in str(error) else "is damaged"
        raise OneiroError(
            f"{path} {fault}, or is incomplete. Nothing in it was run. Download it again."
        ) from None


def read_pickled_tensors(path: Path, wrapper: str) -> dict[str, Tensor]:
    """A flat dict of tensors, or one under the key `wrapper`."""
    content = read_pickle(path)
    tensors = content.get(wrapper, content) if isinstance(content, dict) else None
    if not isinstance(tensors, dict) or not all(isinstance(t, Tensor) for t in tensors.values()):
        raise OneiroError(
            f"{path} holds no table of tensors, either whole or under '{wrapper}'. "
            "Download it again."
        )
    return dict(tensors)


def save_weights(module: nn.Module, path: Path, dtype: torch.dtype = torch.float32) -> None:
    # One at a time, since the GPU may have no room for a second copy.
    converted = {name: tensor.to(dtype).cpu() for name, tensor in module.state_dict().items()}
    write_tensors(path, converted)


def load_module(
    build: Callable[[], ModuleT],
    path: Path,
    device: torch.device = CPU,
    dtype: torch.dtype | Callable[[str], torch.dtype] = torch.float32,
    tensors: Mapping[str, Tensor] | None = None,
) -> ModuleT:
    """Build a module from `path`, or from the `tensors` that were read from it.

    Nothing is allocated before every shape is checked, and then only on `device`. So `build` must
    name the CPU for any buffer that is not stored.
    """
    with torch.device("meta"):
        module = build()
    stored = read_tensors(path) if tensors is None else tensors
    expected = module.state_dict()
    faults = [f"{name} is missing" for name in expected if name not in stored]
    refuse_faults(path, faults + misfits(stored, expected))
    dtype_of = dtype if callable(dtype) else lambda _: dtype
    placed = {
        name: tensor.to(
            device, dtype_of(name) if tensor.is_floating_point() else None, copy=True
        ).contiguous()
        for name, tensor in stored.items()
    }
    refuse_faults(path, non_finite(placed))
    module.load_state_dict(placed, assign=True)
    return module.to(device)


def misfits(stored: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> list[str]:
    faults = []
    for name, tensor in stored.items():
        if name not in expected:
            faults.append(f"{name} is surplus")
        elif tensor.shape != expected[name].shape:
            faults.append(f"{name} is {list(tensor.shape)}, not {list(expected[name].shape)}")
        elif tensor.is_floating_point() != expected[name].is_floating_point():
            faults.append(f"{name} holds {tensor.dtype}")
    return faults


def non_finite(tensors: Mapping[str, Tensor]) -> list[str]:
    # PyTorch cannot test every kind of 8-bit float.
    widened = ((n, t.float() if t.element_size() == 1 else t) for n, t in tensors.items())
    return [f"{name} holds NaN or infinity" for name, t in widened if not t.isfinite().all()]


def refuse_faults(path: Path, faults: list[str]) -> None:
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise OneiroError(
            f"{path} does not hold the model that its folder describes: "
            f"{'; '.join(faults[:3])}{more}. Restore the folder's files from one source."
        )
