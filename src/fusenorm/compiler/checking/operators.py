"""Recording and replaying the calls of other libraries' operators.

One may keep a seed or a counter of its own. So it runs in the real call alone, and a check gets its recorded results.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from ...runtime.private import version_of

_Interceptor = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_lock = threading.RLock()


class Recording:
    """`operators` are overloads and their packets. `operands` are the tensors that their calls were given, in order."""

    def __init__(self, operators: Collection[Any]) -> None:
        self._operators = operators
        self._calls: list[tuple[Any, dict[int, Tensor]]] = []  # each one's result, and the operands that it wrote to
        self.operands: list[Tensor] = []

    def recording(self) -> contextlib.AbstractContextManager[None]:
        def record(run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            given = _tensors_in((args, kwargs))
            self.operands += map(_copy, given)
            versions = [None if t.is_inference() else version_of(t) for t in given]
            result = run(*args, **kwargs)
            written = {i: _copy(t) for i, t in enumerate(given) if versions[i] is None or version_of(t) != versions[i]}
            self._calls.append((tree_map(_copy, result), written))
            return result

        return self._intercepting(record)

    @contextlib.contextmanager
    def replaying(self) -> Iterator[list[Tensor]]:
        """Yields the list that receives the operands. The real call may have gone on past the graph's end."""
        calls, operands = iter(self._calls), list[Tensor]()

        def replay(run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            given = _tensors_in((args, kwargs))
            operands.extend(map(_copy, given))
            result, written = next(calls)
            for i, t in written.items():
                if not torch.equal(given[i], t):
                    given[i].detach().copy_(t)
            return tree_map(lambda y: _replayed(y, *given) if isinstance(y, Tensor) else y, result)

        with self._intercepting(replay):
            yield operands

    @contextlib.contextmanager
    def _intercepting(self, interceptor: _Interceptor) -> Iterator[None]:
        """Only this thread's outermost calls."""
        waiting = {threading.get_ident()}

        def call(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if (thread := threading.get_ident()) not in waiting:
                return run(*args, **kwargs)
            waiting.remove(thread)
            try:
                return interceptor(run, args, kwargs)
            finally:
                waiting.add(thread)

        with _lock:
            own = {op: op._op for op in self._operators}
            try:
                for op, run in own.items():
                    op._op = partial(call, run)
                yield
            finally:
                for op, run in own.items():
                    op._op = run


class _Replayed(torch.autograd.Function):
    """A recorded result, which autograd takes to depend on the operands. It is never differentiated."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *operands: Tensor) -> Any:
        return _copy(result)


_replayed: Callable[..., Tensor] = _Replayed.apply


def _tensors_in(arguments: Any) -> list[Tensor]:
    return [t for t in tree_leaves(arguments) if isinstance(t, Tensor)]


def _copy(t: Any) -> Any:
    """A weight is not copied. Anything else keeps its strides."""
    if not isinstance(t, Tensor) or isinstance(t, nn.Parameter):
        return t
    if type(t) is not Tensor or t.layout != torch.strided or 0 in t.stride():
        return t.detach().clone()
    return t.new_empty_strided(t.shape, t.stride()).copy_(t.detach())
