"""The code that runs in place of a frame: Dynamo's translation of it, or else the frame's own Python.

A translation calls its graph before it has any effect. So the graph can still hand the call back, by raising
`RunPython`, and whatever the Python does happens once.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any, NoReturn

import torch
from torch._dynamo.bytecode_transformation import (
    create_call_function,
    create_instruction,
    create_load_const,
    transform_code_object,
)
from torch._dynamo.eval_frame import skip_code

from ...runtime.trace import Call, record

Python = Callable[[], Any]  # runs the frame's own code, with nothing compiled inside it
Handler = Callable[[Python, tuple[Any, ...]], Any]  # takes that and the frame's arguments, and gives the frame's result

_PACKING = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_PROLOGUE = ("MAKE_CELL", "COPY_FREE_VARS", "RESUME")


class RunPython(BaseException):
    """Hands a call back to the gate of the graph's frame."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler


def hand_back(reason: str) -> NoReturn:
    raise RunPython(partial(run_python, reason))


def run_python(reason: str, python: Python, arguments: Any) -> Any:
    """A `Handler`, once it is given its reason."""
    record(Call("graph", "torch", reason))
    return python()


def gated(code: CodeType, translation: CodeType, handler: Handler | None) -> CodeType:
    """Code for the frame of `code`. With a handler, every call goes to that, and the translation never runs."""
    gate = _Gate(code, translation, handler)
    names = code.co_varnames[: gate.own.co_argcount]

    def call_the_gate(instructions: list[Any], options: dict[str, Any]) -> None:
        loads = [
            create_instruction("LOAD_DEREF" if name in code.co_cellvars else "LOAD_FAST", argval=name) for name in names
        ]
        cells = [create_instruction(_LOAD_CELL, argval=name) for name in code.co_freevars]
        start = next(i for i, each in enumerate(instructions) if each.opname not in _PROLOGUE)
        instructions[start:] = [
            create_load_const(gate.run, checked=False),
            *loads,
            create_instruction("BUILD_TUPLE", arg=len(loads)),
            *cells,
            create_instruction("BUILD_TUPLE", arg=len(cells)),
            *create_call_function(2, push_null=True),
            create_instruction("RETURN_VALUE"),
        ]

    return transform_code_object(code, call_the_gate)[0]


_LOAD_CELL = "LOAD_CLOSURE" if sys.version_info < (3, 13) else "LOAD_FAST"


class _Gate:
    def __init__(self, own: CodeType, translation: CodeType, handler: Handler | None) -> None:
        self.own, self._translation, self._handler = _flat(own), _flat(translation), handler
        self._kept = translation  # when it is collected, Dynamo deletes the globals that it and its guards use
        skip_code(self._translation)

    def run(self, arguments: tuple[Any, ...], cells: tuple[CellType, ...]) -> Any:
        namespace, handler = sys._getframe(1).f_globals, self._handler
        if handler is None:
            try:
                return FunctionType(self._translation, namespace, None, None, cells)(*arguments)
            except RunPython as request:
                handler = request.handler
        return _uncompiled(
            handler, partial(FunctionType(self.own, namespace, None, None, cells), *arguments), arguments
        )


skip_code(_Gate.run.__code__)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _uncompiled(handler: Handler, python: Python, arguments: tuple[Any, ...]) -> Any:
    return handler(python, arguments)


def _flat(code: CodeType) -> CodeType:
    """It takes all its arguments by position, as a frame holds them: *args as one tuple, and **kwargs as one dict."""
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _PACKING).bit_count()
    return code.replace(co_argcount=count, co_kwonlyargcount=0, co_flags=code.co_flags & ~_PACKING)
