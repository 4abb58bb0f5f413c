"""The sizes of example inputs, and where their values come from."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Sizes:
    batch: int = 1
    grid: tuple[int, int, int] = (1, 32, 32)  # frames, rows and columns: of tokens, or of latents in a VAE or UNet
    text: int = 512  # tokens
    per_token: bool = False  # the first frame is a clean image, with a timestep of its own
    padded: bool = False  # the last item's text ends in padding

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)


class Source:
    """Seeded tensors, made on the CPU so that they do not depend on the device."""

    def __init__(self, dtype: torch.dtype, device: str) -> None:
        self.dtype, self.device, self.generator = dtype, device, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def steps(self, count: int, top: float = 1000.0) -> Tensor:
        return torch.linspace(0.9 * top, 0.4 * top, count, device=self.device)

    def timesteps(self, s: Sizes) -> Tensor:
        if not s.per_token:
            return self.steps(s.batch)
        return self.steps(s.batch)[:, None] * (torch.arange(s.tokens, device=self.device) >= s.tokens // s.grid[0])

    def mask(self, s: Sizes) -> Tensor:
        keep = torch.ones(s.batch, s.text, dtype=torch.bool, device=self.device)
        keep[-1, s.text - 2 * s.padded :] = False
        return keep

    def positions(self, *sizes: int) -> Tensor:
        return torch.cartesian_prod(*map(torch.arange, sizes)).to(self.device, torch.float32)
