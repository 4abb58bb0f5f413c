"""The private names of autograd's engine. Of the nodes that are ready, it runs the one with the highest number."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

Run = Callable[..., Any]  # takes the roots, their gradients, `retain_graph`, `create_graph`, `inputs` and more options

_autograd: Any = torch.autograd
_overrides: Any = torch.overrides


def next_number() -> int:
    """Each thread counts the nodes that it makes."""
    return int(_autograd._get_sequence_nr())


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def after_running_node(call: Callable[[], None]) -> None:
    """Call it once the engine has added that node's terms. No hook runs then.

    But the engine then resets the thread's state, and so frees a mode that does nothing and was never left.
    """
    weakref.finalize(_overrides.BaseTorchFunctionMode().__enter__(), call)


def is_in_running_backward(node: Any) -> bool:
    """Of this thread's innermost. PyTorch will not say for a leaf."""
    return bool(torch._C._will_engine_execute_node(node))


def running_roots() -> list[Sequence[Any]]:
    """Of each backward that Python has started, on any thread. Only the frame of that call has them."""
    frames = [frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top)]
    own = [frame for frame in frames if frame.f_globals is vars(_autograd.graph)]
    return [frame.f_locals["t_outputs"] for frame in own if frame.f_code.co_name == "_engine_run_backward"]


@contextlib.contextmanager
def running_in(order: Sequence[Any]) -> Iterator[None]:
    """Of any two of these nodes that are ready, a backward with only one thread then runs the earlier one first."""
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
