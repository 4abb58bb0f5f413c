"""Recognising a module: by its class if it is PyTorch's own, and otherwise by the operations that it runs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..runtime.dynamo import constant, fixed
from .attributes import Reads, tensor_names
from .expressions import run_in_clean_thread
from .replica import traced_search
from .search import Candidates, search

_OWN_MODULES = __name__.partition(".")[0] + ".nn"
_SCRIPTED = getattr(torch.jit, "ScriptModule", ())  # PyTorch is removing TorchScript


def is_scripted(module: nn.Module) -> bool:
    """Such a module has no Python `forward` to read, and takes no hooks."""
    return isinstance(module, _SCRIPTED)


def is_pytorchs(module: nn.Module, cls: type[nn.Module]) -> bool:
    """Whether the module has the `forward` that PyTorch gave this class, or that of its subclass in `fusenorm.nn`."""
    return (_traced_has_forward if is_dynamo_compiling() else _has_forward)(type(module), cls)


def _has_forward(own: type[nn.Module], cls: type[nn.Module]) -> bool:
    forward = own.forward
    home = getattr(forward, "__globals__", {}).get("__name__")
    return issubclass(own, cls) if home == _OWN_MODULES else forward is cls.forward and home == cls.__module__


_traced_has_forward = constant(_has_forward)


def has_own_call(module: nn.Module) -> bool:
    """Whether calling it may do more than run its hooks and its `forward`."""
    return (_traced_has_own_call if is_dynamo_compiling() else _has_own_call)(type(module)) is True


def _has_own_call(cls: type[nn.Module]) -> bool:
    return cls.__call__ is not nn.Module.__call__


_traced_has_own_call = constant(_has_own_call)


def recognise(
    module: nn.Module, candidates: Candidates,
    dtype: torch.dtype | None, shape: Sequence[int] | None, width: int | None, reads: Reads | None,
) -> Any:  # fmt: skip
    """The first candidate that runs the same operations as the module. Raises `ValueError` if none does.

    Args:
        module: Has one input, and at most a weight and a bias.
        candidates: Yields the functions to try.
        dtype: The input's. None means the weight's if that has 16 bits, and otherwise that any must do.
        shape: The input's. With one, the module is accepted only if its call can be skipped unnoticed. That rules out
            one that sets an attribute, reads one that is not a `setting`, or asks for a device.
        width: The input's last size, where neither `shape` nor the weight gives it.
        reads: Receives the attributes and other variables that the outcome depends on.
    """
    names = tensor_names(module)
    shape = None if shape is None else (*(2,) * (len(shape) - 1), fixed(shape[-1]))
    if is_dynamo_compiling():
        if (found := traced_search(module, names, candidates, dtype, shape, fixed(width))) is not None:
            return found
        if shape is not None:
            raise ValueError("norm: the module cannot be recognised while it is compiled")
    return run_in_clean_thread(
        partial(search, module, names, candidates, dtype, shape, width, {} if reads is None else reads)
    )
