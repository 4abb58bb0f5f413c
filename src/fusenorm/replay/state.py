"""All that a module's Python can read besides its arguments, and whether that has changed.

It is found by a walk from the module, and from the globals that its functions name. An object of the user's is followed
through every attribute. A class, a Python module or an object of the standard library is followed only through the
names in those functions. Tensors count by their addresses and layouts, since a replay reads their values anew.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import gc
import inspect
import io
import re
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from contextvars import ContextVar
from itertools import compress
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from ..runtime.private import without_function_modes
from ..sites.memory import has_storage, storage_address
from .fields import Borrowed, of_a_container, of_a_thread, of_a_variable, of_cells, of_slots
from .observing import Seen, names_in
from .refusal import Refused
from .watching import CODE, VALUES, Found, Watched, entries_of, holds_a_tensor, is_container, is_ours, token

_DECLARATIONS = {dataclasses.Field, inspect.Signature, re.Pattern}  # which are never changed
_BOOKKEEPING = frozenset(vars(nn.Module()))
# Hooks that wait for a gradient, and the options of forward hooks, which change only when those do.
_OF_NO_EFFECT = {name for name in _BOOKKEEPING if name.startswith("_backward") or "_hooks_" in name}
_FOR_STATE_DICTS = {name for name in _BOOKKEEPING if "state_dict" in name or "persistent" in name}
# NumPy's names are mostly PyTorch's too. The compilers keep registries of every module.
_NOT_ENTERED = ("numpy.", "torch._dynamo.", "torch._inductor.")
_MOST_OBJECTS = 10**6
_HEAP_TYPE = 1 << 9  # the flag of a class that can be changed
_ABSENT = object()
_LRU_CACHE = type(functools.cache(int))
# What these wrappers, which are written in C, pass a call on to.
_WRAPPED: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class State:
    """Raises `Refused` if it reaches something whose changes it cannot see."""

    def __init__(self, roots: Sequence[Any], seen: Seen) -> None:
        self.roots, self.codes = tuple(map(id, roots)), len(seen.codes)
        self.changed = ""  # what `holds` last found changed
        self._places: dict[tuple[int, ...], list[tuple[Any, Any]]] = {}
        try:
            self._found: Found | None = _Walk(seen, weakref.ref(self)).from_roots(roots)
        except Exception as error:
            raise Refused(f"its state cannot be read: {type(error).__name__}: {error}") from None
        self.tensor_ids = frozenset(map(id, self.tensors()))

    def holds(self) -> bool:
        return self.python_holds() and self.tensors_hold()

    def python_holds(self) -> bool:
        return self._finds_no(Found.change_in_python)

    def tensors_hold(self) -> bool:
        """Whether the memory that a recording reads is still theirs. This is the quicker half."""
        return self._finds_no(Found.change_in_tensors)

    def _finds_no(self, change_in: Callable[[Found], str | None]) -> bool:
        try:
            change = "an object that it read" if (found := self._found) is None else change_in(found)
        except (LookupError, RuntimeError, TypeError):  # it has lost an item, or another thread is changing it
            change = "a container"
        self.changed = change or ""
        if found is not None and found.is_outdated:
            self.lapse()
        return change is None

    def tensors(self) -> list[Tensor]:
        """Only while it holds."""
        return [] if self._found is None else self._found.tensors()

    def tensors_in(self, storages: Collection[int]) -> list[Tensor]:
        """Those whose storages have these addresses."""
        if not storages or (found := self._found) is None:
            return []
        if (key := tuple(storages)) not in self._places:
            among = (has_storage(t) and storage_address(t) in key for t in found.tensors())
            self._places[key] = list(compress(zip(found.owners, found.keys, strict=True), among))
        return [owner[name] for owner, name in self._places[key]]

    def storages(self) -> set[int]:
        with without_function_modes():
            plain = [t.as_subclass(Tensor) for t in self.tensors() if t.data_ptr()]
            return {storage_address(t) for t in plain if has_storage(t)}

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Around an extra run. One that is cut short may not put back what it has changed, such as a LoRA's scale."""
        undo = self._found and self._found.undoer()
        try:
            yield
        except BaseException:
            if undo:
                undo()
            raise

    def lapse(self) -> None:
        self._found, self._places = None, {}


class _Walk:
    def __init__(self, seen: Seen, state: weakref.ref[State]) -> None:
        self._codes, self._found, self._visited = seen.codes, Found(), set[int]()
        self._waiting: list[tuple[Any, str, bool]] = []  # a value, what it is called, and whether any code names it
        self._names = names = frozenset(seen.names)
        self._is_named = lambda key, value: key in names
        self._is_method = lambda key, value: key in names or (key.startswith("__") and type(value) is FunctionType)
        idle = _OF_NO_EFFECT if {"state_dict", "load_state_dict"} & names else _OF_NO_EFFECT | _FOR_STATE_DICTS
        self._is_used = lambda key, value: key not in _BOOKKEEPING or (key in names and key not in idle)
        self._lapse = functools.partial(_lapse, state)

    def from_roots(self, roots: Sequence[Any]) -> Found:
        spaces, read = {id(space): space for space in self._codes.values() if space}, defaultdict[int, set[str]](set)
        imported = set[str]()
        for code, space in self._codes.items():
            if space:
                read[id(space)] |= (names := names_in(code, "LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"))
                imported |= _imported_by(code, space)
                if "random" in code.co_names and any(space.get(name) is _numpy() for name in names):
                    raise Refused(f"{code.co_name} may draw NumPy's random numbers")
        for key, space in spaces.items():
            self._watch_dict(space, _among(read[key]), f"a global of {space.get('__name__')}")
        self._watch_dict(sys.modules, _among(imported), "an imported module")
        self._visited.add(id(sys.modules))
        self._waiting += [(root, "an argument", True) for root in roots]
        while self._waiting:
            self._visit(*self._waiting.pop())
            if len(self._visited) > _MOST_OBJECTS:
                raise Refused("it can reach too many objects")
        return self._found.seal()

    def _visit(self, value: Any, label: str, is_named: bool) -> None:
        cls, found = type(value), self._found
        if cls is Borrowed:
            return self._borrowed(value, label, is_named)
        if is_named and _changes_unseen(cls, value):
            raise Refused(f"{label} is a {cls.__name__}, whose changes cannot be seen")
        if id(value) in self._visited:
            return
        self._visited.add(id(value))
        if cls in _DECLARATIONS or cls.__module__ == "typing":
            found.kept.append(value)
            return
        is_instance = bool(cls.__flags__ & _HEAP_TYPE) and not issubclass(cls, (type, enum.Enum, ModuleType))
        try:
            is_weak = is_instance or cls in (FunctionType, MethodType, functools.partial)
            found.objects.append(weakref.ref(value, self._lapse)) if is_weak else found.kept.append(value)
        except TypeError:
            found.kept.append(value)
        if issubclass(cls, dict):
            self._watch_dict(value, None, label, is_named)
            if len(value) > 1 and issubclass(cls, OrderedDict):  # whose order is no part of its version
                self._watch_sequence(value, label, is_named)
        elif issubclass(cls, (list, set, deque)):
            self._watch_sequence(value, label, is_named)
        elif issubclass(cls, (tuple, frozenset)):
            self._follow(value, enumerate(value), label, is_named)
        elif issubclass(cls, type):
            self._class(value)
        elif issubclass(cls, ModuleType):
            if not f"{value.__name__}.".startswith(_NOT_ENTERED):
                self._watch_dict(vars(value), self._is_named, f"a global of {value.__name__}")
        elif cls is FunctionType:
            self._function(value)
        elif cls is ContextVar:
            self._watch_sequence(of_a_variable(value), label, is_named)
        elif issubclass(cls, weakref.ref):
            if is_named and isinstance(value(), Tensor):
                raise Refused(f"{label} is a weak reference to a tensor")
            self._follow(None, [(0, value())], label, is_named)
        elif cls is _LRU_CACHE:
            is_foreign = str(getattr(value, "__module__", "")).partition(".")[0] in sys.stdlib_module_names
            self._follow(None, enumerate(() if is_foreign else gc.get_referents(value)), label, False)
        else:
            self._follow(None, enumerate(getattr(value, name) for name in _WRAPPED.get(cls, ())), label, is_named)
        if issubclass(cls, threading.local):
            self._watch_sequence(of_a_thread(value), label, is_named)
        elif is_instance or cls.__name__ == "SimpleNamespace":
            self._attributes(value)

    def _borrowed(self, borrowed: Borrowed, label: str, is_named: bool) -> None:
        if id(container := borrowed.get()) in self._visited:
            return
        self._visited.add(id(container))
        self._waiting.append((type(container), label, True))
        fields = of_a_container(borrowed)
        self._found.sequences.append(Watched(fields, None, label, list(map(token, fields))))
        if isinstance(container, dict):
            self._follow_entries(borrowed, entries_of(container, None), label, is_named)
        else:
            self._follow(None if isinstance(container, Set) else borrowed, enumerate(container), label, is_named)

    def _attributes(self, value: Any) -> None:
        cls = type(value)
        self._waiting.append((cls, cls.__name__, True))
        is_foreign = str(cls.__module__).partition(".")[0] in sys.stdlib_module_names - {"types", "argparse"}
        counts = self._is_used if issubclass(cls, nn.Module) else self._is_named if is_foreign else None
        label = f"an attribute of {cls.__name__}"
        if cls.__dictoffset__:
            self._watch_dict(object.__getattribute__(value, "__dict__"), counts, label, None)
        bases = [base for base in cls.__mro__ if "__slots__" in vars(base)]
        slots = [name for base in bases for name, slot in vars(base).items() if type(slot) is MemberDescriptorType]
        if slots := [name for name in slots if name in self._names]:
            self._watch_sequence(of_slots(value, slots), label, True)

    def _class(self, cls: type) -> None:
        if cls.__flags__ & _HEAP_TYPE:
            self._watch_dict(
                gc.get_referents(vars(cls))[0], self._is_method, f"an attribute of {cls.__name__}", cls=cls
            )
            self._waiting += [(base, base.__name__, True) for base in cls.__bases__]

    def _function(self, function: FunctionType) -> None:
        if not self._codes.get(function.__code__):
            return
        label, cells = f"a variable of {function.__qualname__}", function.__closure__
        self._found.functions.append(function)
        self._waiting += [(defaults, label, True) for defaults in CODE(function)[1:] if defaults]
        self._watch_dict(vars(function), self._is_named, label)
        if cells:
            self._watch_sequence(of_cells(cells), label, True)

    def _watch_dict(
        self, mapping: Any, counts: Any, label: str, is_named: bool | None = True, cls: type | None = None
    ) -> None:
        """With None, each entry is named if its key is."""
        if not dict.__len__(mapping):
            self._found.empty_dicts.append(mapping)
            return
        entries = entries_of(mapping, counts)
        self._found.dicts.append(Watched(mapping, counts, label, list(map(token, entries)), cls))
        self._follow_entries(mapping, entries, label, is_named)

    def _follow_entries(self, owner: Any, entries: list[tuple[Any, Any]], label: str, is_named: bool | None) -> None:
        self._follow(owner, entries, label, is_named)
        keys = [key for key, _ in entries if type(key) is not str]
        self._found.kept += [key for key in keys if isinstance(key, weakref.ref)]  # a registry of others' objects
        self._follow(None, [(0, key) for key in keys if not isinstance(key, weakref.ref)], label, bool(is_named))

    def _watch_sequence(self, sequence: Any, label: str, is_named: bool) -> None:
        self._found.sequences.append(Watched(sequence, None, label, list(map(token, sequence))))
        self._follow(sequence, enumerate(sequence), label, is_named)

    def _follow(self, owner: Any, items: Iterable[tuple[Any, Any]], label: str, is_named: bool | None) -> None:
        for key, value in items:
            if (cls := type(value)) in VALUES or is_ours(value):
                continue
            if not issubclass(cls, Tensor):
                is_users = is_container(cls) and hasattr(owner, "__getitem__") and key not in _BOOKKEEPING
                value = Borrowed(owner, key) if is_users and holds_a_tensor(value) else value
                self._waiting.append((value, label, key in self._names if is_named is None else is_named))
            elif hasattr(owner, "__getitem__"):
                self._tensor(value, owner, key)

    def _tensor(self, t: Tensor, owner: Any, key: Any) -> None:
        found = self._found
        if type(t) not in (Tensor, nn.Parameter) or vars(t).keys() & self._names:
            found.with_attributes.append(len(found.owners))
            self._attributes(t)
        found.owners.append(owner)
        found.keys.append(key)


def _lapse(state: weakref.ref[State], dead: Any) -> None:
    if (own := state()) is not None:
        own.lapse()


def _imported_by(code: CodeType, space: dict[str, Any]) -> set[str]:
    """The modules that its `import` statements may mean, whether or not they are relative."""
    parts = str(space.get("__package__") or "").split(".")
    packages = [".".join(parts[:n]) for n in range(len(parts) + 1)]
    names = names_in(code, "IMPORT_NAME")
    return {f"{at}.{name}".strip(".") for at in packages for name in names} | {n.partition(".")[0] for n in names}


def _numpy() -> Any:
    return sys.modules.get("numpy", _ABSENT)


def _among(names: Collection[str]) -> Callable[[Any, Any], bool]:
    return lambda key, value: key in names


def _changes_unseen(cls: type, value: Any) -> bool:
    """An iterator, an array or one of NumPy's generators. They are used without a call that could be observed."""
    is_array = cls in (bytearray, memoryview) or (hasattr(cls, "__array_interface__") and hasattr(cls, "__setitem__"))
    home = getattr(value, "__module__", "") if "cython" in cls.__name__ else cls.__module__
    is_iterator = hasattr(cls, "__next__") and not issubclass(cls, io.IOBase)
    return is_array or is_iterator or str(home).startswith("numpy.random")
