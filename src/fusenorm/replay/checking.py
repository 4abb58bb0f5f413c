"""Comparing a replay with the stock code, whose result the caller gets."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from ..eager.equality import as_numbers, same_bits
from ..recognition.blocks import is_cache
from ..sites.memory import Saved
from . import pauses
from .calls import Arguments, contents
from .operators import Findings
from .pauses import Late
from .recording import Recording
from .state import State


class Check:
    """Make it before the real call."""

    def __init__(self, call: Arguments, state: State, findings: Findings) -> None:
        self._call, self._findings, self._before, self._meanings = call, findings, Saved(), dict[int, Any]()
        self._written = state.tensors_in(findings.written)
        for t in self._written:
            self._before.copy(t)
        self._paused: list[tuple[list[Tensor], Any]] = []  # the tensors that each pause was given, and its results

    def real_call(self, stock: Callable[..., Any]) -> Any:
        """A cache is updated only here. The replay gets what its pauses gave."""
        call = self._call
        if not call.late:
            return stock(*call.args, **call.kwargs)
        stand_in = Late(cache := call.values[call.late[0]], self._pause)
        args = [stand_in if x is cache else x for x in call.args]
        kwargs = {name: stand_in if x is cache else x for name, x in call.kwargs.items()}
        self._meanings[id(stand_in)] = cache
        try:
            with pauses.paused_through(self._pause, self._findings.makers):
                result = stock(*args, **kwargs)
        finally:
            pauses.disconnect([stand_in])
        return tree_map(lambda x: cache if x is stand_in else x, result)

    def _pause(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = _new_tokens(function, args)
        args, kwargs = pauses.substituted(self._meanings, args, kwargs)
        results = function(*args, **kwargs)
        is_attention = function is not pauses.update and function is not pauses.mask
        self._paused.append((given, (results[0].clone(), results[1]) if is_attention else results))
        return results

    def agrees(self, recording: Recording, result: Any) -> bool:
        """`result` is the real call's. What that wrote stays."""
        after, paused, given = Saved(), iter(self._paused), []

        def pause(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            given.append(_new_tokens(function, args))
            return next(paused)[1]

        for t in self._written:
            after.copy(t)
        try:
            self._before.restore()
            got = recording.run(list(self._call.values), pause)
            writes_alike = all(map(after.is_unchanged, self._written))
        finally:
            after.restore()
        want = result, tuple(contents(self._call.values[i]) for i in recording.changed)
        return writes_alike and _same((got, given), (want, [tensors for tensors, _ in self._paused]))


def _new_tokens(function: Any, args: tuple[Any, ...]) -> list[Tensor]:
    """Copies of the keys and values that a cache is given, or of the attention's queries."""
    given = args[1 : 3 if function is pauses.update else 1 if function is pauses.mask else 2]
    return [t.clone() for t in given if type(t) is Tensor]


def _same(got: Any, want: Any) -> bool:
    (ours, structure), (theirs, wanted) = (tree_flatten(x, lambda y: is_cache(type(y))) for x in (got, want))
    return structure == wanted and all(map(_same_leaf, ours, theirs))


def _same_leaf(a: Any, b: Any) -> bool:
    if a is b or not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return a is b or (type(a) is type(b) and a == b)
    laid_out = all(n <= 1 or own == other for n, own, other in zip(b.shape, a.stride(), b.stride(), strict=False))
    with torch.no_grad():
        return (
            (a.dtype, a.requires_grad) == (b.dtype, b.requires_grad)
            and laid_out
            and same_bits(as_numbers(a), as_numbers(b))
        )
