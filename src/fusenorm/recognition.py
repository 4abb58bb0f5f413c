"""Finding the `Norm` that runs the same operations as a module."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .expressions import Hidden, expression_of, stand_in
from .norm import KINDS, ModuleRMSNorm, NarrowedNorm, Norm, RoundedNorm, width_of

SETTINGS = frozenset((bool, int, float, str, tuple, torch.dtype, torch.Size, type(None)))


def is_pytorchs(module: nn.Module, cls: type[nn.Module]) -> bool:
    """Whether the module has the `forward` that PyTorch gave this class."""
    forward = type(module).forward
    return forward is cls.forward and getattr(forward, "__globals__", {}).get("__name__") == cls.__module__


def tensor_names(module: nn.Module) -> tuple[str, str]:
    """What the module calls its weight and its bias."""
    others = [name for name, _ in module.named_parameters(recurse=False) if name not in ("weight", "bias")]
    weight = others.pop(0) if others and getattr(module, "weight", None) is None else "weight"
    return weight, others[0] if others and getattr(module, "bias", None) is None else "bias"


def tensors_of(module: nn.Module, names: Sequence[str]) -> list[Tensor | None]:
    return [t if isinstance(t := getattr(module, name, None), Tensor) else None for name in names]


def norm_of_module(module: nn.Module, dtype: torch.dtype | None, shape: Sequence[int] | None = None) -> Norm:
    """`Norm.from_module`.

    Given the input's shape, it accepts only a module whose call can be skipped unnoticed. That rules out one which
    changes its own state, reads more of it than `SETTINGS`, or asks for more than its input's dtype, rank and width.
    """
    width = width_of(module)
    if is_pytorchs(module, nn.LayerNorm) or is_pytorchs(module, nn.RMSNorm):
        own: Any = module
        if isinstance(module, nn.LayerNorm):
            return Norm("layer", own.weight, own.bias, own.eps)
        known = dtype or (torch.float32 if own.weight is None else own.weight.dtype)
        eps = torch.finfo(torch.promote_types(known, torch.float32)).eps if own.eps is None else own.eps
        return ModuleRMSNorm("rms", own.weight, None, eps)

    weight, bias = tensors_of(module, names := tensor_names(module))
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
        wanted = [expression_of(partial(_run_module, module, names, strict), each, strict) for each in inputs]
    except Exception as error:
        raise ValueError(f"{problem} ({error})") from error
    for norm in _candidates(weight, bias, width, wanted[0].numbers):
        if all(
            expression_of(partial(_run_norm, norm), each) == want for each, want in zip(inputs, wanted, strict=True)
        ):
            return norm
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


def _run_module(module: nn.Module, names: Sequence[str], strict: bool, x: Tensor, *tensors: Tensor | None) -> Any:
    twin = copy.copy(module)
    state = vars(twin)
    if strict:
        own = [name for name, value in state.items() if type(value) not in SETTINGS and name not in _MODULE_STATE]
        state.update({name: Hidden() for name in own})
    # These are found ahead of the parameters, which the twin shares with the module.
    state.update({name: t for name, t in zip(names, tensors, strict=True) if t is not None})
    before = dict(state)
    y = type(module).forward(twin, x)
    if strict and (len(state) != len(before) or any(state[name] is not value for name, value in before.items())):
        raise ValueError("it changes its own state")
    return y


_MODULE_STATE = frozenset(vars(nn.Module()))
