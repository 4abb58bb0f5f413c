"""`Norm`: which norm to apply, and the PyTorch code that defines its bits."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .recognition.attributes import Reads
from .recognition.modules import has_own_call, is_pytorchs, recognise
from .runtime.dynamo import autocasts
from .runtime.overrides import ROW_NORMS, override_among
from .runtime.private import checkpointing, foreign_mode

Kind = Literal["layer", "rms", "rms_unfused"]
KINDS: tuple[Kind, ...] = ("layer", "rms", "rms_unfused")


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
        if has_own_call(module):
            raise ValueError(f"norm: {type(module).__name__} has a __call__ of its own, which a Norm would skip")
        return norm_of_module(module, dtype)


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


class NarrowedNorm(Norm):
    """A written-out RMSNorm that rounds to its weight's dtype, and not to its input's: T5's, on an fp32 stream."""

    def __call__(self, x: Tensor) -> Tensor:
        assert self.weight is not None
        y = Norm("rms_unfused", eps=self.eps, upcast=True)(x).to(self.weight.dtype) * self.weight
        return y if self.bias is None else y + self.bias


FUSABLE = (Norm, ModuleRMSNorm, RoundedNorm, NarrowedNorm)


def norm_of_module(
    module: nn.Module, dtype: torch.dtype | None, shape: Sequence[int] | None = None, reads: Reads | None = None
) -> Norm:
    """`Norm.from_module`. For `shape` and `reads`, see `recognise`."""
    width = width_of(module)
    if is_pytorchs(module, nn.LayerNorm) or is_pytorchs(module, nn.RMSNorm):
        own: Any = module
        if isinstance(module, nn.LayerNorm):
            return Norm("layer", own.weight, own.bias, own.eps)
        known = dtype or (torch.float32 if own.weight is None else own.weight.dtype)
        eps = torch.finfo(torch.promote_types(known, torch.float32)).eps if own.eps is None else own.eps
        return ModuleRMSNorm("rms", own.weight, None, eps)
    norm: Norm = recognise(module, _candidates, dtype, shape, width, reads)
    return norm


def _candidates(weight: Tensor | None, bias: Tensor | None, width: int, numbers: Sequence[float]) -> Iterator[Norm]:
    vectors = all(t is None or t.shape == (width,) for t in (weight, bias))
    for cls, kind, upcast, unit_offset in itertools.product((Norm, RoundedNorm), KINDS, (False, True), (False, True)):
        if (vectors or kind == "rms_unfused") and (kind != "rms" or bias is None):
            possible = weight is not None or not unit_offset
            yield from (cls(kind, weight, bias, eps, upcast, unit_offset) for eps in numbers if possible)
    if weight is not None:
        yield from (NarrowedNorm("rms_unfused", weight, bias, eps) for eps in numbers)


def as_run(norm: Norm, x: Tensor, dtype: torch.dtype, is_layer_norm: bool) -> Norm | str:
    """A module's norm under PyTorch's rules for autocast and mixed dtypes, or why no `Norm` follows those.

    The input is x, cast to `dtype`. `is_layer_norm` says that the module runs `nn.LayerNorm.forward`.
    """
    # A mode or an override can tell the module's spelling from the `Norm`'s. A checkpoint's second pass has no mode.
    if (reason := foreign_mode()) and (is_dynamo_compiling() or not checkpointing()):
        return reason
    if not is_dynamo_compiling() and (reason := override_among(ROW_NORMS[norm.kind], x.device)):
        return reason
    if norm.kind == "rms_unfused" or norm.upcast:
        return norm  # autocast widens some operations, but these are fp32 already
    mixed = any(t is not None and t.dtype != dtype for t in (norm.weight, norm.bias))
    if autocasts(x.device.type):
        if dtype == torch.float32 and not mixed:
            return norm
        if x.is_cuda and is_layer_norm:
            return Norm("layer", norm.weight, norm.bias, norm.eps, upcast=True)
        return "autocast may change the dtype of its result"
    return "its weight has another dtype than its input" if mixed and is_layer_norm else norm


def saves_a_copy(norm: Norm, x: Tensor) -> bool:
    """Whether the stock module keeps a cast or contiguous copy of x for its backward, and not x itself."""
    if x.itemsize == 2 and (norm.upcast or norm.kind == "rms_unfused"):
        return True
    return (norm.weight is not None and norm.weight.dtype != x.dtype) or (norm.kind == "rms" and not x.is_contiguous())


def result_dtype(norm: Norm | None, dtype: torch.dtype) -> torch.dtype:
    """The dtype of `norm(x)`, given that of x."""
    if norm is None or type(norm) is RoundedNorm:
        return dtype
    if norm.upcast:
        return torch.float32
    if norm.kind == "rms_unfused":
        dtype = norm.weight.dtype if type(norm) is NarrowedNorm and norm.weight is not None else dtype
        return promoted(dtype, norm.weight, norm.bias)
    return dtype


def promoted(dtype: torch.dtype, *operands: Tensor | tuple[Tensor, Tensor] | None) -> torch.dtype:
    """The dtype that results from adding these to a tensor of `dtype`, or from multiplying by them."""
    for operand in operands:
        for t in operand if isinstance(operand, tuple) else (operand,):
            dtype = dtype if t is None or t.dtype == dtype else torch.promote_types(dtype, t.dtype)
    return dtype


def width_of(module: nn.Module) -> int | None:
    """The width that a norm module says it is for."""
    shape = getattr(module, "normalized_shape", None)
    if not isinstance(shape, (tuple, list)):
        return shape if isinstance(shape, int) else None
    if len(shape) != 1:
        raise ValueError(f"norm: {module} normalises over more than the last dimension")
    return int(shape[0])


def _fp32(t: Tensor | None) -> Tensor | None:
    return None if t is None else t.float()
