"""The cases of `fusenorm bench ops` that go through `fusenorm.compat`, weight norm among them."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace

import torch
from torch import nn

from .case import FP32, Arguments, Case, Maker

TOKENS, WIDTH = 32760, 3072
BF16 = torch.bfloat16


def _fastvideo(new: Maker) -> Arguments:
    tables = dict(zip(("gate", "shift", "scale"), new(1, 3, WIDTH, dtype=FP32).chunk(3, 1), strict=True))
    norm = nn.LayerNorm(WIDTH, 1e-6, elementwise_affine=False)
    return {"residual": new(1, TOKENS, WIDTH), "x": new(1, TOKENS, WIDTH), "norm": norm} | tables


def _sglang_scale_shift(new: Maker) -> Arguments:
    return {"x": new(1, TOKENS, WIDTH), "scale": new(1, 21, 1, WIDTH), "shift": new(1, 21, 1, WIDTH)}


def _select(residual: bool, new: Maker) -> Arguments:
    names = ("scale0", "shift0", "gate0", "scale1", "shift1", "gate1")
    tensors = dict(zip(names, new(1, 6 * WIDTH).chunk(6, 1), strict=True))
    tensors |= {name: new(1, TOKENS, WIDTH) for name in (("x", "residual", "residual_gate") if residual else ("x",))}
    index = (torch.arange(TOKENS, device=new.device) >= TOKENS // 2).int()[None]
    return tensors | {"weight": None, "bias": None, "index": index, "eps": 1e-6}


def _flashinfer(new: Maker) -> Arguments:
    return {"hidden_states": new(14521, 7168), "residual": new(14521, 7168), "weight": new(7168)}


def _segments(new: Maker) -> Arguments:
    norm = nn.RMSNorm(WIDTH, 1e-6, device=new.device, dtype=BF16).requires_grad_(False)
    segments = [(0, 512, 0), (512, 1300, 1), (1300, TOKENS, 2)]
    return {"x": new(TOKENS, WIDTH), "norm": norm, "shift": new(3, WIDTH), "scale": new(3, WIDTH), "segments": segments}


def _rms_rope(pairs: int, new: Maker) -> Arguments:
    q = new(1, TOKENS, 3, 24, 128)[:, :, 0]
    return {"x": q, "weight": new(128), "rope": new(1, TOKENS, 1, pairs, 2), "eps": 1e-6}


def _wangp_scale_shift(new: Maker) -> Arguments:
    return {"x": new(1, TOKENS, WIDTH), "scale": new(1, 21, WIDTH), "shift": new(1, 21, WIDTH), "in_place": True}


def _split_rope(dtype: torch.dtype, new: Maker) -> Arguments:
    """LTX-2's video stream: 32 heads of 128, whose 2,048 pairs are 2 of padding and 682 for each axis."""
    grid = (21, 30, 52)
    cache = SimpleNamespace(num_attention_heads=32, pad_size=2, use_fp32_freqs=dtype == FP32, rope_axes=(0, 1, 2))
    cos, sin = ([new(n, 682, dtype=dtype) for n in grid] for _ in range(2))
    return {
        "x": new(1, TOKENS, 4096),
        "cache": cache,
        "layout": SimpleNamespace(grid_sizes=grid, axis_cos=cos, axis_sin=sin),
    }


def weight_cases(shape: tuple[int, ...], dim: int, dtype: torch.dtype = FP32) -> list[Case]:
    """Forward and backward."""
    kept = [n if d == dim else 1 for d, n in enumerate(shape)]

    def forward(new: Maker) -> Arguments:
        return {"v": new(*shape, dtype=dtype), "g": new(*kept, dtype=dtype), "dim": dim}

    def backward(new: Maker) -> Arguments:
        saved = {"saved_v": new(*shape, dtype=dtype), "saved_g": new(*kept, dtype=dtype)}
        return {"w_grad": new(*shape, dtype=dtype), "saved_norms": new(*kept, dtype=FP32), "dim": dim} | saved

    size = f"{' x '.join(map(str, shape))}, dim {dim}, {'fp32' if dtype == FP32 else 'bf16'}"
    return [
        Case(f"Weight norm, {size}", "flaggems.weight_norm_interface", forward),
        Case(f"Weight norm backward, {size}", "flaggems.weight_norm_interface_backward", backward),
    ]


_SELECT = "sglang.fuse_{}layernorm_scale_shift_gate_select01_kernel"
COMPAT_CASES = [
    Case("FastVideo, 32760 x 3072", "fastvideo.fused_residual_norm_mod", _fastvideo, results=2),
    Case("SGLang scale and shift, 32760 x 3072", "sglang.fuse_scale_shift_kernel", _sglang_scale_shift),
    Case("SGLang select, 32760 x 3072", _SELECT.format(""), partial(_select, False), results=2),
    Case("SGLang select with residual, 32760 x 3072", _SELECT.format("residual_"), partial(_select, True), results=3),
    Case("FlashInfer-Bench, 14521 x 7168", "flashinfer_bench.run", _flashinfer),
    Case("WanGP norm_modulate, 32760 x 3072", "wangp.norm_modulate", _segments),
    Case("WanGP scale_shift, 32760 x 3072", "wangp.scale_shift", _wangp_scale_shift),
    Case("WanGP rms_rope_, 48 pairs, 32760 x 24 x 128", "wangp.rms_rope_", partial(_rms_rope, 48)),
    Case("WanGP split_rope, bf16 tables, 32760 x 4096", "wangp.split_rope", partial(_split_rope, BF16)),
    Case("WanGP split_rope, fp32 tables, 32760 x 4096", "wangp.split_rope", partial(_split_rope, FP32)),
    *weight_cases((4096, 4096), 0),
    *weight_cases((4096, 4096), 0, BF16),
    *weight_cases((4096, 4096), 1),
    *weight_cases((1024, 64, 128), 2),
    *weight_cases((512, 512, 7), 0),
    *weight_cases((64, 1, 7), 0),
]
