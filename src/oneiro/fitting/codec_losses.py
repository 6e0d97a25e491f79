"""The loss that each kind of codec learns by."""

from __future__ import annotations

from oneiro.fitting.codec import MAX_LATENT_NOISE, ClipPool, codec_loss, decoder_loss, wan_loss
from oneiro.fitting.points import MAX_POINT_NOISE, points_loss
from oneiro.training.fit_loop import BatchLoss
from oneiro.world.codecs.base import Codec
from oneiro.world.codecs.light import LightCodec
from oneiro.world.codecs.points import PointCodec
from oneiro.world.codecs.wan import WanCodec


def whole_loss(codec: Codec, pool: ClipPool, batch: int) -> BatchLoss:
    if isinstance(codec, PointCodec):
        return points_loss(codec, pool, batch)
    if isinstance(codec, WanCodec):
        return wan_loss(codec, pool, batch)
    assert isinstance(codec, LightCodec)
    return codec_loss(codec, pool, batch)


def drawing_loss(codec: Codec, pool: ClipPool, batch: int) -> BatchLoss:
    if isinstance(codec, PointCodec):
        return decoder_loss(codec, pool, batch, MAX_POINT_NOISE / codec.latent_scale.mean().item())
    assert isinstance(codec, LightCodec)
    return decoder_loss(codec, pool, batch, MAX_LATENT_NOISE)
