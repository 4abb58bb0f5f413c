"""Calls that Dynamo would replace with something else, and that it is made to trace as they are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch._dynamo.exc import Unsupported
from torch._dynamo.variables import ConstantVariable, TensorVariable, TorchInGraphFunctionVariable
from torch._dynamo.variables.misc import StringFormatVariable
from torch._dynamo.variables.tensor import SymNodeVariable

from ...runtime.replacing import replaced

# Dynamo writes each of these as several operations, which round more often.
_SPLIT_FUNCTIONS = (torch.addcdiv, torch._foreach_lerp_, torch._foreach_pow)
_SPLIT_METHODS = ("add_", "addcmul_", "addcdiv_")

_dynamos_format: Any = StringFormatVariable.create


def as_python_does_them() -> Iterator[AbstractContextManager[None]]:
    handlers = TorchInGraphFunctionVariable._get_handlers()
    kept = {function: handler for function, handler in handlers.items() if function not in _SPLIT_FUNCTIONS}
    kept[torch.cuda.is_current_stream_capturing] = _asked_on_every_call
    yield replaced(TorchInGraphFunctionVariable, "_get_handlers", staticmethod(lambda: kept))
    for name in _SPLIT_METHODS:
        yield replaced(TensorVariable, f"method_{name}", _left_to_dynamo)
    for name, answer in (("method___eq__", False), ("method___ne__", True)):
        if not hasattr(TensorVariable, name):
            yield replaced(TensorVariable, name, _comparison_with_text(answer))
    yield replaced(StringFormatVariable, "create", _formatted)


def _left_to_dynamo(*args: Any, **kwargs: Any) -> None:
    """With this answer, it puts the call into the graph."""


def _asked_on_every_call(*args: Any, **kwargs: Any) -> NoReturn:
    """transformers asks inside a `try`. With no GPU the question raises, which would end the whole trace."""
    raise Unsupported("It asks whether a CUDA graph is being captured")


def _comparison_with_text(answer: bool) -> Callable[..., Any]:
    """Wan's VAE asks whether a cached frame `== "Rep"`, at which the Dynamo of PyTorch 2.11 breaks the graph."""

    def compare(*arguments: Any) -> Any:
        other = arguments[-1]
        is_text = other.is_python_constant() and type(other.as_python_constant()) is str
        return ConstantVariable.create(answer) if is_text else None

    return compare


def _formatted(*arguments: Any) -> Any:
    """Dynamo formats a dynamic number after the graph has run, so until then the text would equal no key or name."""

    def fixed(part: Any) -> Any:
        return ConstantVariable.create(part.evaluate_expr()) if isinstance(part, SymNodeVariable) else part

    *text, args, kwargs = arguments  # from PyTorch 2.16, the tracer comes before the text
    return _dynamos_format(*text, list(map(fixed, args)), {name: fixed(part) for name, part in kwargs.items()})
