"""Reading and writing tensors strictly, in a format that cannot run code."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from oneiro.core.errors import OneiroError
from oneiro.core.files import FORMAT_VERSION, check_stamp, write_bytes

ModuleT = TypeVar("ModuleT", bound=nn.Module)

# safetensors orders several metadata keys at random. With one, equal weights give equal files.
VERSION_KEY = "oneiro.format_version"


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_bytes(path, save(plain, {VERSION_KEY: str(FORMAT_VERSION)}))


def read_tensors(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise OneiroError(f"{path} is missing. Restore it, or copy the folder again.")
    try:
        with safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get(VERSION_KEY, FORMAT_VERSION)
            check_stamp({"format": "oneiro.tensors", "format_version": version}, "tensors", path)
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise OneiroError(
            f"{path} is damaged or incomplete ({error}). Copy or download it again."
        ) from None


def save_weights(module: nn.Module, path: Path, dtype: torch.dtype = torch.float32) -> None:
    write_tensors(path, {name: tensor.to(dtype) for name, tensor in module.state_dict().items()})


def load_module(build: Callable[[], ModuleT], path: Path) -> ModuleT:
    """Build a module from `path`. Shapes are checked first, so a bad config allocates nothing."""
    with torch.device("meta"):
        expected = build().state_dict()
    tensors = read_tensors(path)
    faults = [f"{name} is missing" for name in expected if name not in tensors]
    for name, tensor in tensors.items():
        if name not in expected:
            faults.append(f"{name} is surplus")
        elif tensor.shape != expected[name].shape:
            faults.append(f"{name} is {list(tensor.shape)}, not {list(expected[name].shape)}")
        elif not tensor.isfinite().all():
            faults.append(f"{name} holds NaN or infinity")
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise OneiroError(
            f"{path} does not hold the model that its config describes: "
            f"{'; '.join(faults[:3])}{more}. Restore both files from the same source."
        )
    module = build()
    module.load_state_dict(tensors)
    return module
