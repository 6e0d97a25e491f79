"""Encoding and decoding pictures and video. PyAV is imported only when video is used."""

from __future__ import annotations

import importlib.util
import io
import math
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal

import numpy as np
from PIL import Image

from oneiro.core.errors import OneiroError

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

DIVIDER_PIXELS = 4
WATCHABLE_WIDTH = 256
# How far a row's time may lie from its frame's, in frames. Further off, it may be the next one's.
FRAME_TOLERANCE = 0.4
# Pillow's modes with one channel of more than 8 bits.
DEPTH_MODES = ("I", "I;16", "I;16B", "I;16L", "F")

Encoding = Literal["dataset", "mp4", "live", "webm"]
# Container, codec, pixel format and options. Small objects need a dataset's full colour resolution.
_ENCODINGS: dict[str, tuple[str, str, str, dict[str, str]]] = {
    "dataset": (
        "mp4",
        "libx264",
        "yuv444p",
        {"crf": "8", "preset": "veryfast", "g": "8", "bf": "0"},
    ),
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
            if image.mode in DEPTH_MODES:
                raise ValueError("it is a depth map")
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(error) from None


def is_depth_image(content: bytes) -> bool:
    """From its header alone. LeRobot stores depth as TIFF or as 16-bit PNG."""
    with (
        suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError),
        Image.open(io.BytesIO(content), formats=["PNG", "TIFF"]) as image,
    ):
        return image.mode in DEPTH_MODES
    return False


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


def is_depth_video(path: Path, one_channel: bool) -> bool:
    """Whether it has one channel of more than 8 bits. Some codecs store `one_channel` as three."""
    if has_video_support():
        import av

        with suppress(av.FFmpegError, IndexError), av.open(str(path), format="mp4") as container:
            if pixels := container.streams.video[0].format:
                channels = pixels.components
                return (one_channel or len(channels) == 1) and channels[0].bits > 8
    return False


def decode_video(path: Path, count: int, fps: float) -> list[np.ndarray]:
    """Up to `count` frames."""
    return [rgb_of(picture) for picture in video_frames(path, np.arange(count) / fps, fps)]


def rgb_of(picture: VideoFrame) -> np.ndarray:
    """[H, W, 3] uint8. This costs about as much as decoding it did."""
    return picture.to_ndarray(format="rgb24")


def video_frames(
    path: Path, times: np.ndarray, fps: float, until: float = math.inf
) -> Iterator[VideoFrame]:
    """The frame at each of the rising `times`, up to the first that has none before `until`."""
    require_video_support(f"convert {path} to PNG frames")
    import av

    if not len(times):
        return
    try:
        # Naming the format keeps FFmpeg from following a playlist to other files or hosts.
        with av.open(str(path), format="mp4") as container:
            reader = _Reader(container)
            # Where rows were thinned out, the video has more frames a second than the dataset.
            tolerance = FRAME_TOLERANCE / max(fps, float(reader.stream.average_rate or 0))
            for time in times:
                picture = reader.first_from(time - tolerance)
                if picture is None or picture.time > min(time + tolerance, until - tolerance):
                    return
                yield picture
    except (av.FFmpegError, IndexError) as error:
        raise ValueError(error) from None


class _Reader:
    """Reads forwards, and seeks over a gap that is long enough to hold keyframes."""

    def __init__(self, container: InputContainer) -> None:
        self._container, self.stream = container, container.streams.video[0]
        self._pictures: Iterator[VideoFrame] | None = None
        self._time, self._keyframe_time, self._keyframe_spacing = 0.0, -math.inf, math.inf

    def first_from(self, time: float) -> VideoFrame | None:
        if self._pictures is None or time - self._time > 2 * self._keyframe_spacing:
            self._pictures, self._keyframe_time = self._pictures_before(time), -math.inf
        for picture in self._pictures:
            self._time = picture.time
            if picture.key_frame:
                if math.isfinite(self._keyframe_time):
                    self._keyframe_spacing = picture.time - self._keyframe_time
                self._keyframe_time = picture.time
            if picture.time >= time:
                return picture
        return None

    def _pictures_before(self, time: float) -> Iterator[VideoFrame]:
        """Where frames are stored out of order, a seek may land late. It then goes further back."""
        for start in (time, time - 1, 0):
            offset = int(max(0, start) / (self.stream.time_base or 1))
            self._container.seek(offset, stream=self.stream)
            pictures = self._container.decode(self.stream)
            first = list(islice(pictures, 1))
            if start <= 0 or (first and first[0].time <= time):
                break
        return chain(first, pictures)
