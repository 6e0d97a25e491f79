"""Pictures on their way to or from another's policy or client."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image

from oneiro.core.spec import Spec


def fitted_views(pictures: Sequence[np.ndarray], spec: Spec, resizes: bool) -> np.ndarray:
    """[V, H, W, 3]. A policy that `resizes` pictures itself gets smaller ones as they are."""
    height, width = pictures[0].shape[:2]
    alike = len({picture.shape for picture in pictures}) == 1
    if resizes and alike and height == width <= min(spec.height, spec.width):
        return np.stack(pictures)
    return np.stack([letterboxed(picture, spec.height, spec.width) for picture in pictures])


def letterboxed(picture: np.ndarray, height: int, width: int) -> np.ndarray:
    """[height, width, 3], as openpi resizes: bilinear, in proportion, and centred on black."""
    if picture.shape[:2] == (height, width):
        return picture
    ratio = max(picture.shape[0] / height, picture.shape[1] / width)
    rows, columns = (max(1, int(side / ratio)) for side in picture.shape[:2])
    top, left = (height - rows) // 2, (width - columns) // 2
    resized = Image.fromarray(picture).resize((columns, rows), Image.Resampling.BILINEAR)
    canvas = np.zeros((height, width, 3), np.uint8)
    canvas[top : top + rows, left : left + columns] = np.asarray(resized)
    return canvas
