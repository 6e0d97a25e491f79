"""The pictures and videos of one episode's record. Cameras lie side by side in its videos."""

from __future__ import annotations

import io

import numpy as np

from oneiro.data import media

# Small frames are kept exactly. For larger ones JPEG is several times faster and smaller.
LOSSLESS_PIXELS = 128 * 128
# Video keeps one colour for four pixels, which would smear the small objects of a small frame.
LEAST_WIDTH = 128
# Without PyAV the whole episode's frames wait in memory.
MAX_WAITING_BYTES = 64 * 2**20


class Film:
    """Each method takes [T, V, H, W, 3] frames, and gives files by their names in the record."""

    def __init__(self, fps: float) -> None:
        self._fps = fps
        self._video = io.BytesIO()
        self._encoder: media.VideoEncoder | None = None
        self._waiting: list[np.ndarray] = []

    @property
    def size(self) -> int:
        """Bytes of the episode's video so far."""
        return self._video.tell()

    def stills(self, frames: np.ndarray, index: int) -> dict[str, bytes]:
        """Each camera's last frame."""
        small = frames.shape[2] * frames.shape[3] <= LOSSLESS_PIXELS
        encode, suffix = (media.encode_png, "png") if small else (media.encode_jpeg, "jpg")
        return {
            f"{index:05d}-view{view}.{suffix}": encode(frame)
            for view, frame in enumerate(frames[-1])
        }

    def clip(self, frames: np.ndarray, index: int) -> dict[str, bytes]:
        if len(frames) < 2:
            return {}
        content, suffix = media.encode_clip(_abreast(frames), self._fps, "live")
        return {f"{index:05d}-action.{suffix}": content}

    def extend(self, frames: np.ndarray) -> None:
        """Add to the episode's video."""
        if self._encoder is None and media.has_video_support():
            self._encoder = media.VideoEncoder(self._video, self._fps, "live")
        for frame in _abreast(frames):
            if self._encoder:
                self._encoder.add(frame)
            elif (len(self._waiting) + 1) * frame.nbytes <= MAX_WAITING_BYTES:
                self._waiting.append(frame)

    def finish(self) -> dict[str, bytes]:
        """The episode's video, if it has any frames."""
        if self._encoder:
            self._encoder.close()
            return {"episode.mp4": self._video.getvalue()}
        if self._waiting:
            content, suffix = media.encode_clip(np.stack(self._waiting), self._fps, "live")
            return {f"episode.{suffix}": content}
        return {}


def _abreast(frames: np.ndarray) -> np.ndarray:
    """[T, V, H, W, 3] to [T, H, V * W, 3]"""
    views = frames.swapaxes(0, 1)
    return np.concatenate([media.enlarge(view, LEAST_WIDTH) for view in views], axis=2)
