"""Pictures on their way to or from another's policy or client."""

from __future__ import annotations

import numpy as np
from PIL import Image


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
