"""A small convolutional decoder with nothing from diffusers."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn


class PlainDecoder(nn.Module):
    """A residual block with GroupNorm, an upsampling, and the norm over the channels that a video's VAE has."""

    def __init__(self, channels: int = 128, latents: int = 16) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, channels, 1e-6)
        sizes = (latents, channels), (channels, channels), (channels, channels), (channels, 3)
        self.first, self.inner, self.upsampled, self.last = (nn.Conv2d(*size, 3, padding=1) for size in sizes)

    def forward(self, latents: Tensor) -> Tensor:
        x = self.first(latents)
        x = x + self.inner(F.silu(self.norm(x)))
        x = self.upsampled(F.interpolate(x, scale_factor=2.0))
        return self.last(F.silu(F.normalize(x.float(), dim=1).to(x.dtype) * x.shape[1] ** 0.5))  # type: ignore[no-any-return]
