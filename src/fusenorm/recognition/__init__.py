"""Finding the `Norm` that runs the same operations as a module."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..expressions import apart
from ..norm import ModuleRMSNorm, Norm, width_of
from ..tracing import constant, fixed
from .attributes import Reads, setting, tensor_names, tensors_of
from .likeness import traced_search
from .search import search

__all__ = ["Reads", "is_pytorchs", "norm_of_module", "setting", "tensor_names", "tensors_of"]

_OWN_MODULES = __name__.partition(".")[0] + ".nn"


def is_pytorchs(module: nn.Module, cls: type[nn.Module]) -> bool:
    """Whether the module has the `forward` that PyTorch gave this class, or that of its twin in `fusenorm.nn`."""
    return (_traced_has_forward if is_dynamo_compiling() else _has_forward)(type(module), cls)


def _has_forward(own: type[nn.Module], cls: type[nn.Module]) -> bool:
    forward = own.forward
    home = getattr(forward, "__globals__", {}).get("__name__")
    return issubclass(own, cls) if home == _OWN_MODULES else forward is cls.forward and home == cls.__module__


_traced_has_forward = constant(_has_forward)


def norm_of_module(
    module: nn.Module, dtype: torch.dtype | None, shape: Sequence[int] | None = None, reads: Reads | None = None
) -> Norm:
    """`Norm.from_module`. It notes in `reads` which attributes the outcome depends on.

    Given the input's shape, it accepts only a module whose call can be skipped unnoticed. That rules out one which
    sets an attribute, reads one that is not a `setting`, or asks for more than its input's dtype, rank and width.
    """
    width = width_of(module)
    if is_pytorchs(module, nn.LayerNorm) or is_pytorchs(module, nn.RMSNorm):
        own: Any = module
        if isinstance(module, nn.LayerNorm):
            return Norm("layer", own.weight, own.bias, own.eps)
        known = dtype or (torch.float32 if own.weight is None else own.weight.dtype)
        eps = torch.finfo(torch.promote_types(known, torch.float32)).eps if own.eps is None else own.eps
        return ModuleRMSNorm("rms", own.weight, None, eps)
    names = tensor_names(module)
    shape = None if shape is None else (*(2,) * (len(shape) - 1), fixed(shape[-1]))
    if is_dynamo_compiling():
        if (norm := traced_search(module, names, dtype, shape, fixed(width))) is not None:
            return norm
        if shape is not None:
            raise ValueError("norm: the module cannot be recognised while it is compiled")
    return apart(partial(search, module, names, dtype, shape, width, {} if reads is None else reads))
