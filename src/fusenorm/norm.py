"""`Norm`: which norm to apply, and the PyTorch code that defines its bits."""

from __future__ import annotations

import copy
import itertools
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .expressions import expression_of

Kind = Literal["layer", "rms", "rms_unfused"]
KINDS: tuple[Kind, ...] = ("layer", "rms", "rms_unfused")
_LAYER_NORM, _RMS_NORM = nn.LayerNorm.forward, nn.RMSNorm.forward


@dataclass(frozen=True)
class Norm:
    """A norm over the last dimension. `kind` names the PyTorch code whose bits it gives.

    Args:
        kind: "layer" is `F.layer_norm`, "rms" is `F.rms_norm`, and "rms_unfused" is pow, mean and rsqrt written out.
        weight: Multiplies the result.
        bias: Is added to the result. Not with "rms".
        eps: Is added to the variance.
        upcast: The result stays fp32 until the operation's final cast (Wan, Gemma).
        unit_offset: Multiply by 1 + weight (Gemma).
    """

    kind: Kind = field(hash=False)  # torch.compile in 2.11 hashes an instance before its fields are set
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-6
    upcast: bool = False
    unit_offset: bool = False

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"Norm: kind must be one of {KINDS}, not {self.kind!r}")
        if self.kind == "rms" and self.bias is not None:
            raise ValueError("Norm: kind 'rms' takes no bias, since F.rms_norm has none")
        if self.unit_offset and self.weight is None:
            raise ValueError("Norm: unit_offset needs a weight")
        if not isinstance(self.eps, (int, float)):
            raise TypeError(f"Norm: eps must be a number, not {type(self.eps).__name__}")

    def __call__(self, x: Tensor) -> Tensor:
        """The norm of x in plain PyTorch."""
        weight, bias = self.weight, self.bias
        if self.upcast:
            x, weight, bias = x.float(), _fp32(weight), _fp32(bias)
        if self.unit_offset and weight is not None:
            weight = 1 + weight
        if self.kind == "rms_unfused":
            y = (x * (x.float().pow(2).mean(-1, keepdim=True) + self.eps).rsqrt()).to(x.dtype)
            y = y if weight is None else y * weight
            return y if bias is None else y + bias
        dtype = x.dtype
        if any(t is not None and t.dtype != dtype for t in (weight, bias)):
            x, weight, bias = x.float(), _fp32(weight), _fp32(bias)
        if self.kind == "layer":
            return F.layer_norm(x, x.shape[-1:], weight, bias, self.eps).to(dtype)
        return F.rms_norm(x, x.shape[-1:], weight, self.eps).to(dtype)

    @staticmethod
    def from_module(module: nn.Module, dtype: torch.dtype | None = None) -> Norm:
        """The `Norm` that gives a module's bits. It shares the module's parameters, and runs none of its hooks.

        Beyond `nn.LayerNorm` and `nn.RMSNorm`, a module is recognised by the operations that its `forward` runs.
        That takes milliseconds, so convert such a module once.

        Args:
            module: A norm over the last dimension.
            dtype: The dtype of its input. Some written-out norms round differently when that is not the weight's.
                By default it is the weight's if that has 16 bits, and otherwise any.

        Raises:
            ValueError: No `Norm` gives the module's bits.
        """
        if not isinstance(module, nn.Module):
            raise TypeError(f"norm must be a Norm or an nn.Module, not {type(module).__name__}")
        width = width_of(module)
        forward = type(module).forward
        if isinstance(module, nn.LayerNorm) and forward is _LAYER_NORM:
            return Norm("layer", module.weight, module.bias, module.eps)
        if isinstance(module, nn.RMSNorm) and forward is _RMS_NORM:
            eps = module.eps
            if eps is None:
                known = dtype or (torch.float32 if module.weight is None else module.weight.dtype)
                eps = torch.finfo(torch.promote_types(known, torch.float32)).eps
            return ModuleRMSNorm("rms", module.weight, None, eps)
        return _recognise(module, dtype, width or 8)


class ModuleRMSNorm(Norm):
    """`nn.RMSNorm`. Given a weight of another dtype than x, it sums in the written-out order and rounds once."""

    def __call__(self, x: Tensor) -> Tensor:
        if self.upcast or self.unit_offset:
            return super().__call__(x)
        return F.rms_norm(x, x.shape[-1:], self.weight, self.eps)


class RoundedNorm(Norm):
    """A module that computes in fp32 and casts back itself, ahead of any modulation: Gemma's, or `FP32LayerNorm`."""

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x).to(x.dtype)


def width_of(module: nn.Module) -> int | None:
    """The width that a norm module says it is for."""
    shape = getattr(module, "normalized_shape", None)
    if not isinstance(shape, (tuple, list)):
        return shape if isinstance(shape, int) else None
    if len(shape) != 1:
        raise ValueError(f"norm: {module} normalises over more than the last dimension")
    return int(shape[0])


def _recognise(module: nn.Module, dtype: torch.dtype | None, width: int) -> Norm:
    """Find the `Norm` that runs the same operations as the module."""
    found = {name: getattr(module, name, None) for name in ("weight", "bias")}
    weight, bias = (t if isinstance(t, Tensor) else None for t in found.values())
    if dtype is None and weight is not None and weight.itemsize == 2:
        dtype = weight.dtype
    dtypes = [dtype] if dtype else [torch.bfloat16, torch.float16, torch.float32]
    width = weight.shape[-1] if weight is not None and weight.ndim else width
    problem = f"norm: {type(module).__name__} runs operations that no Norm reproduces"

    def run_module(x: Tensor, w: Tensor | None, b: Tensor | None) -> Tensor:
        twin = copy.copy(module)
        vars(twin).update(weight=w, bias=b)  # found ahead of the parameters, which the twin shares with the module
        y: Tensor = type(module).forward(twin, x)
        return y

    def run_norm(norm: Norm, x: Tensor, w: Tensor | None, b: Tensor | None) -> Tensor:
        return replace(norm, weight=w, bias=b)(x)

    try:
        wanted = [expression_of(run_module, width, d, weight, bias) for d in dtypes]
    except Exception as error:
        raise ValueError(f"{problem} ({error})") from error
    for cls, kind, upcast, unit_offset in itertools.product((Norm, RoundedNorm), KINDS, (False, True), (False, True)):
        if (kind == "rms" and bias is not None) or (unit_offset and weight is None):
            continue
        if kind != "rms_unfused" and any(t is not None and t.shape != (width,) for t in (weight, bias)):
            continue
        for eps in wanted[0].numbers:
            norm = cls(kind, weight, bias, eps, upcast, unit_offset)
            got = (expression_of(partial(run_norm, norm), width, d, weight, bias) for d in dtypes)
            if all(a == b for a, b in zip(got, wanted, strict=True)):
                return norm
    raise ValueError(problem)


def _fp32(t: Tensor | None) -> Tensor | None:
    return None if t is None else t.float()
