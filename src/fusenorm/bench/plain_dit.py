"""Models and layers as users write their own, with nothing from diffusers."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FP8 = torch.float8_e4m3fn


class PlainDiT(nn.Module):
    """AdaLN by `addcmul`, one projection for q, k and v, and RoPE by 2 x 2 matrices."""

    def __init__(self, heads: int = 24, head_size: int = 128, num_layers: int = 4, channels: int = 64) -> None:
        super().__init__()
        width = heads * head_size
        self.embed, self.condition = nn.Linear(channels, width), nn.Linear(channels, width)
        self.blocks = nn.ModuleList(PlainBlock(heads, head_size) for _ in range(num_layers))
        self.head = nn.Linear(width, channels)

    def forward(self, tokens: Tensor, condition: Tensor, angles: Tensor) -> Tensor:
        """`angles` is [tokens, head_size / 2]."""
        cos, sin = angles.float().cos(), angles.float().sin()
        turns = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))
        x, c = self.embed(tokens), F.silu(self.condition(condition))
        for block in self.blocks:
            x = block(x, c, turns)
        return self.head(x)  # type: ignore[no-any-return]


class PlainBlock(nn.Module):
    def __init__(self, heads: int, head_size: int) -> None:
        super().__init__()
        self.heads, width = heads, heads * head_size
        self.modulation, self.norm = nn.Linear(width, 6 * width), nn.LayerNorm(width, 1e-6, elementwise_affine=False)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.q_norm, self.k_norm = nn.RMSNorm(head_size, 1e-6), nn.RMSNorm(head_size, 1e-6)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, c: Tensor, turns: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(c)[:, None].chunk(6, -1)
        packed = self.qkv(torch.addcmul(shift, self.norm(x), 1 + scale))
        q, k, v = packed.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(_turned(self.q_norm(q), turns), _turned(self.k_norm(k), turns), v)
        x = torch.addcmul(x, gate, self.out(attended.transpose(1, 2).flatten(2)))
        return torch.addcmul(x, mlp_gate, self.mlp(torch.addcmul(mlp_shift, self.norm(x), 1 + mlp_scale)))


def _turned(x: Tensor, turns: Tensor) -> Tensor:
    pairs = x.float().unflatten(-1, (-1, 1, 2))
    return (turns[..., 0] * pairs[..., 0] + turns[..., 1] * pairs[..., 1]).flatten(-2).to(x.dtype)  # type: ignore[no-any-return]


class Fp8Linear(nn.Module):
    """A linear layer in fp8, with a scale for each row of the weight and for each token."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight, scale = _quantised(linear.weight.detach())
        self.weight, self.scale = (nn.Parameter(t, requires_grad=False) for t in (weight, scale))
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        rows, scale = _quantised(x.reshape(-1, x.shape[-1]))
        y: Tensor = torch._scaled_mm(rows, self.weight.T, scale, self.scale.T, self.bias, None, x.dtype, True)
        return y.reshape(*x.shape[:-1], -1)


def _quantised(rows: Tensor) -> tuple[Tensor, Tensor]:
    most = torch.finfo(_FP8).max
    scale = rows.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / most
    return (rows.float() / scale).clamp(-most, most).to(_FP8), scale
