"""SGLang's scale-and-shift kernels for diffusion models."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..dispatch.checks import check_fits, check_tensors
from ..norm import Norm
from ..ops import norm_modulate
from ..ops.row.functions import norm_modulate_and_pass
from ._shapes import by_frames, require_rank

__all__ = [
    "fuse_layernorm_scale_shift_gate_select01_kernel",
    "fuse_residual_layernorm_scale_shift_gate_select01_kernel",
    "fuse_scale_shift_kernel",
]

_TABLES = ("scale0", "shift0", "gate0", "scale1", "shift1", "gate1")


def fuse_scale_shift_kernel(
    x: Tensor, scale: Tensor | float, shift: Tensor | float, scale_constant: float = 1.0,
    block_l: int = 128, block_c: int = 128,
) -> Tensor:  # fmt: skip
    """x * (scale_constant + scale) + shift, rounded as eager does, in x's dtype.

    Args:
        x: [B, L, C].
        scale: A scalar, [C], [B or 1, C] per batch item, [B or 1, F, 1, C] per frame, or what expands to x's shape.
        shift: Likewise.
        scale_constant: Is added to the scale.
        block_l: Ignored.
        block_c: Ignored.
    """
    op = "fuse_scale_shift_kernel"
    tables = {
        name: torch.tensor(t, dtype=torch.float64, device="cpu") if isinstance(t, (int, float)) else t
        for name, t in (("scale", scale), ("shift", shift))
    }
    check_tensors(op, {"x": x, **tables})
    require_rank(op, "x", x, "[B, L, C]")
    if not isinstance(scale_constant, (int, float)):
        raise TypeError(f"{op}: scale_constant must be a number, not {type(scale_constant).__name__}")
    framed, a, b = by_frames(op, x, tables, lambda t: t[:, None] if t.ndim == 2 and len(t) == len(x) else t)
    return norm_modulate(framed, None, scale=a, shift=b, scale_offset=scale_constant).flatten(1, 2)


def fuse_layernorm_scale_shift_gate_select01_kernel(
    x: Tensor, weight: Tensor | None, bias: Tensor | None,
    scale0: Tensor, shift0: Tensor, gate0: Tensor, scale1: Tensor, shift1: Tensor, gate1: Tensor,
    index: Tensor, eps: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """(layer_norm(x) * (1 + scale) + shift, gate), computed in fp32, at x's shape and dtype.

    x is [B, L, C] and the six tables are [B, C]. Where index [B, L] is zero a token takes set 0, and elsewhere set 1.
    """
    op, tables = "fuse_layernorm_scale_shift_gate_select01_kernel", (scale0, shift0, gate0, scale1, shift1, gate1)
    out, gate_out = _select(op, x, {}, weight, bias, tables, index, eps)
    return out, gate_out


def fuse_residual_layernorm_scale_shift_gate_select01_kernel(
    x: Tensor, residual: Tensor, residual_gate: Tensor, weight: Tensor | None, bias: Tensor | None,
    scale0: Tensor, shift0: Tensor, gate0: Tensor, scale1: Tensor, shift1: Tensor, gate1: Tensor,
    index: Tensor, eps: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The same on s = residual + residual_gate * x, which the norm sees unrounded. Returns (out, s, gate)."""
    op, tables = (
        "fuse_residual_layernorm_scale_shift_gate_select01_kernel",
        (scale0, shift0, gate0, scale1, shift1, gate1),
    )
    added = {"residual": residual, "residual_gate": residual_gate}
    out, residual_out, gate_out = _select(op, x, added, weight, bias, tables, index, eps)
    return out, residual_out, gate_out


def _select(
    op: str, x: Tensor, added: dict[str, Tensor], weight: Tensor | None, bias: Tensor | None,
    tables: Sequence[Tensor], index: Tensor, eps: float,
) -> tuple[Tensor, ...]:  # fmt: skip
    named = dict(zip(_TABLES, tables, strict=True))
    parameters = {name: t for name, t in (("weight", weight), ("bias", bias)) if t is not None}
    check_tensors(op, {"x": x, **added, **parameters, **named, "index": index}, integers=("index",))
    require_rank(op, "x", x, "[B, L, C]")
    batch, length, width = x.shape
    for name, t in added.items():
        check_fits(op, name, t.shape, "x", (batch, length, width))
    for name, t in [*named.items(), ("index", index)]:
        last = length if name == "index" else width
        if t.shape not in ((batch, last), (1, last)):
            raise ValueError(
                f"{op}: {name} has shape {list(t.shape)}, but x of shape {list(x.shape)} needs {[batch, last]}"
            )

    # One small copy puts the two sets where an index reaches both. Mixed dtypes meet in fp32, which loses nothing.
    scale, shift, gate = torch.stack(torch.broadcast_tensors(*tables), 1).unflatten(1, (2, 3)).unbind(2)
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)
    norm = Norm("layer", weight, bias, eps)
    residual, residual_gate = added.values() if added else (None, None)
    return norm_modulate_and_pass(residual, x, residual_gate, norm, scale, shift, gate, index.bool())
