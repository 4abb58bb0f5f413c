"""The private names of autograd's engine. Of the nodes that are ready, it runs the one with the highest number."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

Run = Callable[..., Any]  # takes the roots, their gradients, `retain_graph`, `create_graph`, `inputs` and more options

_autograd: Any = torch.autograd


def next_number() -> int:
    """Each thread counts the nodes that it makes."""
    return int(_autograd._get_sequence_nr())


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def is_in_running_backward(node: Any) -> bool:
    """Leaves do not count: PyTorch will not say, and their order decides no sum."""
    return bool(node.next_functions and torch._C._will_engine_execute_node(node))


@contextlib.contextmanager
def running_in(order: Sequence[Any]) -> Iterator[None]:
    """A backward that has only one thread then runs these nodes in this order."""
    numbers = [*map(number_of, order)]
    for number, node in enumerate(reversed(order)):
        node._set_sequence_nr(number)
    try:
        yield
    finally:
        for node, number in zip(order, numbers, strict=True):
            node._set_sequence_nr(number)


class Interception:
    """While it lasts, each backward calls `handler` with PyTorch's own `Run`, and the arguments for that."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler = handler

    def begin(self) -> None:
        if not self._is_outermost():
            _autograd._engine_run_backward = functools.partial(self._handler, _autograd._engine_run_backward)

    def end(self) -> None:
        """It goes on if other code has wrapped it since."""
        if self._is_outermost():
            (_autograd._engine_run_backward,) = _autograd._engine_run_backward.args

    def _is_outermost(self) -> bool:
        return getattr(_autograd._engine_run_backward, "func", None) is self._handler
