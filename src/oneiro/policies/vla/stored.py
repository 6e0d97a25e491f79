"""A checkpoint's tensors under its maker's names: reading, checking and writing them again."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from oneiro.backend.weights import non_finite, read_tensors, refuse_faults, write_safetensors
from oneiro.core.errors import OneiroError
from oneiro.core.files import read_json, write_json
from oneiro.policies.folders import INDEX_FILE
from oneiro.policies.inventory import read_weights
from oneiro.policies.lerobot.names import ADAPTER_WEIGHTS
from oneiro.policies.orbax import files as orbax_files
from oneiro.policies.vla.peft_adapter import read_adapter
from oneiro.policies.vla.rlinf_results import is_training_only, read_result

Shapes = dict[str, tuple[int, ...]]


def linear_shapes(name: str, outputs: int, inputs: int) -> Shapes:
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def norm_shapes(name: str, width: int) -> Shapes:
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def read_file(path: Path) -> dict[str, Tensor]:
    """Mapped where the format allows, so that only what is used is read.

    An adapter's file stands for its whole base, with the adapter merged in.
    """
    if path.is_dir():
        return orbax_files.read_tensors(path)
    if path.name == ADAPTER_WEIGHTS:
        adapter = read_adapter(path.parent)
        return {
            name: adapter.applied(name, old) for name, old in read_weights(adapter.base).items()
        }
    return read_tensors(path) if path.suffix == ".safetensors" else read_result(path)


def read_shapes(files: list[Path]) -> Shapes:
    """The shapes of the tensors that make up the policy. A critic's are left out."""
    shapes: Shapes = {}
    for path in files:
        if path.is_dir():
            return orbax_files.read_shapes(path)
        if path.name == ADAPTER_WEIGHTS:
            tensors = read_weights(read_adapter(path.parent).base)
        elif path.suffix == ".safetensors":
            tensors = read_tensors(path)
        else:
            tensors = read_result(path, shapes_only=True)
        shapes |= {n: tuple(t.shape) for n, t in tensors.items() if not is_training_only(n)}
    return shapes


def require_finite(files: list[Path]) -> None:
    for path in files:
        refuse_faults(path, non_finite(read_file(path)))


def shapes_of_views(shapes: Shapes, views: Callable[[str, Tensor], dict[str, Tensor]]) -> Shapes:
    return {
        name: tuple(view.shape)
        for stored, shape in shapes.items()
        for name, view in views(stored, torch.empty(shape, device="meta")).items()
    }


class Sizes:
    """Reads a network's sizes off its tensors' shapes."""

    def __init__(self, shapes: Shapes, folder: Path) -> None:
        self._shapes, self._folder = shapes, folder

    def __call__(self, name: str, axis: int) -> int:
        if len(self._shapes.get(name, ())) <= axis or not self._shapes[name][axis]:
            raise OneiroError(f"{self._folder}: {name} is missing or misshapen. Download it again.")
        return self._shapes[name][axis]

    def count(self, prefix: str) -> int:
        """Counts the numbered layers after `prefix`."""
        inside = (name.removeprefix(prefix) for name in self._shapes if name.startswith(prefix))
        return len({name.split(".")[0] for name in inside})

    def require(self, expected: Shapes) -> None:
        faults = [f"{name} is missing" for name in expected if name not in self._shapes]
        for name, shape in self._shapes.items():
            if name not in expected:
                faults.append(f"{name} is surplus")
            elif shape != expected[name]:
                faults.append(f"{name} is {list(shape)}, not {list(expected[name])}")
        refuse_faults(self._folder, faults)


def rewrite(
    folder: Path, files: list[Path], out: Path, change: Callable[[str, Tensor], Tensor | None]
) -> None:
    """Write `files` under `out`, one at a time. `change` gives None for a tensor that stays."""
    total = 0
    for path in files:
        target, tensors = out / path.relative_to(folder), read_file(path)
        changed = {n: new for n, old in tensors.items() if (new := change(n, old)) is not None}
        target.parent.mkdir(parents=True, exist_ok=True)
        total += _write(path, target, tensors | changed, changed)
    if (index := files[0].parent / INDEX_FILE).is_file():
        content = read_json(index) | {"metadata": {"total_size": total}}
        write_json(out / index.relative_to(folder), content)


def _write(
    path: Path, target: Path, whole: dict[str, Tensor], changed: Mapping[str, Tensor]
) -> int:
    if path.is_dir():
        orbax_files.write_tensors(path, changed, target)
    elif path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            write_safetensors(target, whole, file.metadata())
    else:
        with target.open("wb") as opened:  # Given a path, torch hides why a write failed.
            torch.save(whole, opened)
    return sum(tensor.nbytes for tensor in whole.values())
