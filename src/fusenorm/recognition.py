"""Finding the `Norm` that runs the same operations as a module."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .expressions import apart, expression_of, stand_in
from .norm import KINDS, ModuleRMSNorm, NarrowedNorm, Norm, RoundedNorm, width_of
from .tracing import constant, constant_object, fixed

Reads = dict[str, object]  # the attributes that a module's `forward` read, as `setting` gives them

_PLAIN = frozenset((bool, int, float, str, torch.dtype, type(None)))
_MISSING, _OPAQUE = object(), object()


def is_pytorchs(module: nn.Module, cls: type[nn.Module]) -> bool:
    """Whether the module has the `forward` that PyTorch gave this class."""
    return (_traced_has_forward if is_dynamo_compiling() else _has_forward)(type(module), cls)


def _has_forward(own: type[nn.Module], cls: type[nn.Module]) -> bool:
    forward = own.forward
    return forward is cls.forward and getattr(forward, "__globals__", {}).get("__name__") == cls.__module__


_traced_has_forward = constant(_has_forward)


def setting(module: nn.Module, name: str) -> object:
    """An attribute in a form that can be kept and compared: a plain value, or a function of the class."""
    value = _attribute(module, name)
    if type(value) in _PLAIN or value is _MISSING:
        return value
    if isinstance(value, tuple):
        return value if all(type(item) in _PLAIN for item in value) else _OPAQUE
    function = getattr(value, "__func__", value)
    return function if inspect.isfunction(function) and name not in vars(module) else _OPAQUE


def _attribute(module: nn.Module, name: str) -> Any:
    """`getattr`, without the exception that `nn.Module` raises for a missing name. It runs on every patched call."""
    if is_dynamo_compiling():
        return getattr(module, name, None)
    cls, state = type(module), vars(module)
    if name in state or hasattr(cls, name) or cls.__getattr__ is not nn.Module.__getattr__:
        return getattr(module, name, _MISSING)
    for registry in ("_parameters", "_buffers", "_modules"):
        if registry not in state:
            return getattr(module, name, _MISSING)
        if name in state[registry]:
            return state[registry][name]
    return _MISSING


def tensor_names(module: nn.Module) -> tuple[str, str]:
    """What the module calls its weight and its bias."""
    others = [name for name in vars(module).get("_parameters", ()) if name not in ("weight", "bias")]
    weight = others.pop(0) if others and not hasattr(module, "weight") else "weight"
    return weight, others[0] if others and not hasattr(module, "bias") else "bias"


def tensors_of(module: nn.Module, names: Sequence[str]) -> list[Tensor | None]:
    return [t if isinstance(t := _attribute(module, name), Tensor) else None for name in names]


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
        if (norm := _traced_search(module, names, dtype, shape, fixed(width))) is not None:
            return norm
        if shape is not None:
            raise ValueError("norm: the module cannot be recognised while it is compiled")
    return apart(partial(_search, module, names, dtype, shape, width, {} if reads is None else reads))


class _Outcome(NamedTuple):
    """Of a search on a likeness of a module."""

    wanted: tuple[str, ...] = ()  # attributes that the likeness still lacks
    cls: type[Norm] | None = None
    options: tuple[Any, ...] = ()


def _traced_search(module: nn.Module, names: tuple[str, str], *given: Any) -> Norm | None:
    """Dynamo can neither trace the search nor hand it the module, so the search gets a likeness.

    That grows by each attribute that the search asks for. Dynamo sees those being read here, and guards on them.
    """
    weight, bias = tensors = tensors_of(module, names)
    kinds = tuple([None if t is None else (fixed(tuple(t.shape)), t.dtype) for t in tensors])
    state: tuple[Any, ...] = ()
    while (outcome := _search_likeness(type(module), names, kinds, state, *given)).wanted:
        state += tuple([(name, _own(module, name)) for name in outcome.wanted])
    if outcome.cls is None:
        return None
    kind, eps, upcast, unit_offset = outcome.options
    return outcome.cls(kind, weight, bias, fixed(eps), upcast, unit_offset)


def _own(module: nn.Module, name: str) -> tuple[Any, ...] | None:
    """An attribute of the instance: (its value) if that is plain, () if it is not, and None if there is none."""
    state = vars(module)
    for holder in (state, state["_parameters"], state["_buffers"], state["_modules"]):
        if name in holder:
            value = holder[name]
            plain = all([type(item) in _PLAIN for item in (value if isinstance(value, tuple) else (value,))])
            return (fixed(value),) if plain else ()
    return None


@constant_object
def _search_likeness(cls: Any, *description: Any) -> _Outcome:
    methods = [value for base in cls.__mro__ for value in vars(base).values() if inspect.isfunction(value)]
    return apart(partial(_outcome, cls, tuple(methods), *description))


@lru_cache(maxsize=1024)
def _outcome(cls: Any, methods: Any, names: tuple[str, str], kinds: Any, state: Any, *given: Any) -> _Outcome:
    """`methods` is in the key because some libraries replace one."""
    nn.Module.__init__(likeness := object.__new__(cls))
    vars(likeness).update({name: own[0] if own else object() for name, own in state if own is not None})
    vars(likeness).update({name: stand_in(*kind) for name, kind in zip(names, kinds, strict=True) if kind})
    reads: Reads = {}
    (dtype, shape, width), norm = given, None
    with contextlib.suppress(ValueError):
        norm = _search(likeness, names, dtype, shape, width, reads)
    if wanted := reads.keys() - dict(state).keys():
        return _Outcome(tuple(sorted(wanted)))
    # What a property or `__getattr__` reads cannot be seen, and neither can the inside of an object.
    hidden = any(inspect.isdatadescriptor(getattr(cls, name, None)) or reads[name] is _OPAQUE for name in reads)
    if norm is None or hidden or cls.__getattr__ is not nn.Module.__getattr__:
        return _Outcome()
    return _Outcome((), type(norm), (norm.kind, norm.eps, norm.upcast, norm.unit_offset))


def _search(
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
            if strict and reads[name] is _OPAQUE:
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
