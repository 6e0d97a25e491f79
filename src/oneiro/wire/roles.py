"""Others' protocols have a main, a wrist and an extra picture, where we have named cameras."""

from __future__ import annotations

from collections.abc import Sequence

WRIST_WORDS = "wrist", "hand", "gripperpov"


def camera_roles(cameras: Sequence[str]) -> dict[str, str]:
    """From role to camera. Only its name makes a camera the wrist's."""
    wrist = next((n for n in cameras if any(word in n.casefold() for word in WRIST_WORDS)), None)
    roles = dict(zip(("main", "extra"), (name for name in cameras if name != wrist), strict=False))
    return roles | ({"wrist": wrist} if wrist else {})
