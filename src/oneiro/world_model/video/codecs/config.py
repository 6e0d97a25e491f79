"""The choice of a codec, and the built-in codecs' settings, which have flags and need no torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from oneiro.core.errors import OneiroError, require_range
from oneiro.core.records import from_plain
from oneiro.world_model.video.registry import CODECS, registered_class, registered_name

PATCH = 2
"""Latent cells on a side of one token of the dynamics."""
POINT_CELL, WAN_STRIDE = 4, 16


class CodecSettings:
    """A codec's settings, and what must be known of it before it is built."""

    causal: ClassVar[bool] = False
    """A latent depends on all earlier frames of its clip. Otherwise it is a `BlockCodec`."""

    @property
    def side_multiple(self) -> int:
        """What a frame's height and width must be multiples of."""
        raise NotImplementedError

    def latent_shape(self, height: int, width: int) -> tuple[int, int, int]:
        """Channels, rows and columns of one view's latent. The last two are multiples of PATCH."""
        raise NotImplementedError

    @property
    def video_decoder_width(self) -> int:
        """Of a decoder so heavy that its memory and time must be planned for. Otherwise 0."""
        return 0

    def require_cameras(self, count: int) -> None:
        """Refuses a number of cameras that these settings do not suit."""


@dataclass(frozen=True)
class LightConfig(CodecSettings):
    """The light codec, whose latent is a grid over the picture."""

    channels: int = 16
    """Channels of a latent."""
    fold: int = 4
    """Pixels on a side that are folded into channels before any convolution."""
    encoder_widths: tuple[int, ...] = (64, 96)
    """The encoder's widths, one for each resolution. Each after the first halves the picture."""
    decoder_widths: tuple[int, ...] = (48, 96)
    """The decoder's widths, from the finest resolution to the latent's."""

    def __post_init__(self) -> None:
        require_range(self, "channels", "fold", low=1, high=1024)
        widths = self.encoder_widths + self.decoder_widths
        if not 0 < len(self.encoder_widths) == len(self.decoder_widths) <= 8 or min(widths) < 1:
            raise OneiroError(
                "encoder_widths and decoder_widths need the same 1 to 8 entries, all positive."
            )

    @property
    def side_multiple(self) -> int:
        return int(PATCH * self.fold * 2 ** (len(self.encoder_widths) - 1))

    def latent_shape(self, height: int, width: int) -> tuple[int, int, int]:
        stride = self.side_multiple // PATCH
        return self.channels, height // stride, width // stride


@dataclass(frozen=True)
class PointsConfig(CodecSettings):
    """The point codec, whose latent is where a few learned points lie in each frame."""

    count: int = 16
    """Points in a frame."""
    encoder_width: int = 32
    """Width of the convolutions that find the points."""
    decoder_width: int = 48
    """Width of the convolutions that draw a frame from the points."""
    backdrop: bool = False
    """For one camera that stands still: keep the room as a picture, and draw only what moves."""

    def __post_init__(self) -> None:
        require_range(self, "count", "encoder_width", "decoder_width", low=2, high=1024)

    side_multiple = POINT_CELL

    def latent_shape(self, height: int, width: int) -> tuple[int, int, int]:
        return 2 * self.count, PATCH, PATCH  # One patch, whose cells are the block's four frames.

    def require_cameras(self, count: int) -> None:
        if self.backdrop and count > 1:
            raise OneiroError(
                f"a backdrop is one camera's, but there are {count}. Choose one with --cameras, "
                "or leave out --codec.points.backdrop."
            )


@dataclass(frozen=True)
class WanConfig(CodecSettings):
    """The Wan2.2 VAE. The released one has 48 channels, and widths of 160 and 256."""

    channels: int = 48
    """Channels of a latent."""
    encoder_width: int = 24
    """Width of the encoder's first stage."""
    decoder_width: int = 24
    """Width of the decoder's last stage."""

    def __post_init__(self) -> None:
        require_range(self, "channels", "encoder_width", "decoder_width", low=1, high=1024)

    causal, side_multiple = True, PATCH * WAN_STRIDE

    def latent_shape(self, height: int, width: int) -> tuple[int, int, int]:
        return self.channels, height // WAN_STRIDE, width // WAN_STRIDE

    @property
    def video_decoder_width(self) -> int:
        return self.decoder_width


@dataclass(frozen=True)
class CodecConfig:
    """How frames become latents. Only the sizes of the chosen kind count."""

    kind: str = "light"
    """`light` suits any scene. `points` suits a few rigid things before a plain or still
    background, and its dynamics then learn from far less. `wan` is Wan2.2's VAE, and much the
    slowest. An extension may register another."""
    light: LightConfig = LightConfig()
    points: PointsConfig = PointsConfig()
    wan: WanConfig = WanConfig()
    options: dict[str, float] = field(default_factory=dict)
    """The settings of an extension's codec, as names and numbers."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", registered_name(CODECS, self.kind, "codec.kind"))
        if self.settings is getattr(self, self.kind, None) and self.options:
            raise OneiroError(f"codec.options is for extensions. Use codec.{self.kind} instead.")

    @property
    def settings(self) -> CodecSettings:
        """Those of the chosen kind: its own table if it has one, and otherwise `options`."""
        if isinstance(table := getattr(self, self.kind, None), CodecSettings):
            return table
        settings = registered_class(CODECS, self.kind).Settings
        return from_plain(settings, self.options, "codec.options")
