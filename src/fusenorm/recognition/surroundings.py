"""Watching what a function's Python code does besides its tensor operations.

One run shows one path. That stands for every call only if nothing else can steer the code: no exception that it
catches, no question that a stand-in answers otherwise than the real tensor, and no state such as grad mode or the
environment. So each line that runs may use only names that are known to be harmless, or that can be checked on every
later call.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import takewhile
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from ..runtime.collecting import without_collections
from .attributes import MISSING, OPAQUE, Outside, Reads
from .bytecode import Use, uses_in

_OURS = __name__.partition(".")[0]
_ASKING = (isinstance, hasattr, getattr)
_HARMLESS = {  # by package. With None, all of it is
    "math": None,
    "torch": {"Tensor", "Size", "finfo", "promote_types", "is_tensor", "is_scripting", "autocast", "forward"},
    "builtins": {
        *("abs", "all", "any", "bool", "dict", "enumerate", "float", "int", "len", "list", "map", "max", "min", "pow"),
        *("range", "reversed", "slice", "sorted", "str", "sum", "super", "tuple", "zip"),
        *(function.__name__ for function in _ASKING),
    },
    "contextlib": {"nullcontext"},
    "numbers": None,
    "typing": {"cast"},
}


@contextlib.contextmanager
def watching(functions: Iterable[Any], operations: Collection[str], reads: Reads | None) -> Iterator[set[CodeType]]:
    """Raises `ValueError` if the block's code, outside PyTorch and the standard library, does anything else.

    Args:
        functions: Those that may run without being named, such as methods. Their closures are read through them.
        operations: The names of PyTorch's functions that the caller sees to.
        reads: Receives each variable outside the code that it used. With None, those may only be functions.

    Yields:
        The set of the code that has run.
    """
    watcher, before = _Watcher(functions, operations, reads), sys.gettrace()
    with without_collections():
        sys.settrace(watcher.enter)
        try:
            yield watcher.ran
        finally:
            sys.settrace(before)
    if watcher.objections:  # the code has caught it
        raise ValueError(watcher.objections[0])


class _Watcher:
    def __init__(self, functions: Iterable[Any], operations: Collection[str], reads: Reads | None) -> None:
        self.objections: list[str] = []
        self.ran: set[CodeType] = set()
        self._operations, self._reads = operations, reads
        self._functions: dict[CodeType, Any] = {}
        for function in functions:
            self._meet(function)

    def enter(self, frame: FrameType, event: str, argument: Any) -> Callable[..., Any] | None:
        if _is_library(_package(frame.f_globals.get("__name__"))):
            return None
        caller = frame.f_back
        called = caller and (caller.f_code in self.ran or _package(caller.f_globals.get("__name__")) == _OURS)
        if not (called or frame.f_code in self._functions):  # it is a library's own helper
            return None
        self.ran.add(frame.f_code)
        return self._step

    def _step(self, frame: FrameType, event: str, argument: Any) -> Callable[..., Any]:
        if event == "exception" and argument[0] not in (StopIteration, GeneratorExit):
            self.objections.append(f"it catches {argument[0].__name__}: {argument[1]}")
        elif event == "line":
            uses = uses_in(frame.f_code)
            for i, use in enumerate(uses):
                if use.line == frame.f_lineno and (objection := self._objection(frame, use, uses[i + 1 :], uses[:i])):
                    self.objections.append(objection)
                    raise ValueError(objection)  # before the line can have any effect
        return self._step

    def _objection(self, frame: FrameType, use: Use, later: Sequence[Use], earlier: Sequence[Use]) -> str | None:
        if use.scope == "unseen":
            return use.name
        if use.scope == "import":
            return None if _package(use.name) in ("torch", "math") else f"it imports {use.name}"
        steps, spelled = self._steps(frame, use), ".".join((use.name, *use.attributes))
        value = steps[-1][1]
        if any(value is function for function in _ASKING) and self._asks_a_tensor(frame, value, later):
            return f"it asks a tensor with {spelled}"
        if isinstance(value, ModuleType):
            tested = earlier and self._steps(frame, earlier[-1])[-1][1] is hasattr and _is_library(_home(value))
            return None if tested else f"it uses {spelled} as a whole"
        return None if all(self._allows(place, found) for place, found in steps) else f"it uses {spelled}"

    def _steps(self, frame: FrameType, use: Use) -> list[tuple[Outside | None, Any]]:
        """The variable's value, and each attribute's for as long as they are those of modules and classes."""
        place, value = None, frame.f_locals.get(use.name, MISSING)
        if use.scope == "global" and use.name in frame.f_globals:
            place, value = Outside(frame.f_globals, use.name), frame.f_globals[use.name]
        elif use.scope == "global":
            value = frame.f_builtins.get(use.name, MISSING)
        elif use.scope == "free" and use.name != "__class__" and (function := self._functions.get(frame.f_code)):
            place = Outside(function.__closure__[frame.f_code.co_freevars.index(use.name)], "cell_contents")
            place = None if value is MISSING else place  # the cell is empty
        steps = [(place, value)]
        for name in use.attributes:
            if not isinstance(value, (ModuleType, type)):
                break
            steps.append((Outside(value, name), value := getattr(value, name, MISSING)))
        return steps

    def _allows(self, place: Outside | None, value: Any) -> bool:
        """A local variable has no place. Its value came from the arguments or from other places."""
        home, owner = _home(value), getattr(value, "__self__", None) if inspect.isroutine(value) else None
        if inspect.isclass(owner) and issubclass(owner, Function):
            return False  # it has a backward of its own. Its `apply` may be a builtin of no package
        if isinstance(value, ModuleType) and _is_library(home):
            return True  # its attribute is judged next
        if place is not None and isinstance(place.holder, (ModuleType, type)) and _is_library(_home(place.holder)):
            constant = isinstance(value, torch.dtype) or place.name == "__version__"
            return constant or self._is_harmless(_home(place.holder), place.name, value)
        if _is_library(home) and not self._is_harmless(home, value.__name__, value):
            return False
        self._meet(value)
        if place is None:
            return True
        if self._reads is None:
            return callable(value) and place.setting() is not OPAQUE
        self._reads[place] = place.setting()
        return self._reads[place] is not OPAQUE

    def _is_harmless(self, package: str | None, name: str, value: Any) -> bool:
        names = _HARMLESS.get(package or "", ())
        if package == "torch" and (
            name in self._operations or (inspect.isclass(value) and issubclass(value, nn.Module))
        ):
            return True
        return names is None or name in names

    def _asks_a_tensor(self, frame: FrameType, function: Any, later: Sequence[Use]) -> bool:
        """Whether the first argument may be a tensor, unless the question is only whether it is one."""
        if not later:
            return True
        steps = self._steps(frame, later[0])
        subject = steps[-1][1]
        for name in later[0].attributes[len(steps) - 1 :]:
            subject = getattr(subject, name, MISSING)
        held = subject.values() if type(subject) is dict else subject if type(subject) in (tuple, list) else [subject]
        if not any(each is MISSING or isinstance(each, Tensor) or inspect.isroutine(each) for each in held):
            return False
        classes = list(takewhile(inspect.isclass, (self._steps(frame, use)[-1][1] for use in later[1:])))
        return function is not isinstance or not classes or not {*classes} <= {Tensor, tuple, list, dict}

    def _meet(self, function: Any) -> None:
        while inspect.isfunction(function := getattr(function, "__func__", function) if callable(function) else None):
            self._functions[function.__code__] = function
            function = vars(function).get("__wrapped__")


def _home(value: Any) -> str | None:
    """The package of a module, class or function."""
    if isinstance(value, ModuleType):
        return _package(value.__name__)
    if inspect.isfunction(value):
        return _package(value.__globals__.get("__name__"))
    return _package(getattr(value, "__module__", None)) if inspect.isclass(value) or inspect.isbuiltin(value) else None


def _package(module: str | None) -> str | None:
    return module and module.partition(".")[0]


def _is_library(package: str | None) -> bool:
    """Whether its code goes unwatched, so that only its harmless names may be used."""
    return package in ("torch", _OURS) or (package in sys.stdlib_module_names and package != "__main__")
