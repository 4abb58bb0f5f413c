"""Running a module on stand-ins, and each candidate `Norm` after it, until their operations match."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..expressions import expression_of, stand_in
from ..norm import KINDS, NarrowedNorm, Norm, RoundedNorm
from .attributes import OPAQUE, Reads, setting, tensors_of


def search(
    module: nn.Module, names: Sequence[str],
    dtype: torch.dtype | None, shape: Sequence[int] | None, width: int | None, reads: Reads,
) -> Norm:  # fmt: skip
    weight, bias = tensors_of(module, names)
    if dtype is None and weight is not None and weight.itemsize == 2:
        dtype = weight.dtype
    width = shape[-1] if shape else weight.shape[-1] if weight is not None and weight.ndim else width or 8
    inputs = [
        {"x": stand_in((*(2,) * (len(shape) - 1 if shape else 2), width), d)}
        | {name: None if t is None else stand_in(t.shape, t.dtype) for name, t in (("weight", weight), ("bias", bias))}
        for d in ([dtype] if dtype else [torch.bfloat16, torch.float16, torch.float32])
    ]
    problem, strict = f"norm: {type(module).__name__} runs operations that no Norm reproduces", shape is not None
    try:
        wanted = [expression_of(partial(_run_module, module, names, strict, reads), each, strict) for each in inputs]
        for norm in _candidates(weight, bias, width, wanted[0].numbers):
            found = (expression_of(partial(_run_norm, norm), each) for each in inputs)
            if all(a == b for a, b in zip(found, wanted, strict=True)):
                return norm
    except Exception as error:
        raise ValueError(f"{problem} ({error})") from error
    raise ValueError(problem)


def _candidates(weight: Tensor | None, bias: Tensor | None, width: int, numbers: Sequence[float]) -> Iterator[Norm]:
    vectors = all(t is None or t.shape == (width,) for t in (weight, bias))
    for cls, kind, upcast, unit_offset in itertools.product((Norm, RoundedNorm), KINDS, (False, True), (False, True)):
        if (vectors or kind == "rms_unfused") and (kind != "rms" or bias is None):
            possible = weight is not None or not unit_offset
            yield from (cls(kind, weight, bias, eps, upcast, unit_offset) for eps in numbers if possible)
    if weight is not None:
        yield from (NarrowedNorm("rms_unfused", weight, bias, eps) for eps in numbers)


def _run_norm(norm: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return replace(norm, weight=weight, bias=bias)(x)


def _run_module(
    module: nn.Module, names: Sequence[str], strict: bool, reads: Reads, x: Tensor, *tensors: Tensor | None
) -> Any:
    """Run its `forward` on a twin that has the stand-ins, and that passes on every other read."""
    own: dict[str, Any] = {name: t for name, t in zip(names, tensors, strict=True) if t is not None}
    own["__class__"], objections = type(module), []  # which is how `super()` and `isinstance` know it

    class Twin:
        def __getattribute__(self, name: str) -> Any:
            if name in own:
                return own[name]
            reads[name] = setting(module, name)
            if strict and reads[name] is OPAQUE:
                objections.append(f"it reads {name}")
                raise ValueError(objections[0])
            value = getattr(module, name)
            return MethodType(value.__func__, self) if inspect.ismethod(value) and value.__self__ is module else value

        def __setattr__(self, name: str, value: Any) -> None:
            own[name] = value
            objections.append(f"it sets {name}")

    y = type(module).forward(Twin(), x)
    if strict and objections:
        raise ValueError(objections[0])
    return y
