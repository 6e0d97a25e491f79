"""Keeping a long-lived server's memory flat under glibc. Elsewhere this does nothing."""

from __future__ import annotations

import ctypes
import platform

_M_ARENA_MAX = -8


def share_one_heap() -> None:
    """Threads otherwise get heaps of their own, each of which grows to its own worst moment."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def return_free_pages() -> None:
    """Those between live blocks too, such as the video encoders of finished episodes leave."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
