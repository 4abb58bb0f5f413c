"""The mode in which PyTorch calls are deferred."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function

from ...ops.convolution.operands import Convolution, Geometry, cudnn_settings
from ...runtime.cache import MOST_ENTRIES, remember
from ...runtime.device import DTYPES
from ...runtime.layout import Memory, layout_of
from .convolution import convolve
from .layouts import NotDeferred, Outcome, Span, outcome_of
from .rules import RULES, Rule, memory_of, value_of, with_step
from .tensor import Deferred, call_on_real, real
from .values import Stored, Value, View

# The threads whose patched modules all run their stock code, which is deferred, each with its scope.
OPEN: dict[int, Scope] = {}
_TENSORS = (Tensor, nn.Parameter)
_PLAIN_VALUES = {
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
}
_WHOLE = Span(None, None, None)
_CONVOLUTIONS = (F.conv2d, F.conv3d)
_IN_PLACE = {f"__i{name}__" for name in "add sub mul truediv div floordiv mod pow and or xor lshift rshift".split()}  # noqa: SIM905


_deferrable: dict[Any, Outcome | None] = {}  # by a call's signature


def run_deferred(function: Callable[..., Any], device: torch.device, args: Sequence[Any], kwargs: Any) -> Any:
    """Call a function that needs no gradient, with its work on this device deferred. Its results are real."""
    OPEN[thread := threading.get_ident()] = scope = Scope(device)
    try:
        with scope:
            result = function(*args, **kwargs)
    except BaseException:
        with contextlib.suppress(Exception):  # the first error is the one to report
            scope.snapshot_escaped()
        raise
    finally:
        del OPEN[thread]
    result = real(result)
    scope.snapshot_escaped()
    return result


def in_one_call(function: Callable[..., Any], *args: Any) -> Any:
    """`function(scope, *args)` in this thread's scope, which sees none of its calls. None if that is not deferred."""
    return handle_torch_function(in_one_call, (), function, *args)


class Scope(TorchFunctionMode):
    """It sees about ten calls for each convolution, and the host limits small pictures. So it is written for speed."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._settings = device, cudnn_settings()
        self._made: list[weakref.ref[Deferred]] = []
        self._clones: list[weakref.ref[Deferred]] = []
        self._slices: list[weakref.ref[Deferred]] = []

    def snapshot_escaped(self) -> None:
        """At the end, what is still alive is in a caller's cache."""
        for reference in self._made:  # one at a time, since a list of them would keep the bases alive
            if (deferred := reference()) is not None:
                deferred.lets_go_of_its_base()
        taken: set[int] = set()
        for deferred in _alive(self._made):
            deferred.escape(taken)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        rule = RULES.get(func)
        try:
            if func is F.dropout and not kwargs.get("training", True):
                return args[0]
            if func is F.silu and kwargs.get("inplace") and self._has_no_alias(args[0]):
                args[0].value = with_step(args[0].value, "silu")
                return args[0]
            if (kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None)) or (not rule and _writes(func)):
                self._realise_all()  # pending work may read what is about to change, and a view must see the change
            elif rule:
                return self._defer(func, rule, args, kwargs)
            elif func in _CONVOLUTIONS:
                return self.convolution(*args, **kwargs)()
            elif func is in_one_call:
                return args[0](self, *args[1:])
        except NotDeferred:
            if func is in_one_call:
                return None
        return call_on_real(func, args, kwargs)

    def _has_no_alias(self, x: Any) -> bool:
        """The latest result has none, unless it is a view itself or has been made real."""
        is_latest = bool(self._made) and self._made[-1]() is x
        return is_latest and x.made is None and x.view_of is None

    def _defer(self, func: Any, rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        signature, starts = [self._device, func, *kwargs], rule.starts
        for argument in (*args, *kwargs.values()) if kwargs else args:
            if type(argument) is Deferred and argument.made is None and argument.value.device == self._device:
                signature.append(argument.memory)
                starts = True
            else:
                signature.append(argument if type(argument) in _PLAIN_VALUES else self.described(argument))
        if not starts or (func is Tensor.__getitem__ and not _is_basic(args[1])):
            raise NotDeferred
        try:
            outcome = _deferrable[key := tuple(signature)]
        except KeyError:
            outcome = remember(_deferrable, key, self._outcome(func, rule, args, kwargs))
        if outcome is not None and outcome.same:
            return args[0]
        if outcome is None or (value := rule.make(outcome.layout, *args, **kwargs)) is None:
            raise NotDeferred
        view_of = functools.partial(call_on_real, func, args, kwargs) if outcome.view else None
        deferred = self.deferred(value, outcome.layout, view_of)
        if func is Tensor.clone:
            self._clones.append(self._made[-1])
        elif func is Tensor.__getitem__:
            self._slices.append(self._made[-1])
        return deferred

    def _outcome(self, func: Any, rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outcome | None:
        """None if no call with this signature can be deferred."""
        described, named = self.described(tuple(args)), {name: self.described(a) for name, a in kwargs.items()}
        first = described
        while type(first) is tuple and first:
            first = first[0]
        if type(first) is not Memory or len(first.shape) not in (4, 5) or not _takes(rule, len(args), *kwargs):
            return None
        outcome = outcome_of(self._device, func, *described, **named)
        return outcome if len(outcome.layout.shape) in (4, 5) and 0 not in outcome.layout.shape else None

    def convolution(
        self, input: Any, weight: Any, bias: Any = None,
        stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
    ) -> Callable[[], Tensor]:  # fmt: skip
        """Checks the arguments of `F.conv2d` or `F.conv3d`, and returns what runs it."""
        layouts = self.described((input, weight, bias, stride, padding, dilation))
        if groups != 1 or (convolution := _convolution_of(*layouts)) is None:
            raise NotDeferred
        return functools.partial(self._convolve, input, weight, bias, convolution)

    def _convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None, convolution: Convolution) -> Tensor:
        result = self.deferred(*convolve(value_of(input), real(weight), real(bias), convolution, self._settings))
        if self._slices:
            self._take_slices()
        if self._clones:
            self._take_clones()
        return result

    def deferred(self, value: Value, layout: Memory, view_of: functools.partial[Tensor] | None = None) -> Deferred:
        self._made.append(weakref.ref(deferred := Deferred.of(value, layout, view_of)))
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

    def _take_slices(self) -> None:
        """Likewise, where their base was written into such an input, which eager's is not."""
        waiting = []
        for piece in _alive(self._slices):
            base = work.source.work if isinstance(work := piece.value.work, View) else None
            if base is None or (type(base) is Stored and not base.keeps_much_more()):
                continue
            if type(base) is Stored and piece.lets_go_of_its_base():
                piece.snapshot()
            else:
                waiting.append(weakref.ref(piece))
        self._slices = waiting

    def _realise_all(self) -> None:
        for deferred in _alive(self._made):
            deferred.realised()
        self._made.clear()

    def described(self, argument: Any) -> Any:
        """The argument as `outcome_of` takes it. A tensor must be one that the kernels can read."""
        kind = type(argument)
        if kind is tuple or kind is list:
            return tuple([a if type(a) in _PLAIN_VALUES else self.described(a) for a in argument])
        if kind is slice:
            if argument.start is argument.stop is argument.step is None:
                return _WHOLE
            return Span(*self.described((argument.start, argument.stop, argument.step)))
        if kind is Deferred and argument.value.device == self._device:
            return memory_of(argument)
        if kind in _TENSORS and argument.device == self._device and argument.layout == torch.strided:
            m, recorded = layout_of(argument), argument.requires_grad and torch.is_grad_enabled()
            if m.dtype in DTYPES and m.shape and 0 not in m.shape and not (recorded or argument.is_neg()):
                return m
        if kind not in _PLAIN_VALUES:
            raise NotDeferred
        return argument


def _alive(references: Sequence[weakref.ref[Deferred]]) -> list[Deferred]:
    return [deferred for reference in references if (deferred := reference()) is not None]


@functools.lru_cache(maxsize=MOST_ENTRIES)
def _convolution_of(x: Any, weight: Any, bias: Any, *sizes: Any) -> Convolution | None:
    """From the described arguments. None if they are not the usual kinds."""
    if type(x) is not Memory or type(weight) is not Memory or 0 in (*x.strides, *weight.strides):
        return None
    rank = len(weight.shape) - 2
    shapes: list[Any] = [(n,) * rank if type(n) is int else n for n in sizes]
    if any(type(n) is not tuple or len(n) != rank for n in shapes) or rank not in (2, 3):
        return None
    if (len(x.shape), x.dtype) != (rank + 2, weight.dtype):
        return None
    if bias is not None and (bias.shape, bias.strides, bias.dtype) != (weight.shape[:1], (1,), x.dtype):
        return None
    return Convolution(x, weight, bias is not None, Geometry(*shapes))


def _is_basic(index: Any) -> bool:
    """Whether it gives a view, and selects by no list, tensor or truth value."""
    return {int, slice, type(None), type(...)}.issuperset(map(type, index if type(index) is tuple else [index]))


@functools.lru_cache(maxsize=MOST_ENTRIES)
def _writes(func: Any) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0]
    return name in _IN_PLACE or name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))


def _takes(rule: Rule, count: int, *names: str) -> bool:
    """Whether the rule knows this many arguments by position, and these by name."""
    try:
        inspect.signature(rule.make).bind(*[None] * (1 + count), **dict.fromkeys(names))
    except TypeError:
        return False
    return True
