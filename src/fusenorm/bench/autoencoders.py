"""The shapes of an autoencoder's latents and pixels, and example inputs for a decode or an encode."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .inputs import Inputs, Sizes, Source


class Geometry(NamedTuple):
    latent_channels: int
    pixel_channels: int
    spatial: int  # pixels per latent, along the height and along the width
    temporal: int | None = None  # frames per latent frame after the first. None if tensors have no axis of frames
    short_clip: int = 1  # the latent frames of a short video that uses every layer, or 1 for a model of images
    clip_length: int | None = None  # if a video is coded in separate clips of this many frames

    def latent_shape(self, s: Sizes) -> tuple[int, ...]:
        return s.batch, self.latent_channels, *s.grid[self.temporal is None :]

    def pixel_shape(self, s: Sizes) -> tuple[int, ...]:
        frames, rows, columns = s.grid
        length = [] if self.temporal is None else [self._length(frames, self.temporal)]
        return s.batch, self.pixel_channels, *length, rows * self.spatial, columns * self.spatial

    def _length(self, latents: int, ratio: int) -> int:
        if self.clip_length is None:
            return 1 + (latents - 1) * ratio
        clips, rest = divmod(latents - 1, math.ceil(self.clip_length / ratio))
        return clips * self.clip_length + 1 + rest * ratio


def _kl(c: Any) -> Geometry:
    return Geometry(c.latent_channels, c.in_channels, 2 ** (len(c.block_out_channels) - 1))


def _wan(c: Any) -> Geometry:
    """`in_channels` counts every pixel of a patch. The encoder takes four frames at a time in any configuration."""
    patch = c.patch_size or 1
    return Geometry(c.z_dim, c.in_channels // patch**2, patch * 2 ** (len(c.dim_mult) - 1), 4, 3)


def _hunyuan_video(c: Any) -> Geometry:
    return Geometry(c.latent_channels, c.in_channels, c.spatial_compression_ratio, c.temporal_compression_ratio, 3)


def _ltx(c: Any) -> Geometry:
    scale = 2 ** sum(c.decoder_spatio_temporal_scaling)
    spatial = c.spatial_compression_ratio or c.patch_size * scale
    return Geometry(c.latent_channels, c.in_channels, spatial, c.temporal_compression_ratio or scale, 3)


def _minimax_h3(c: Any) -> Geometry:
    spatial, temporal = math.prod(c.spatial_downsample_factors), math.prod(c.temporal_downsample_factors)
    two_clips = 2 * math.ceil(c.clip_length / temporal) - c.token_drop
    return Geometry(c.latent_channels, c.in_channels, spatial, temporal, two_clips, c.clip_length)


def _minimax_h3_image(c: Any) -> Geometry:
    return Geometry(c.latent_channels, c.in_channels, math.prod(c.spatial_downsample_factors))


GEOMETRIES: dict[str, Callable[[Any], Geometry]] = {
    "AutoencoderKL": _kl,
    "AutoencoderKLFlux2": _kl,
    "AutoencoderKLWan": _wan,
    "AutoencoderKLQwenImage": lambda c: Geometry(c.z_dim, c.input_channels, 2 ** (len(c.dim_mult) - 1), 4),
    "AutoencoderKLQwenImage21": lambda c: _wan(c)._replace(short_clip=1),
    "AutoencoderKLHunyuanVideo": _hunyuan_video,
    "AutoencoderKLHunyuanVideo15": _hunyuan_video,
    "AutoencoderKLLTXVideo": _ltx,
    "AutoencoderKLLTX2Video": _ltx,
    "AutoencoderKLMiniMaxH3": _minimax_h3,
    "AutoencoderKLMiniMaxH3Image": _minimax_h3_image,
}


def decode_inputs(new: Source, c: Any, s: Sizes, geometry: Geometry) -> Inputs:
    timestep = {"temb": new.steps(s.batch, 0.05).to(new.dtype)} if getattr(c, "timestep_conditioning", False) else {}
    return {"z": new(*geometry.latent_shape(s))} | timestep


def encode_inputs(new: Source, s: Sizes, geometry: Geometry) -> Inputs:
    return {"x": new(*geometry.pixel_shape(s)).tanh()}  # pixels lie between -1 and 1
