"""FastVideo's fused residual add, norm and modulation."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch.checks import check_fits, check_tensors
from ..norm import Norm, width_of
from ..ops import add_norm_modulate
from ..patching.norms import recognised
from ..runtime.device import DTYPES, facts
from ..runtime.private import interference
from ._shapes import require_rank

__all__ = ["fused_path_supported", "fused_residual_norm_mod"]

_OP = "fused_residual_norm_mod"


def fused_residual_norm_mod(
    residual: Tensor, x: Tensor, gate: Tensor | float, shift: Tensor | None, scale: Tensor | None, norm: nn.Module
) -> tuple[Tensor, Tensor]:
    """h = residual + gate * x; returns (norm(h) * (1 + scale) + shift, h) in residual's dtype.

    With an fp32 gate the chain is fp32, and only the results are rounded. Otherwise it rounds as eager does.

    Args:
        residual: [B, S, H].
        x: Likewise.
        gate: [B or 1, S or 1, H], or the number 1.
        shift: [B or 1, S or 1, H], or None.
        scale: Likewise. It is None exactly when shift is.
        norm: An `nn.LayerNorm` or a subclass, or a module that `Norm.from_module` knows.
    """
    fused, _ = _checked(residual, x, gate, shift, scale, norm)
    table = gate if isinstance(gate, Tensor) else None
    rounding: Any = "once" if _is_wide(residual, gate) else "eager"
    return add_norm_modulate(residual, x, fused, gate=table, scale=scale, shift=shift, rounding=rounding)


def fused_path_supported(
    residual: Tensor, x: Tensor, gate: Tensor | float, shift: Tensor | None, scale: Tensor | None, norm: nn.Module
) -> bool:
    """Whether `fused_residual_norm_mod` takes these operands, on a device that has kernels. It never raises."""
    if os.environ.get("FASTVIDEO_DISABLE_FUSED_NORM") == "1":
        return False
    try:
        _, tensors = _checked(residual, x, gate, shift, scale, norm)
    except (RuntimeError, TypeError, ValueError):
        return False
    if any(t.dtype not in DTYPES or t.numel() == 0 or t.layout != torch.strided for t in tensors):
        return False
    return x.is_cuda if torch.compiler.is_compiling() else not (facts(x.device).no_kernels or interference())


def _is_wide(residual: Tensor, gate: object) -> bool:
    return isinstance(gate, Tensor) and gate.dtype == torch.float32 and residual.dtype != torch.float64


def _checked(residual: Any, x: Any, gate: Any, shift: Any, scale: Any, module: Any) -> tuple[Norm, list[Tensor]]:
    """The norm to fuse, and every tensor of the call."""
    tables = {"gate": gate} if isinstance(gate, Tensor) else {}
    if not tables and not (isinstance(gate, (int, float)) and gate == 1):
        raise ValueError(f"{_OP}: gate must be a tensor or the number 1, not {gate!r}")
    if (shift is None) != (scale is None):
        raise ValueError(f"{_OP}: shift and scale must both be tensors or both be None")
    if shift is not None:
        tables |= {"shift": shift, "scale": scale}
    check_tensors(_OP, {"residual": residual, "x": x, **tables})
    require_rank(_OP, "residual", residual, "[B, S, H]")
    for name, t in {"x": x, **tables}.items():
        check_fits(_OP, name, t.shape, "residual", tuple(residual.shape))

    if isinstance(module, nn.LayerNorm):
        norm: Norm | None = Norm("layer", module.weight, module.bias, module.eps)
    elif isinstance(module, nn.Module):
        dtype = torch.float32 if _is_wide(residual, gate) else residual.dtype
        norm = Norm.from_module(module, dtype) if type(module) is nn.RMSNorm else recognised(module, dtype, None)
    else:
        raise TypeError(f"{_OP}: norm must be an nn.Module, not {type(module).__name__}")
    if norm is None:
        raise ValueError(f"{_OP}: norm is a {type(module).__name__}, which Norm.from_module does not know")
    parameters = {f"norm.{name}": t for name, t in (("weight", norm.weight), ("bias", norm.bias)) if t is not None}
    check_tensors(_OP, {"x": x, **parameters})
    widths = [width_of(module), *(t.numel() for t in parameters.values())]
    for width in widths:
        if width is not None and width != residual.shape[-1]:
            raise ValueError(f"{_OP}: norm has width {width}, but residual has shape {list(residual.shape)}")
    return norm, [residual, x, *tables.values(), *parameters.values()]
