"""`Deferred`: a tensor whose numbers are not computed yet, or are not in eager's layout."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...runtime.layout import Memory, allocate, channels_last
from ...runtime.private import compile_context, without_function_modes
from .values import Value

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class Deferred(Tensor):
    """It answers the usual questions about its layout as eager's tensor would. Any other use makes it real.

    One can outlive its scope, as a frame in the cache of a causal convolution. Once that is real, it is a plain Tensor.
    """

    value: Value
    memory: Memory  # eager's layout
    view_of: partial[Tensor] | None  # if eager's is a view: it takes that view of the real tensor
    made: Tensor | None  # the real tensor, which stands for this one from then on
    escaped_from: Callable[[], AbstractContextManager[Any]] | None = None  # the inference mode that its scope had

    @staticmethod
    def of(value: Value, memory: Memory, view_of: partial[Tensor] | None = None) -> Deferred:
        deferred = Deferred()  # it has no elements of its own
        deferred.value, deferred.memory, deferred.view_of, deferred.made = value, memory, view_of, None
        return deferred

    # Properties are quicker than `__torch_function__`.
    shape = property(lambda self: (self.memory if self.made is None else self.made).shape)
    dtype = property(lambda self: (self.memory if self.made is None else self.made).dtype)
    device = property(lambda self: (self.value if self.made is None else self.made).device)
    ndim = property(lambda self: len(self.shape))

    def realised(self) -> Tensor:
        if self.escaped_from is not None:
            with self.escaped_from():
                self.made = self._written() if self.made is None else self.made
                if not compile_context():  # Dynamo has noted its class by then, and guards on that
                    return self._become(self.made)
                self._hold(self.made)
        if self.made is None:
            self.made = self._written() if self.view_of is None else self.view_of()
            self.value, self.view_of = Value.of(self.made), None
        return self.made

    def _written(self) -> Tensor:
        self.value.write(made := allocate(self.memory, self.value.device), private=False)
        return made

    def lets_go_of_its_base(self) -> bool:
        """A slice that is the only way to its base is as good as a copy, and need not be made real to be kept.

        To find out, it drops the base and sees whether that dies.
        """
        if self.view_of is None or self.view_of.args[0] is not Tensor.__getitem__:
            return False
        func, (base, index), kwargs = self.view_of.args
        if type(base) is not Deferred or base.made is not None or base.view_of is not None:
            return False
        reference, self.view_of, base = weakref.ref(base), None, None
        if (base := reference()) is not None:
            self.view_of = partial(call_on_real, func, (base, index), kwargs)
        return base is None

    def snapshot(self, taken: Container[int] = ()) -> None:
        """Stop depending on tensors that a user can write to, on much larger ones, and on the storages `taken`."""
        if self.made is not None or self.view_of is not None:
            self.realised()
            return
        stored = self.value.stored()
        if not stored.private or stored.keeps_much_more() or stored.t.untyped_storage().data_ptr() in taken:
            shape = self.memory.shape
            stored.write(copy := allocate(Memory(shape, channels_last(shape), stored.t.dtype), stored.t.device), True)
            self.value = Value.of(copy, private=True)

    def escape(self, taken: set[int]) -> None:
        """Its scope is ending. It holds its numbers as data too, for functions that go around `__torch_function__`."""
        self.snapshot(taken)
        if self.made is not None:
            self._become(self.made)
        else:
            self._hold(t := self.value.stored().t)
            taken.add(t.untyped_storage().data_ptr())
            self.escaped_from = partial(torch.inference_mode, torch.is_inference_mode_enabled())

    def _hold(self, t: Tensor) -> None:
        with without_function_modes():  # a mode could hand the call back to this class, for the real tensor
            super().__torch_function__(_SET_DATA, (Deferred,), (self, t))  # type: ignore[no-untyped-call]

    def _become(self, t: Tensor) -> Tensor:
        self._hold(t)
        vars(self).clear()
        self.__class__ = Tensor  # type: ignore[assignment]
        return self

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if is_dynamo_compiling():  # which has made it real, to read its layout
            with without_function_modes():
                return func(*args, **kwargs or {})
        return call_on_real(func, args, kwargs or {})


def _size(d: Deferred, dim: int | None = None) -> Any:
    return d.memory.shape if dim is None else d.memory.shape[dim]


def _stride(d: Deferred, dim: int | None = None) -> Any:
    return d.memory.strides if dim is None else d.memory.strides[dim]


_QUESTIONS: dict[Any, Callable[..., Any]] = {
    Tensor.dim: lambda d: len(d.memory.shape),
    Tensor.numel: lambda d: math.prod(d.memory.shape),
    Tensor.size: _size,
    Tensor.stride: _stride,
}


def call_on_real(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if args and type(args[0]) is Deferred and args[0].made is None and (question := _QUESTIONS.get(func)):
        return question(*args, **kwargs)
    return func(*map(real, args), **{name: real(value) for name, value in kwargs.items()})


def real(argument: Any) -> Any:
    """The argument, with a real tensor for each deferred one in it."""
    if type(argument) is Deferred:
        return argument.realised()
    return type(argument)(map(real, argument)) if type(argument) in (tuple, list) else argument
