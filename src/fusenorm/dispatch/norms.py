"""A `norm=` argument on its way to a kernel, for any operation that takes one.

It is split into plain options and two operands, named `weight` and `bias`, so that it can be part of a signature.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..eager.orders import MERGED_MEANS, NoKernelOrder, NormInput, is_misaligned, order_of
from ..kernels.spec import Formula, Order
from ..norm import FUSABLE, Kind, ModuleRMSNorm, NarrowedNorm, Norm, RoundedNorm, width_of
from ..runtime.layout import Shape
from ..runtime.overrides import ROW_NORMS, override_among
from .errors import OperandError
from .exactness import require
from .selfcheck import Check, Random

NORM_NAMES = {"weight": "norm.weight", "bias": "norm.bias"}  # for `Roles.names`


class NormOperands(Protocol):
    @property
    def x(self) -> Tensor: ...

    @property
    def weight(self) -> Tensor | None: ...

    @property
    def bias(self) -> Tensor | None: ...


class NormOptions(NamedTuple):
    """A `Norm` without its tensors, so that it can be a key."""

    cls: type[Norm]
    kind: Kind
    eps: float
    upcast: bool
    unit_offset: bool
    module_width: int | None  # the `normalized_shape` of the module that it came from, if any
    autocast: bool  # autocast is on, and may change what this norm computes

    def with_tensors(self, operands: NormOperands) -> Norm:
        return self.cls(self.kind, operands.weight, operands.bias, self.eps, self.upcast, self.unit_offset)


def norm_parts(norm: Norm | nn.Module | None, x: Tensor) -> tuple[Any, Tensor | None, Tensor | None]:
    """A `norm=` argument as the fields of `NormOptions`, its weight and its bias."""
    if norm is None:
        return None, None, None
    width, autocast = None, False
    if type(norm) is not Norm:
        if not isinstance(norm, Norm):
            width, norm = width_of(norm), Norm.from_module(norm, getattr(x, "dtype", None))
        if type(norm) not in FUSABLE:
            raise TypeError(f"norm is a {type(norm).__name__}, but subclasses of Norm cannot be fused")
        autocast = type(norm) is ModuleRMSNorm and torch.is_autocast_enabled("cuda")
    return (type(norm), norm.kind, norm.eps, norm.upcast, norm.unit_offset, width, autocast), norm.weight, norm.bias


def norm_of(options: Any, operands: NormOperands) -> Norm | None:
    return None if options.norm is None else NormOptions(*options.norm).with_tensors(operands)


def differentiated_norm(options: Any, gradient: bool) -> frozenset[str]:
    """For `Operation.replaces`. The "split" path calls an overridden norm, but its backward would not follow that."""
    return ROW_NORMS[NormOptions(*options.norm).kind] if gradient and options.norm else frozenset()


def check_norm(op: str, norm: NormOptions, operands: NormOperands, shape: Shape) -> None:
    if not shape:
        raise OperandError(f"{op}: x has no dimension to normalise")
    if norm.module_width is not None and norm.module_width != shape[-1]:
        raise OperandError(f"{op}: norm is a module of width {norm.module_width}, but x has shape {list(shape)}")
    if norm.kind == "rms_unfused":
        return  # its weight and bias broadcast like any other operand
    for field in ("weight", "bias"):
        t = getattr(operands, field)
        if t is not None and tuple(t.shape) != shape[-1:]:
            raise OperandError(
                f"{op}: norm.{field} has shape {list(t.shape)}, but x of shape {list(shape)} needs [{shape[-1]}]"
            )


def eager_dtype(options: Any, operands: NormOperands, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which PyTorch's own norm would get a stream of this dtype."""
    norm = NormOptions(*options.norm)
    mixed = any(t is not None and t.dtype != dtype for t in (operands.weight, operands.bias))
    return torch.float32 if mixed or norm.upcast or norm.kind == "rms_unfused" else dtype


def formula_of(options: NormOptions, operands: NormOperands, seen: NormInput) -> Formula:
    """How the kernel reproduces a norm. Raises `NoKernelOrder` if it cannot."""
    norm, x, width = options.with_tensors(operands), seen.sources[0], seen.shape[-1]
    if reason := override_among(ROW_NORMS[norm.kind], operands.x.device):
        raise NoKernelOrder(reason)
    if options.autocast:
        raise NoKernelOrder("under autocast, nn.RMSNorm returns fp32 in some releases of PyTorch")
    parameters = [t for t in (norm.weight, norm.bias) if t is not None]
    if any(t.shape != (width,) for t in parameters):
        raise NoKernelOrder("the norm's weight or bias is not one vector")
    dtype = torch.float32 if seen.once or norm.upcast else x.dtype
    mixed = any(t.dtype != dtype for t in parameters)
    kind = norm.kind
    if mixed and isinstance(norm, ModuleRMSNorm) and not (norm.upcast or norm.unit_offset):
        kind = "rms_unfused"

    if kind == "rms_unfused":
        if not seen.last_is_fastest():
            raise NoKernelOrder("PyTorch's mean sums in another order where the last dimension is not the fastest")
    else:
        if norm.bias is not None and norm.weight is None:
            raise NoKernelOrder("PyTorch rounds a bias with no weight irregularly")
        if kind == "rms" and seen.may_be_channels_last():
            raise NoKernelOrder("PyTorch's rms_norm runs other code for channels-last strides")
        given = torch.float32 if mixed else dtype
        passed_on = [None if seen.fresh else x, None if norm.unit_offset else norm.weight, norm.bias]
        if any(t is not None and t.dtype == given and is_misaligned(t) for t in passed_on):
            raise NoKernelOrder("PyTorch sums in another order where x, weight or bias is not aligned to 4 elements")
    order = order_on(operands.x.device, kind, width, math.prod(seen.shape[:-1]))
    if isinstance(norm, NarrowedNorm):
        return Formula(order, round_before_weight=True, once=seen.once, narrowed=True)
    rounded = isinstance(norm, RoundedNorm)
    return Formula(order, norm.upcast, norm.unit_offset, norm.kind == "rms_unfused", rounded, seen.once)


def order_on(device: torch.device, kind: str, width: int, rows: int) -> Order:
    """`order_of`, in the form that PyTorch has on this device. The order still needs its own self-check."""
    if kind != "layer":
        return order_of(kind, width, rows)
    return order_of(kind, width, rows, require(LAYER_NORM_FORM, device).verdict)


def _find_merged_mean(random: Random) -> str | None:
    """A row of eight fills two lanes. If each lane's four values are equal, the row's mean is one merge of the two."""
    means = random(256, 2, mean=0.0)
    found = torch.native_layer_norm(means.repeat_interleave(4, 1), [8], None, None, 1.0)[1].flatten()
    return next((form for form, merge in MERGED_MEANS.items() if torch.equal(merge(*means.T), found)), None)


LAYER_NORM_FORM = Check("LayerNorm's form", "LayerNorm", _find_merged_mean, assumed="weighted")
