"""Observing which functions a call runs.

Python code can only reach the world through functions that are written in C. Those that compute from their arguments
are allowed, and so are PyTorch's, whose operators are examined later. A clock, a file or a generator is not.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

_PURE_HOMES = {
    "builtins", "math", "cmath", "_operator", "itertools", "_functools", "functools", "_abc", "collections",
    "_collections", "re", "_sre", "_contextvars", "_thread", "_weakref", "weakref", "_typing", "_bisect", "_struct",
}  # fmt: skip
_IMPURE_BUILTINS = {"print", "input", "open", "breakpoint", "globals", "start_new_thread", "start_joinable_thread"}
_PURE_ELSEWHERE = {"_getframe", "exc_info", "intern", "fspath", "is_builtin", "getrecursionlimit", "warn"}
_PURE_CLASSES = {
    "TensorBase",
    "Size",
    "dtype",
    "device",
    "finfo",
    "iinfo",
    "_FunctionBase",
}  # not streams or generators
_IMPURE_IN_TORCH = re.compile(
    r"_cuda_(?!getDevice|isInBadFork|isCurrentStreamCapturing)|_accelerator_(?!getAccelerator)"
    r"|eval_frame|tolist|numpy|data_ptr|record_stream"
)
_USING_IDS_OF_MODULES = ("torch", "kernels", "transformers", "diffusers", "peft")  # and not those of arguments
_IN_C = {type(dict.get), type(vars(dict)["fromkeys"]), type(len), staticmethod}  # the kinds of method
# An `import` in a function does its work only once. Dynamo keeps a count of every module that is made, such as a slice.
_UNWATCHED = ("fusenorm.", "importlib.", "_frozen_importlib", "torch._dynamo.mutation_guard", "torch._dynamo.utils")


class Seen:
    """The functions that a module's calls have run so far."""

    def __init__(self) -> None:
        self.codes: dict[CodeType, dict[str, Any]] = {}  # each with its globals. Those of `_UNWATCHED` are left out
        self.names: set[str] = set()  # that they may look up on an object
        self.objection: str | None = None  # to the last call

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        codes, verdicts = self.codes, dict[Any, bool]()

        def profile(frame: FrameType, event: str, function: Any) -> None:
            if event == "call":
                if frame.f_code not in codes:
                    self._add(frame)
            elif event == "c_call":
                if (pure := verdicts.get(key := (function.__module__, function.__qualname__))) is None:
                    pure = verdicts[key] = _is_pure(function)
                pure = pure and (function is not id or _is_library(frame))  # an id may be the key of a cache
                if not pure and self.objection is None and codes.get(frame.f_code):
                    self.objection = f"it calls {key[1]}, at {frame.f_code.co_filename}:{frame.f_lineno}"

        self.objection = None
        sys.setprofile(profile)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _add(self, frame: FrameType) -> None:
        code = frame.f_code
        self.codes[code] = {} if str(frame.f_globals.get("__name__")).startswith(_UNWATCHED) else frame.f_globals
        self.names.update(code.co_names, (text for text in code.co_consts if type(text) is str))


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType, *operations: str) -> frozenset[str]:
    """Those that its instructions of these kinds take."""
    return frozenset(i.argval for i in dis.get_instructions(code) if i.opname in operations)


def _is_library(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in _USING_IDS_OF_MODULES or package in sys.stdlib_module_names


def _is_pure(function: Any) -> bool:
    name, home, owner = function.__name__, function.__module__, function.__self__
    if home is None and isinstance(owner, ModuleType):
        home = owner.__name__
    elif home is None:
        classes = (*owner.__mro__, *type(owner).__mro__) if isinstance(owner, type) else type(owner).__mro__
        cls = next((base for base in classes if type(vars(base).get(name)) in _IN_C), type(owner))
        home = cls.__module__
        if home.startswith("torch") and cls.__name__ not in _PURE_CLASSES and not name.startswith("__"):
            return False
    if home.partition(".")[0] == "torch":
        return not ("distributed" in home or _IMPURE_IN_TORCH.search(name))
    return name in _PURE_ELSEWHERE or (home in _PURE_HOMES and name not in _IMPURE_BUILTINS)
