"""Choosing how, and on which GPU, a simulator's process renders. MuJoCo reads this on import."""

from __future__ import annotations

import ctypes
import os
from ctypes.util import find_library
from dataclasses import replace
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.envs.installed import ask
from oneiro.envs.process import Launch

EGL_LIBRARY = "libEGL.so.1"
EGL_EXTENSIONS, EGL_CUDA_DEVICE_NV = 0x3055, 0x323A
MAX_DEVICES = 256


def with_graphics(launch: Launch, cuda_device: int | None) -> tuple[Launch, tuple[str, ...]]:
    """Also returns warnings. MUJOCO_GL and MUJOCO_EGL_DEVICE_ID win where they are set."""
    backend = os.environ.get("MUJOCO_GL") or default_backend()
    # robosuite refuses an EGL number that does not occur in CUDA_VISIBLE_DEVICES.
    environ = launch.environ | {"MUJOCO_GL": backend, "CUDA_VISIBLE_DEVICES": None}
    launch = replace(launch, environ=environ)
    first_visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0].strip()
    if cuda_device is None and not first_visible.isdecimal():
        return launch, ()
    wanted = int(first_visible) if cuda_device is None else cuda_device
    if backend != "egl":
        obstacle = f"MUJOCO_GL is {backend}"
    elif "MUJOCO_EGL_DEVICE_ID" in os.environ:
        obstacle = "MUJOCO_EGL_DEVICE_ID is set"
    elif wanted in (numbers := _cuda_numbers(launch)):
        chosen = {"MUJOCO_EGL_DEVICE_ID": str(numbers.index(wanted))}
        return replace(launch, environ=environ | chosen), ()
    else:
        obstacle = f"none of the {len(numbers)} EGL devices is that GPU"
    warning = f"--cuda-device {wanted} has no effect on rendering, as {obstacle}."
    return launch, () if cuda_device is None else (warning,)


def default_backend() -> str:
    return "osmesa" if not find_library("EGL") and find_library("OSMesa") else "egl"


def _cuda_numbers(launch: Launch) -> list[int | None]:
    """Asked in a process like the simulator's, since the answer depends on its variables."""
    try:
        return list(ask(launch, f"{__name__}:{EglDevices.__name__}")["cuda_numbers"])
    except OneiroError:
        return []


class EglDevices:
    """EGL and CUDA number the same GPUs differently."""

    def describe(self) -> dict[str, Any]:
        """For each EGL device in order, its CUDA number or None."""
        find = ctypes.CDLL(EGL_LIBRARY).eglGetProcAddress
        find.restype, find.argtypes = ctypes.c_void_p, [ctypes.c_char_p]
        integer, pointer = ctypes.c_int, ctypes.c_void_p

        def function(name: bytes, *types: Any) -> Any:
            return ctypes.CFUNCTYPE(*types)(find(name))

        list_devices = function(b"eglQueryDevicesEXT", integer, integer, pointer, pointer)
        text_of = function(b"eglQueryDeviceStringEXT", ctypes.c_char_p, pointer, integer)
        number_of = function(b"eglQueryDeviceAttribEXT", integer, pointer, integer, pointer)
        devices, count, number = (pointer * MAX_DEVICES)(), integer(), ctypes.c_ssize_t()
        list_devices(MAX_DEVICES, devices, ctypes.byref(count))
        numbers = []
        for device in devices[: count.value]:
            is_cuda = b"EGL_NV_device_cuda" in (text_of(device, EGL_EXTENSIONS) or b"").split()
            known = is_cuda and number_of(device, EGL_CUDA_DEVICE_NV, ctypes.byref(number))
            numbers.append(number.value if known else None)
        return {"cuda_numbers": numbers}
