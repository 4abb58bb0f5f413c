"""Which `Norm` stands for a call of a module. Every call asks, so the outcome of recognition is cached."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..norm import ModuleRMSNorm, Norm, RoundedNorm, as_run, norm_of_module, width_of
from ..recognition.attributes import Reads, setting, tensor_names, tensors_of
from ..recognition.modules import is_pytorchs
from ..runtime.cache import MOST_ENTRIES, remember
from ..runtime.device import DTYPES
from ..runtime.dynamo import autocasts, constant
from ..runtime.overrides import ROW_NORMS, override_among
from ..runtime.private import foreign_mode
from ..runtime.trace import record_fallback
from ..sites.slots import is_plain, members


class _Recipe(NamedTuple):
    """The outcome for modules with these settings. It has no tensors, which offloading replaces."""

    settings: tuple[tuple[str, object], ...]
    make: Callable[[Tensor | None, Tensor | None], Norm] | None


_WIDE_RMS = Norm("rms", upcast=True)  # autocast cannot change it, so only a mode or an override stands in its way
_PYTORCHS = (nn.RMSNorm, nn.LayerNorm)
_DEVICES = ("cpu", "cuda")
_recipes: dict[tuple[Any, ...], list[_Recipe]] = {}


def recognised(module: nn.Module, dtype: torch.dtype, shape: Sequence[int] | None) -> Norm | None:
    """`norm_of_module`, or None where that raises. Modules of one class with the same settings share the answer."""
    if is_dynamo_compiling() or (isinstance(module, _PYTORCHS) and any(is_pytorchs(module, c) for c in _PYTORCHS)):
        return _attempt(module, dtype, shape, {})
    tensors = tensors_of(module, names := tensor_names(module))
    kinds = [None if t is None else (t.shape, t.dtype) for t in tensors]
    # The class of a parametrized module refers to the module, so it is held weakly.
    cls, forward = weakref.ref(type(module)), type(module).forward
    code = getattr(forward, "__code__", None)
    key = (cls, forward, code, dtype, shape and (len(shape), int(shape[-1])), names, *kinds)
    for settings, make in _recipes.get(key, ()):
        for name, value in settings:  # a generator would cost as much as the comparisons
            if setting(module, name) != value:
                break
        else:
            return make(*tensors) if make else None

    reads = {"normalized_shape": setting(module, "normalized_shape")}
    if (norm := _attempt(module, dtype, shape, reads)) is None:
        make = None
    else:
        make = functools.partial(type(norm), norm.kind, eps=norm.eps, upcast=norm.upcast, unit_offset=norm.unit_offset)
    remember(_recipes, key, [*_recipes.get(key, ()), _Recipe(tuple(reads.items()), make)][-MOST_ENTRIES:])
    return norm


def _attempt(module: nn.Module, dtype: torch.dtype, shape: Sequence[int] | None, reads: Reads) -> Norm | None:
    try:
        fits = shape is None or (width := width_of(module)) is None or width == shape[-1]
        return norm_of_module(module, dtype, shape, reads) if fits else None
    except (TypeError, ValueError):
        return None


def norm_for(module: nn.Module, x: Tensor, dtype: torch.dtype | None = None) -> Norm | str:
    """The `Norm` that gives what the module's `forward` gives for x, cast to `dtype`, or why there is none."""
    if (usual := _usual_norm(module, x, dtype)) is not None:
        return usual
    uncast, dtype = dtype is None, dtype or x.dtype
    norm = recognised(module, dtype, x.shape) if x.ndim and x.is_floating_point() and dtype != torch.float64 else None
    if norm is None:
        return f"it is not a norm that fusenorm knows, for input of {dtype}"
    if uncast and type(norm) is ModuleRMSNorm and autocasts(x.device.type) and (found := _autocast_rms_norm(norm, x)):
        return found
    return as_run(norm, x, dtype, norm.kind == "layer" and is_pytorchs(module, nn.LayerNorm))


def _autocast_rms_norm(norm: Norm, x: Tensor) -> Norm | None:
    """What `nn.RMSNorm` computes under autocast. Newer releases of PyTorch widen it to fp32, as they do LayerNorm."""
    widened = _autocast_widens_rms_norm(x.device.type)
    if widened is None or not isinstance(as_run(_WIDE_RMS, x, x.dtype, False), Norm):
        return None
    if widened or norm.weight is None or norm.weight.dtype == x.dtype:
        return Norm("rms", norm.weight, None, norm.eps, upcast=widened is True)
    # With a weight of another dtype, PyTorch writes it out in fp32. It has rules of its own for other strides.
    return RoundedNorm("rms_unfused", norm.weight, None, norm.eps, upcast=True) if x.is_contiguous() else None


@constant
@functools.cache
def _autocast_widens_rms_norm(device: str) -> bool | None:
    """None if that cannot be told."""
    has_kernel = getattr(torch._C, "_dispatch_has_kernel_for_dispatch_key", None)
    return has_kernel("aten::rms_norm", f"Autocast{device.upper()}") if has_kernel and device in _DEVICES else None


def _usual_norm(module: Any, x: Tensor, cast: torch.dtype | None) -> Norm | None:
    """A shortcut for the commonest calls: of PyTorch's own classes, with no autocast. None if this call is another."""
    cls = type(module)
    if is_dynamo_compiling() or cls not in _PYTORCHS or not is_pytorchs(module, cls) or _is_autocast(x):
        return None
    dtype, eps = x.dtype, module.eps
    if dtype not in DTYPES or type(eps) is not float or not x.ndim or module.normalized_shape != (x.shape[-1],):
        return None
    if cls is nn.RMSNorm:
        # Some rewrites go on to spell it in another way, which a mode or an override could tell.
        plain = (cast is None or cast in DTYPES) and not (foreign_mode() or override_among(ROW_NORMS["rms"], x.device))
        return ModuleRMSNorm("rms", members(module, ("weight",))[0], None, eps) if plain else None
    weight, bias = members(module, ("weight", "bias"))
    alike = cast is None and (weight is None or weight.dtype == dtype) and (bias is None or bias.dtype == dtype)
    return Norm("layer", weight, bias, eps) if alike else None


def _is_autocast(x: Tensor) -> bool:
    """`autocasts` for x's device, at a fraction of the cost for a CUDA or CPU tensor. Not for traced code."""
    if x.is_cuda or x.is_cpu:
        return torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")
    return autocasts(x.device.type)


def bypass(module: nn.Module | None, x: Tensor, dtype: torch.dtype | None = None) -> Norm | None:
    """The `Norm` to fuse in place of calling the module on x. None if it has to be called, and `trace` is told why."""
    if module is None or type(module) is nn.Identity:
        return None
    found = norm_for(module, x, dtype) if is_plain(module) else "it has hooks, or its forward was replaced"
    if isinstance(found, Norm):
        return found
    record_fallback(type(module).__name__, found)
    return None
