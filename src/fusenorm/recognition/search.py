"""Running a module on stand-in tensors, and then each candidate, until their operations match."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .attributes import OPAQUE, Reads, setting, tensors_of
from .expressions import expression_of, stand_in

# Takes the module's weight and bias, the input's width, and the floats in the module's arithmetic.
# Each candidate that it yields is a callable dataclass with the fields `weight` and `bias`.
Candidates = Callable[[Tensor | None, Tensor | None, int, Sequence[float]], Iterable[Any]]
_WIDEST = 2**20  # operations on stand-ins make a few rows of real memory


def search(
    module: nn.Module, names: Sequence[str], candidates: Candidates,
    dtype: torch.dtype | None, shape: Sequence[int] | None, width: int | None, reads: Reads,
) -> Any:  # fmt: skip
    weight, bias = tensors_of(module, names)
    if dtype is None and weight is not None and weight.itemsize == 2:
        dtype = weight.dtype
    width = shape[-1] if shape else weight.shape[-1] if weight is not None and weight.ndim else width or 8
    rows = (2,) * (len(shape) - 1 if shape else 2)
    problem, strict = f"norm: {type(module).__name__} runs operations that no Norm reproduces", shape is not None
    if width > _WIDEST or any(t is not None and t.numel() > 2 ** len(rows) * width for t in (weight, bias)):
        raise ValueError(f"{problem} (its weight or bias is too large for one)")
    inputs = [
        {"x": stand_in((*rows, width), d)}
        | {name: None if t is None else stand_in(t.shape, t.dtype) for name, t in (("weight", weight), ("bias", bias))}
        for d in ([dtype] if dtype else [torch.bfloat16, torch.float16, torch.float32])
    ]
    run, classes = (
        partial(_run_module, module, names, strict, reads),
        [c for c in type(module).__mro__ if c not in nn.Module.__mro__],
    )
    try:
        wanted = [expression_of(run, each, strict, reads, classes) for each in inputs]
        for candidate in candidates(weight, bias, width, wanted[0].numbers):
            found = (expression_of(partial(_run_candidate, candidate), each) for each in inputs)
            if all(a == b for a, b in zip(found, wanted, strict=True)):
                return candidate
    except Exception as error:
        raise ValueError(f"{problem} ({error})") from error
    raise ValueError(problem)


def _run_candidate(candidate: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Any:
    return replace(candidate, weight=weight, bias=bias)(x)


class _Proxy:
    """It is given its two functions: a class made for each module would hold that module until a collection."""

    def __init__(self, read: Callable[[_Proxy, str], Any], write: Callable[[str, Any], None]) -> None:
        object.__setattr__(self, "functions", (read, write))

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "functions")[0](self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__getattribute__(self, "functions")[1](name, value)


def _run_module(
    module: nn.Module, names: Sequence[str], strict: bool, reads: Reads, x: Tensor, *tensors: Tensor | None
) -> Any:
    """Run its `forward` on a proxy, which has the stand-in tensors and records every other attribute that is read."""
    own: dict[str, Any] = {name: t for name, t in zip(names, tensors, strict=True) if t is not None}
    own["__class__"], objections = type(module), []  # so that `super()` and `isinstance` accept the proxy

    def read(proxy: _Proxy, name: str) -> Any:
        if name in own:
            return own[name]
        reads[name] = setting(module, name)
        if strict and reads[name] is OPAQUE:
            objections.append(f"it reads {name}")
            raise ValueError(objections[0])
        value = getattr(module, name)
        return MethodType(value.__func__, proxy) if inspect.ismethod(value) and value.__self__ is module else value

    def write(name: str, value: Any) -> None:
        own[name] = value
        objections.append(f"it sets {name}")

    y = type(module).forward(_Proxy(read, write), x)
    if strict and objections:
        raise ValueError(objections[0])
    return y
