"""Encoding and decoding pictures and video. PyAV is imported only when video is used."""

from __future__ import annotations

import importlib.util
import io
from collections.abc import Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from PIL import Image

from oneiro.core.errors import OneiroError

DIVIDER_PIXELS = 4
WATCHABLE_WIDTH = 256

Encoding = Literal["dataset", "mp4", "live", "webm"]
# Container, codec, pixel format and options. Small objects need a dataset's full colour resolution.
_ENCODINGS: dict[str, tuple[str, str, str, dict[str, str]]] = {
    "dataset": ("mp4", "libx264", "yuv444p", {"crf": "10", "g": "8", "bf": "0"}),
    "mp4": ("mp4", "libx264", "yuv420p", {"crf": "18", "preset": "veryfast"}),
    "live": ("mp4", "libx264", "yuv420p", {"crf": "20", "preset": "ultrafast"}),
    "webm": ("webm", "libvpx-vp9", "yuv420p", {"crf": "24", "b": "0", "deadline": "realtime"}),
}


def has_video_support() -> bool:
    return importlib.util.find_spec("av") is not None


def require_video_support(alternative: str) -> None:
    if not has_video_support():
        raise OneiroError(f"Video needs PyAV. Run `pip install av`, or {alternative}.")


def encode_png(frame: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "PNG", compress_level=2)
    return buffer.getvalue()


def encode_jpeg(frame: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def decode_image(content: bytes) -> np.ndarray:
    """[H, W, 3] uint8, or `ValueError`. Some of Pillow's other formats would start programs."""
    try:
        with Image.open(io.BytesIO(content), formats=["PNG", "JPEG"]) as image:
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(error) from None


def scaled(frame: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """[H, W, 3] uint8 at another height and width."""
    if frame.shape[:2] == size:
        return frame
    return np.asarray(Image.fromarray(frame).resize((size[1], size[0]), Image.Resampling.BILINEAR))


def stack_views(frames: np.ndarray) -> np.ndarray:
    """[T, V, H, W, 3] to [T, V * H, W, 3], top to bottom."""
    return frames.reshape(len(frames), -1, *frames.shape[3:])


def enlarge(frames: np.ndarray, width: int = WATCHABLE_WIDTH) -> np.ndarray:
    """Repeat the pixels of small [T, H, W, 3] frames, which a player would blur instead."""
    factor = max(1, width // frames.shape[2])
    return frames if factor == 1 else frames.repeat(factor, axis=2).repeat(factor, axis=1)


def side_by_side(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Two [T, V, H, W, 3] videos as one of [T, H, W, 3], large enough to watch."""
    first, second = (enlarge(stack_views(frames)) for frames in (left, right))
    divider = np.full((*first.shape[:2], DIVIDER_PIXELS, 3), 255, np.uint8)
    return np.concatenate([first, divider, second], axis=2)


def encode_clip(frames: np.ndarray, fps: float, encoding: Encoding) -> tuple[bytes, str]:
    """[T, H, W, 3] for people to watch, and its file suffix. Without PyAV, an animated WebP."""
    if has_video_support():
        return encode_video(frames, fps, encoding), _ENCODINGS[encoding][0]
    buffer = io.BytesIO()
    first, *rest = (Image.fromarray(frame) for frame in frames)
    first.save(
        buffer, "WEBP", save_all=True, append_images=rest, duration=round(1000 / fps), lossless=True
    )
    return buffer.getvalue(), "webp"


class VideoEncoder:
    """Takes [H, W, 3] frames one at a time. The file is whole once it is closed."""

    def __init__(self, file: IO[bytes], fps: float, encoding: Encoding) -> None:
        import av

        container_format, codec, self._pixel_format, options = _ENCODINGS[encoding]
        self._container = av.open(file, "w", format=container_format)
        rate = Fraction(fps).limit_denominator(1001)
        if codec == "libx264":  # With AVX-512 it otherwise reads memory that it never wrote.
            options = options | {"x264-params": "cpu-independent=1"}
        stream: Any = self._container.add_stream(codec, rate, options)
        stream.pix_fmt = self._pixel_format
        stream.thread_count = 1  # More threads would change the bytes.
        self._stream, self._sized = stream, False

    def add(self, frame: np.ndarray) -> None:
        import av

        padding = [(0, side % 2) for side in frame.shape[:2]]
        if self._pixel_format == "yuv420p" and np.any(padding):  # It needs even sides.
            frame = np.pad(frame, [*padding, (0, 0)], mode="edge")
        if not self._sized:
            self._stream.height, self._stream.width = frame.shape[:2]
            self._sized = True
        picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")
        self._container.mux(self._stream.encode(picture))

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode())


def encode_video(frames: Iterable[np.ndarray], fps: float, encoding: Encoding) -> bytes:
    buffer = io.BytesIO()
    with closing(VideoEncoder(buffer, fps, encoding)) as encoder:
        for frame in frames:
            encoder.add(frame)
    return buffer.getvalue()


def decode_video(path: Path, start: float, count: int, fps: float) -> list[np.ndarray]:
    return list(video_frames(path, start, count, fps))


def video_frames(path: Path, start: float, count: int, fps: float) -> Iterator[np.ndarray]:
    """Up to `count` frames from `start` seconds on. Fewer means that the video is too short."""
    require_video_support(f"convert {path} to PNG frames")
    import av

    first = round(start * fps)
    try:
        # Naming the format keeps FFmpeg from following a playlist to other files or hosts.
        with av.open(str(path), format="mp4") as container:
            stream = container.streams.video[0]
            container.seek(int(max(0, first - 0.5) / fps / (stream.time_base or 1)), stream=stream)
            for picture in container.decode(stream):
                number = round(picture.time * fps) - first
                if number >= count:
                    break
                if number >= 0:
                    yield picture.to_ndarray(format="rgb24")
    except (av.FFmpegError, IndexError) as error:
        raise ValueError(error) from None
