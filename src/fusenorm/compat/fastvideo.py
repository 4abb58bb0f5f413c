"""FastVideo's fused residual add, norm and modulation."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch.checks import check_fits, check_tensors
from ..norm import Norm, width_of
from ..ops import add_norm_modulate, norm_modulate
from ..patching.norms import recognised
from ..recognition.modules import is_pytorchs
from ..runtime.device import DTYPES, facts
from ..runtime.dynamo import autocasts, constant
from ..runtime.private import interference
from ._shapes import by_frames, require_rank

__all__ = ["fused_norm_mod", "fused_norm_mod_supported", "fused_path_supported", "fused_residual_norm_mod"]

_Operands = tuple[Norm, dict[str, Tensor]]  # the norm to fuse, and the other tensors in shapes that broadcast


def fused_residual_norm_mod(
    residual: Tensor, x: Tensor, gate: Tensor | float, shift: Tensor | None, scale: Tensor | None, norm: nn.Module
) -> tuple[Tensor, Tensor]:
    """h = residual + gate * x; returns (norm(h) * (1 + scale) + shift, h) in residual's dtype.

    With an fp32 gate the chain is fp32, and only the results are rounded. Otherwise it rounds as eager does.

    Args:
        residual: [B, S, H].
        x: Likewise.
        gate: [B or 1, S or 1, H]; or [B or 1, F, 1, H], with a row for each frame of S / F tokens; or the number 1.
        shift: A tensor like the gate, or None.
        scale: Likewise. It is None exactly when shift is.
        norm: An `nn.LayerNorm` or a subclass, or a module that `Norm.from_module` knows.
    """
    fused, t = _residual_operands(residual, x, gate, shift, scale, norm)
    rounding: Any = "once" if _is_wide(residual, gate) else "eager"
    y, h = add_norm_modulate(
        t["residual"], t["x"], fused, gate=t.get("gate"), scale=t.get("scale"), shift=t.get("shift"), rounding=rounding
    )
    return (y, h) if y.ndim == 3 else (y.flatten(1, 2), h.flatten(1, 2))


def fused_norm_mod(x: Tensor, shift: Tensor, scale: Tensor, norm: nn.LayerNorm, *, ln_input_fp32: bool) -> Tensor:
    """norm(x) * (1 + scale) + shift in x's dtype, rounded as eager does.

    Args:
        x: [B, S, H].
        shift: As in `fused_residual_norm_mod`.
        scale: Likewise.
        norm: An `nn.LayerNorm` or a subclass.
        ln_input_fp32: The norm gets `x.float()`, so that its result is not rounded.
    """
    fused, t = _norm_operands(x, shift, scale, norm, ln_input_fp32)
    y = norm_modulate(t["x"], fused, scale=t["scale"], shift=t["shift"])
    return y if y.ndim == 3 else y.flatten(1, 2)


def fused_path_supported(
    residual: Tensor, x: Tensor, gate: Tensor | float, shift: Tensor | None, scale: Tensor | None, norm: nn.Module
) -> bool:
    """Whether `fused_residual_norm_mod` takes these operands, on a device that has kernels. It never raises.

    It is False while gradients are on or FastVideo's switch is off, since callers then expect eager's wider dtypes.
    """
    return _supported(_residual_operands, residual, x, gate, shift, scale, norm)


def fused_norm_mod_supported(x: Tensor, shift: Tensor, scale: Tensor, norm: nn.Module) -> bool:
    """`fused_path_supported` for `fused_norm_mod`."""
    return _supported(_norm_operands, x, shift, scale, norm, False)


def _supported(operands: Callable[..., _Operands], *arguments: Any) -> bool:
    if torch.is_grad_enabled() or os.environ.get("FASTVIDEO_DISABLE_FUSED_NORM", "0") != "0" or _switched_off():
        return False
    try:
        norm, named = operands(*arguments)
    except (RuntimeError, TypeError, ValueError):
        return False
    tensors, x = [t for t in (*named.values(), norm.weight, norm.bias) if t is not None], named["x"]
    if any(t.dtype not in DTYPES or t.numel() == 0 or t.layout != torch.strided for t in tensors):
        return False
    return x.is_cuda if torch.compiler.is_compiling() else not (facts(x.device).no_kernels or interference())


@constant
def _switched_off() -> bool:
    """By `fastvideo.envs`, if that is loaded. Some revisions have a switch to disable, and others one to enable."""
    envs = sys.modules.get("fastvideo.envs")
    if (enable := getattr(envs, "FASTVIDEO_ENABLE_FUSED_NORM", None)) is not None:
        return not enable.get()
    return bool(getattr(envs, "FASTVIDEO_DISABLE_FUSED_NORM", False))


def _is_wide(residual: Tensor, gate: object) -> bool:
    return isinstance(gate, Tensor) and gate.dtype == torch.float32 and residual.dtype != torch.float64


def _residual_operands(residual: Any, x: Any, gate: Any, shift: Any, scale: Any, module: Any) -> _Operands:
    op = "fused_residual_norm_mod"
    tables = {"gate": gate} if isinstance(gate, Tensor) else {}
    if not tables and not (isinstance(gate, (int, float)) and gate == 1):
        raise ValueError(f"{op}: gate must be a tensor or the number 1, not {gate!r}")
    if (shift is None) != (scale is None):
        raise ValueError(f"{op}: shift and scale must both be tensors or both be None")
    if shift is not None:
        tables |= {"shift": shift, "scale": scale}
    tensors = _broadcasting(op, "residual", residual, {"x": x, **tables})

    if isinstance(module, nn.LayerNorm):
        norm: Norm | None = _layer_norm(module, x)
    elif isinstance(module, nn.Module):
        dtype = torch.float32 if _is_wide(residual, gate) else residual.dtype
        norm = Norm.from_module(module, dtype) if type(module) is nn.RMSNorm else recognised(module, dtype, None)
    else:
        raise TypeError(f"{op}: norm must be an nn.Module, not {type(module).__name__}")
    if norm is None:
        raise ValueError(f"{op}: norm is a {type(module).__name__}, which Norm.from_module does not know")
    _check_norm(op, module, norm, "residual", residual)
    return norm, tensors


def _norm_operands(x: Any, shift: Any, scale: Any, module: Any, widened: bool) -> _Operands:
    op = "fused_norm_mod"
    tensors = _broadcasting(op, "x", x, {"shift": shift, "scale": scale})
    if not isinstance(module, nn.LayerNorm):
        raise TypeError(f"{op}: norm must be an nn.LayerNorm, not {type(module).__name__}")
    _check_norm(op, module, norm := _layer_norm(module, x, widened), "x", x)
    return norm, tensors


def _layer_norm(module: nn.LayerNorm, x: Tensor, widened: bool = False) -> Norm:
    """Under a GPU's autocast PyTorch's own class returns fp32, whereas FastVideo's subclass casts back."""
    widened = widened or (x.is_cuda and x.itemsize == 2 and autocasts("cuda") and is_pytorchs(module, nn.LayerNorm))
    return Norm("layer", module.weight, module.bias, module.eps, upcast=widened)


def _broadcasting(op: str, leader: str, stream: Any, others: dict[str, Any]) -> dict[str, Tensor]:
    """All of them, checked. If one has a row per frame, they are viewed as [B, F, S / F, H]."""
    check_tensors(op, {leader: stream, **others})
    require_rank(op, leader, stream, "[B, S, H]")
    if any(t.ndim == 4 for t in others.values()):
        return dict(zip((leader, *others), by_frames(op, stream, others, lambda t: t), strict=True))
    for name, t in others.items():
        check_fits(op, name, t.shape, leader, tuple(stream.shape))
    return {leader: stream, **others}


def _check_norm(op: str, module: nn.Module, norm: Norm, leader: str, stream: Tensor) -> None:
    parameters = {f"norm.{name}": t for name, t in (("weight", norm.weight), ("bias", norm.bias)) if t is not None}
    check_tensors(op, {leader: stream, **parameters}, leader)
    for width in (width_of(module), *(t.numel() for t in parameters.values())):
        if width is not None and width != stream.shape[-1]:
            raise ValueError(f"{op}: norm has width {width}, but {leader} has shape {list(stream.shape)}")
