"""The mode in which PyTorch calls are deferred."""

from __future__ import annotations

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...runtime.device import DTYPES
from ...runtime.layout import Memory
from .convolution import Geometry, convolve
from .layouts import Span, outcome_of
from .rules import RULES, Rule, memory_of, value_of
from .tensor import Deferred, call_on_real, real
from .values import Stored, View

OPEN: set[int] = set()  # the threads that are in a scope
_TENSORS = (Deferred, Tensor, nn.Parameter)
_PLAIN_VALUES = (
    int,
    float,
    bool,
    str,
    type(None),
    type(...),
    torch.dtype,
    torch.device,
    torch.memory_format,
    torch.Size,
)
_IN_PLACE = {f"__i{name}__" for name in "add sub mul truediv div floordiv mod pow and or xor lshift rshift".split()}  # noqa: SIM905


class _NotDeferred(Exception):
    """PyTorch must make this call."""


def run_deferred(function: Callable[..., Any], device: torch.device, args: Sequence[Any], kwargs: Any) -> Any:
    """Call a function that needs no gradient, with its work on this device deferred. Its results are real."""
    scope, thread = Scope(device), threading.get_ident()
    OPEN.add(thread)
    try:
        with scope:
            result = function(*args, **kwargs)
    finally:
        OPEN.discard(thread)
    result = real(result)
    for deferred in scope.alive():  # the caller's cache holds these
        deferred.snapshot()
    return result


def is_deferring() -> bool:
    return threading.get_ident() in OPEN


class Scope(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._made: list[weakref.ref[Deferred]] = []
        self._clones: list[weakref.ref[Deferred]] = []

    def alive(self) -> list[Deferred]:
        return [deferred for reference in self._made if (deferred := reference()) is not None]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _writes(func) or (kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None)):
            self._realise_all()  # pending work may read what is about to change, and a view must see the change
        elif func is F.dropout and not kwargs.get("training", True):
            return args[0]
        elif (rule := RULES.get(func)) is not None or func is F.conv2d or func is F.conv3d:
            args = [a.made if type(a) is Deferred and a.made is not None else a for a in args]
            try:
                return self._convolve(*args, **kwargs) if rule is None else self._defer(func, rule, args, kwargs)
            except _NotDeferred:
                pass
        return call_on_real(func, args, kwargs)

    def _defer(self, func: Any, rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not args or not (rule.starts or Deferred in map(type, args)) or not _takes(rule, len(args), *kwargs):
            raise _NotDeferred
        first = args[0][0] if type(args[0]) in (tuple, list) and args[0] else args[0]
        if not self._is_feature_map(first) or (func is Tensor.__getitem__ and not _is_basic(args[1])):
            raise _NotDeferred
        described = {name: self._described(a) for name, a in kwargs.items()}
        try:
            outcome = outcome_of(self._device, func, *map(self._described, args), **described)
        except Exception:  # the real call raises it again, unless only the stand-ins did not fit in memory
            raise _NotDeferred from None
        if outcome.same:
            return args[0]
        layout = outcome.layout
        if (
            len(layout.shape) not in (4, 5)
            or 0 in layout.shape
            or (value := rule.make(layout, *args, **kwargs)) is None
        ):
            raise _NotDeferred
        view_of = functools.partial(call_on_real, func, args, kwargs) if outcome.view else None
        deferred = self._new(Deferred.of(value, layout, view_of))
        if func is Tensor.clone:
            self._clones.append(self._made[-1])
        return deferred

    def _convolve(
        self, input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
    ) -> Tensor:  # fmt: skip
        weight, bias = real(weight), real(bias)
        if (
            groups != 1
            or isinstance(padding, str)
            or not (self._is_feature_map(input) and self._is_feature_map(weight))
        ):
            raise _NotDeferred
        seen, rank = memory_of(input), weight.ndim - 2
        if 0 in seen.strides or 0 in weight.stride() or (len(seen.shape), seen.dtype) != (weight.ndim, weight.dtype):
            raise _NotDeferred
        if bias is not None and self._described(bias)[:3] != ((len(weight),), (1,), weight.dtype):
            raise _NotDeferred
        geometry = Geometry(*[(n,) * rank if type(n) is int else tuple(n) for n in (stride, padding, dilation)])
        if any(len(n) != rank for n in geometry):
            raise _NotDeferred
        result = self._new(Deferred.of(*convolve(value_of(input), seen, weight, bias, geometry)))
        self._take_clones()
        return result

    def _new(self, deferred: Deferred) -> Deferred:
        self._made.append(weakref.ref(deferred))
        return deferred

    def _take_clones(self) -> None:
        """A clone of a few frames would keep the whole input of a convolution alive."""
        waiting = []
        for reference in self._clones:
            if (clone := reference()) is not None:
                work = clone.value.work
                if isinstance(work, View) and type(work.source.work) is Stored:
                    clone.snapshot()
                elif isinstance(work, View):
                    waiting.append(reference)
        self._clones = waiting

    def _realise_all(self) -> None:
        for deferred in self.alive():
            deferred.realised()
        self._made.clear()

    def _is_feature_map(self, t: Any) -> bool:
        if type(t) is Deferred:
            return t.value.device == self._device
        return type(t) in _TENSORS and t.ndim in (4, 5) and self._is_readable(t)

    def _is_readable(self, t: Tensor) -> bool:
        """Whether the kernels can read it."""
        plain = t.dtype in DTYPES and t.device == self._device and t.layout == torch.strided and not t.is_neg()
        return plain and t.ndim > 0 and t.numel() > 0 and not (t.requires_grad and torch.is_grad_enabled())

    def _described(self, argument: Any) -> Any:
        """The argument as `outcome_of` takes it."""
        kind = type(argument)
        if kind is Deferred or (kind in _TENSORS and self._is_readable(argument)):
            memory: Memory = memory_of(argument)
            return memory
        if kind is tuple or kind is list:
            return tuple(map(self._described, argument))
        if kind is slice:
            return Span(*map(self._described, (argument.start, argument.stop, argument.step)))
        if kind not in _PLAIN_VALUES:
            raise _NotDeferred
        return argument


def _is_basic(index: Any) -> bool:
    """Whether it gives a view, and selects by no list, tensor or truth value."""
    return all(i is None or i is ... or type(i) in (int, slice) for i in (index if type(index) is tuple else [index]))


@functools.lru_cache(maxsize=4096)
def _writes(func: Any) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0]
    return name in _IN_PLACE or name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))


@functools.cache
def _takes(rule: Rule, count: int, *names: str) -> bool:
    """Whether the rule knows this many arguments by position, and these by name."""
    try:
        inspect.signature(rule.make).bind(*[None] * (1 + count), **dict.fromkeys(names))
    except TypeError:
        return False
    return True
