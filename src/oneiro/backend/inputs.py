"""Turning pixels and instructions into what networks read, and back."""

from __future__ import annotations

import re
import zlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from oneiro.backend.device import sent_to

TEXT_FEATURES = 256


def from_pixels(frames: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """uint8 to [-1, 1]."""
    return frames.to(torch.promote_types(dtype, torch.float32)).mul(2 / 255).sub(1).to(dtype)


def to_pixels(values: Tensor) -> Tensor:
    """[-1, 1] to uint8. Rounds: truncating would darken every frame."""
    return values.float().add(1).mul(127.5).round().clamp(0, 255).to(torch.uint8)


def text_features(instructions: Sequence[str], device: torch.device) -> Tensor:
    """[B, TEXT_FEATURES] hashed words and word pairs. No vocabulary, so any text works."""
    return sent_to(device, np.stack([_hash_words(text) for text in instructions]))


@lru_cache(maxsize=4096)
def _hash_words(text: str) -> np.ndarray:
    words = re.findall(r"\w+", text.casefold())
    features = np.zeros(TEXT_FEATURES, np.float32)
    for term in [*words, *map(" ".join, pairwise(words))]:
        features[zlib.crc32(term.encode()) % TEXT_FEATURES] += 1
    return features / max(1.0, float(np.linalg.norm(features)))
