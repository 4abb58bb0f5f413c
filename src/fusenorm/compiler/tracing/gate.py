"""The code that runs in place of a frame: Dynamo's translation of it, or else the frame's own Python.

A translation calls its graph before it has any effect. So the graph can still hand the call back, by raising
`RunPython`, and whatever the Python does happens once.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple, NoReturn

import torch
from torch._dynamo.bytecode_transformation import (
    create_call_function,
    create_instruction,
    create_load_const,
    transform_code_object,
)
from torch._dynamo.eval_frame import skip_code

from ...runtime.private import saving_hooks
from ...runtime.trace import Call, record
from .checkpoints import STOCK_FORWARD, Region, Visit, running_region

Python = Callable[[], Any]  # runs the frame's own code, with nothing compiled inside it
Handler = Callable[[Python, tuple[Any, ...]], Any]  # takes that and the frame's arguments, and gives the frame's result
Cells = tuple[CellType, ...]

_PACKING = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_PROLOGUE = ("MAKE_CELL", "COPY_FREE_VARS", "RESUME")
_CHANGED = "its checkpoint's recomputation meets other settings, attributes or inputs than the forward did"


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


class Translation(NamedTuple):
    code: CodeType
    is_complete: bool  # it has no graph break
    fits: Callable[[dict[str, Any]], bool]  # Dynamo's guards, which take the frame's variables
    handler: Handler | None  # if there is one, every call goes to that, and the code never runs
    in_checkpoints: Handler | None  # the same, for the calls inside a checkpoint
    refused: Callable[[str], Handler]  # reports a reason for giving it up


def gated(code: CodeType, translation: Translation) -> CodeType:
    """Code for the frame of `code`."""
    gate = Gate(code, translation)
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


class Gate:
    """Dynamo is told to leave its methods alone. It would trace any other function that they call."""

    def __init__(self, own: CodeType, translation: Translation) -> None:
        self.own, self._code, self._handler = _flat(own), _flat(translation.code), translation.handler
        self.translation = translation  # once its code is collected, Dynamo deletes the globals that it uses
        skip_code(self._code)

    def run(self, arguments: tuple[Any, ...], cells: Cells) -> Any:
        namespace = sys._getframe(1).f_globals
        if saving_hooks() is None:
            return self._run(self._handler, None, namespace, arguments, cells)
        return self.visit(namespace, arguments, cells, is_guarded=True)

    def visit(self, namespace: dict[str, Any], arguments: tuple[Any, ...], cells: Cells, is_guarded: bool) -> Any:
        """Run where a checkpoint may be open. If it `is_guarded`, Dynamo has found that this gate fits the call."""
        region, gate, handler = self._enter(arguments, cells, is_guarded)
        try:
            return gate._run(handler, region and region.path[-1], namespace, arguments, cells)
        finally:
            if region:
                region.path.pop()

    def _run(
        self, handler: Handler | None, visit: Visit | None, namespace: dict[str, Any], arguments: Any, cells: Cells
    ) -> Any:
        if handler is None:
            try:
                result = FunctionType(self._code, namespace, None, None, cells)(*arguments)
            except RunPython as request:
                handler = request.handler
            else:
                if visit:
                    visit.is_translated = True
                return result
        return _uncompiled(
            handler, partial(FunctionType(self.own, namespace, None, None, cells), *arguments), arguments
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, arguments: Any, cells: Cells, is_guarded: bool) -> tuple[Region | None, Gate, Handler | None]:
        """The gate that is to run, which in a recomputation is the forward's, and the handler for this call."""
        if (region := running_region()) is None:
            return None, self, self._handler
        visit = region.enter(self.own)
        if region.recomputation is None:
            visit.gate = self
            return region, self, self._handler or self.translation.in_checkpoints
        if (gate := visit.gate) is None:
            return region, self, _AS_THE_FORWARD
        return region, gate, gate._handler_again(visit, arguments, cells, is_guarded and gate is self)

    def _handler_again(self, visit: Visit, arguments: Any, cells: Cells, is_guarded: bool) -> Handler | None:
        """Eager recomputes with things as they are now. Only the stock code can follow that, so later calls run it."""
        if (handler := self._handler or self.translation.in_checkpoints) and not visit.is_translated:
            return handler
        visit.has_changed = not (is_guarded or self.translation.fits(_variables(self.own, arguments, cells)))
        if not visit.has_changed:
            return None if visit.is_translated else _AS_THE_FORWARD
        self._handler = self._handler or self.translation.refused(_CHANGED)
        if not (visit.is_translated and visit.saved_compiled()):
            return self._handler
        warnings.warn(f"fusenorm: one gradient of a block may not be eager's, since {_CHANGED}", stacklevel=1)
        return None


_AS_THE_FORWARD = partial(run_python, STOCK_FORWARD)
for _function in (Gate.run, Gate.visit, Gate._run, saving_hooks):
    skip_code(_function.__code__)


def _variables(code: CodeType, arguments: tuple[Any, ...], cells: Cells) -> dict[str, Any]:
    variables = dict(zip(code.co_varnames, arguments, strict=False))
    for name, cell in zip(code.co_freevars, cells, strict=True):
        with contextlib.suppress(ValueError):  # it is empty
            variables[name] = cell.cell_contents
    return variables


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _uncompiled(handler: Handler, python: Python, arguments: tuple[Any, ...]) -> Any:
    return handler(python, arguments)


def _flat(code: CodeType) -> CodeType:
    """It takes all its arguments by position, as a frame holds them: *args as one tuple, and **kwargs as one dict."""
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _PACKING).bit_count()
    return code.replace(co_argcount=count, co_kwonlyargcount=0, co_flags=code.co_flags & ~_PACKING)
