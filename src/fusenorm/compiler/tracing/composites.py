"""Keeping tracing from rewriting an operator before the allow-list has seen it.

While it traces, PyTorch puts Python functions in place of some of ATen's composite operators. They compute the same
thing from other kernels, or return a copy where ATen returns its input. So they are taken out meanwhile, but for those
that only arrange ATen's own calls.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, _meta_registrations
from torch._C import DispatchKey
from torch._decomp import decompositions
from torch._higher_order_ops import effects
from torch._library.effects import EffectType
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ...runtime.replacing import replaced
from ..passes.batch_norms import NORMALISE_BATCH
from ..passes.nodes import aten

_KEYS = DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd
_KEPT = (
    "matmul", "broadcast_tensors", "unsafe_chunk", "tensor_split", "one_hot", "pad_sequence", "empty",
    "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm",  # these write to their statistics without saying so
)  # fmt: skip

_VALUES_ALONE: dict[Any, Callable[..., Any]] = {
    aten.linalg_svdvals.default: lambda x, driver=None: aten._linalg_svd(x, False, False, driver=driver)[1],
    aten.linalg_eigvalsh.default: lambda x, UPLO="L": aten._linalg_eigh(x, UPLO, False)[0],
    aten.linalg_eigvals.default: aten._linalg_eigvals,
}

_pytorchs_grouped_product = _meta_registrations._meta_grouped_mm_common
_active = False  # Dynamo compiles one frame at a time


@contextlib.contextmanager
def as_aten_has_them() -> Iterator[None]:
    global _active
    if _active:
        yield
        return
    saved = {op: dict(op.py_kernels) for op in _replaced()}
    try:
        _active = True
        for op, kernels in saved.items():
            _set(op, {key: kernel for key, kernel in kernels.items() if key not in _KEYS} | _stand_ins(op, kernels))
        grouped = replaced(_meta_registrations, "_meta_grouped_mm_common", _grouped_product)
        with replaced(decompositions, "should_fold", _folds), grouped, _linear_algebra_errors_kept():
            yield
    finally:
        _active = False
        for op, kernels in saved.items():
            _set(op, kernels)


@contextlib.contextmanager
def _linear_algebra_errors_kept() -> Iterator[None]:
    """The operator that raises them has no result, so PyTorch 2.11 would drop it from the graph."""
    check = aten._linalg_check_errors.default
    registration = None if effects._get_effect(check) else effects._register_effectful_op(check, EffectType.ORDERED)
    try:
        yield
    finally:
        if registration is not None:
            registration.destroy()


def _set(op: Any, kernels: dict[Any, Any]) -> None:
    op.py_kernels.clear()
    op.py_kernels.update(kernels)
    op._dispatch_cache.clear()


@functools.cache
def _replaced() -> list[Any]:
    """The namespace lists the operators that Python has named, as it must have to register a function for one."""
    packets = [getattr(aten, name) for name in list(aten) if name not in _KEPT]
    found = [getattr(packet, overload) for packet in packets for overload in list(packet)]
    return list(
        dict.fromkeys(
            [*(op for op in found if op.py_kernels.keys() & {*_KEYS}), aten.batch_norm.default, *_VALUES_ALONE]
        )
    )


def _stand_ins(op: Any, kernels: dict[Any, Any]) -> dict[Any, Callable[..., Any]]:
    if op is aten.batch_norm.default:
        return dict.fromkeys(_KEYS, _batch_norm)
    if "upsample" in op.__name__ and op._overloadname == "vec":
        return dict.fromkeys(_KEYS, functools.partial(_interpolate, op))
    if op in _VALUES_ALONE:
        return dict.fromkeys(_KEYS, functools.partial(_values_alone, op))
    return {}


def _folds(a: Tensor, b: Tensor, has_out: bool) -> bool:
    """Whether ATen's `matmul` makes one product of a batch. Its Python copy decides in another way for some strides."""
    large, small = (a, b) if a.ndim >= b.ndim else (b.mT, a)
    if large.ndim < 3 or small.ndim > 2:
        return False
    if small.requires_grad and not has_out:
        return True
    if a.ndim == 2:
        return False
    joined = (large.stride(i) == large.stride(i + 1) * large.shape[i + 1] for i in range(large.ndim - 2))
    return guard_or_false(large.numel() == 0) or all(map(guard_or_false, joined))


def _grouped_product(a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The layout of a mixture's product. PyTorch's function for that takes only bf16, unlike ATen's kernel."""
    if args or kwargs.get("scale_a") is not None or a.dtype != b.dtype or a.dtype == torch.bfloat16:
        return _pytorchs_grouped_product(a, b, *args, **kwargs)
    dtype = kwargs.get("out_dtype") or a.dtype
    return _meta_registrations._create_grouped_mm_output_tensor(a, b, kwargs.get("offs"), dtype)


def _values_alone(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """ATen takes a traced tensor to need a gradient. It would then compute the vectors too, by another algorithm."""
    if torch.is_grad_enabled() and x.requires_grad:
        return op._op_dk(DispatchKey.CompositeImplicitAutograd, x, *args, **kwargs)
    return _VALUES_ALONE[op](x, *args, **kwargs)


def _interpolate(op: Any, x: Tensor, size: Any, *rest: Any) -> Tensor:
    """ATen's composite would fix dynamic sizes. A fake result of few channels loses the layout that a GPU's keeps."""
    *corners, factors = rest
    size = decompositions.upsample_compute_output_size(x.shape, size, factors)
    options, layout = (size, *corners, *(factors or [None] * len(size))), suggest_memory_format(x)
    y: Tensor = op.overloadpacket.default(x, *options)
    if not y.is_contiguous(memory_format=layout):
        y = op.overloadpacket.default(x.contiguous(), *options).contiguous(memory_format=layout)
    return y


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *options: Any) -> Any:
    """With no gradient, ATen chooses between cuDNN's kernel and its own when the graph runs."""
    if not training or (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias))):
        arguments = x, weight, bias, mean, variance, training, *options
        return aten.batch_norm.default._op_dk(DispatchKey.CompositeImplicitAutograd, *arguments)
    running = [t for t in (mean, variance) if t is not None]
    y, *updated = NORMALISE_BATCH(x, weight, bias, running, *options)
    for statistic, new in zip(running, updated, strict=True):
        statistic.detach().copy_(new)
    return y
