"""Compiling a scene once, where robosuite compiles it again at every reset."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import mujoco
import numpy as np

# Nearly all of a model's bytes. LIBERO never changes them.
CONSTANT = "tex_", "mesh_"


class Compiler:
    """The same XML gets the same model back, without what its last episode changed in it."""

    def __init__(self) -> None:
        self._xml: str | None = None
        self._model: Any = None
        self._as_compiled: dict[str, np.ndarray] = {}

    def model_of(self, xml: str) -> Any:
        if xml != self._xml:
            self._model = mujoco.MjModel.from_xml_string(xml)
            self._xml, self._as_compiled = xml, _copy_arrays(self._model)
        for name, values in self._as_compiled.items():
            getattr(self._model, name)[...] = values
        return self._model

    @contextmanager
    def in_robosuite(self) -> Iterator[None]:
        from robosuite.utils.binding_utils import MjSim

        with patch.object(MjSim, "from_xml_string", lambda xml: MjSim(self.model_of(xml))):
            yield


def _copy_arrays(model: Any) -> dict[str, np.ndarray]:
    attributes = {
        name: getattr(model, name) for name in dir(model) if not name.startswith(CONSTANT)
    }
    return {
        name: values.copy()
        for name, values in attributes.items()
        if isinstance(values, np.ndarray) and values.flags.writeable
    }
