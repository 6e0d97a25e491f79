"""The shapes of a checkpoint's tensors: listing those that it must have, and checking them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from oneiro.backend.weights import refuse_faults
from oneiro.core.errors import OneiroError
from oneiro.nn.sizes import VitSize

Shapes = dict[str, tuple[int, ...]]


def linear_shapes(name: str, outputs: int, inputs: int) -> Shapes:
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def norm_shapes(name: str, width: int) -> Shapes:
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def mlp_shapes(tower: VitSize) -> Shapes:
    width, hidden = tower.width, tower.mlp
    return linear_shapes("mlp.fc1", hidden, width) | linear_shapes("mlp.fc2", width, hidden)


def patch_shapes(name: str, tower: VitSize) -> Shapes:
    kernel = tower.width, 3, tower.patch, tower.patch
    return {f"{name}.weight": kernel, f"{name}.bias": (tower.width,)}


def under(prefix: str, shapes: Mapping[str, tuple[int, ...]]) -> Shapes:
    return {prefix + name: shape for name, shape in shapes.items()}


def numbered(prefix: str, count: int, layer: Shapes) -> Shapes:
    return {f"{prefix}{n}.{name}": shape for n in range(count) for name, shape in layer.items()}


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
