"""The containers and tensors of a `State`, and telling whether any has changed.

That runs before every replay, so it leaves its loops to C: a dict is compared only if its version has changed. It keeps
no tensor and no object of the user's alive, and no container of theirs that has one.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from itertools import chain, compress, islice
from operator import attrgetter, getitem, ne
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards, dict_version

from ..runtime.private import without_function_modes
from ..sites.attachment import Attachment
from ..sites.memory import has_storage
from ..sites.slots import Patch
from . import words
from .calls import refill
from .fields import Fields

VALUES = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size}
_CONTAINERS = {dict, OrderedDict, defaultdict, list, set, frozenset, deque}  # their subclasses take weak references
_LASTING = type, ModuleType
_NEAREST = 256
CODE = attrgetter("__code__", "__defaults__", "__kwdefaults__")


class Watched(NamedTuple):
    """A container, and the part of it that counts."""

    container: Any
    counts: Callable[[Any, Any], bool] | None  # takes a dict's key and value. None for all
    label: str
    tokens: list[Any]
    cls: type | None = None  # whose attributes these are. They cannot be written through the dict


class Found:
    def __init__(self) -> None:
        self.dicts: list[Watched] = []
        self.sequences: list[Watched] = []
        self.empty_dicts: list[Any] = []
        self.functions: list[FunctionType] = []
        self.objects: list[weakref.ref[Any]] = []
        self.kept: list[Any] = []  # so that their ids are not given to others
        self.owners: list[Any] = []  # of each tensor
        self.keys: list[Any] = []  # and where that has it
        self.is_outdated = False  # for every thread and mode
        self.with_attributes: list[int] = []  # positions among the tensors

    def seal(self) -> Found:
        self._dicts, self._sequences = ([each.container for each in kind] for kind in (self.dicts, self.sequences))
        if (word := words.DICT_VERSION) is None:
            self._read_versions: Callable[[], tuple[int, ...]] = functools.partial(_versions, self._dicts)
        else:
            self._read_versions = words.reader_of([words.place_of(each, word) for each in self._dicts])
        self.kept += chain.from_iterable(map(CODE, self.functions))
        self._read_fixed = words.reader_of(
            [words.place_of(each, words.DICT_LENGTH) for each in self.empty_dicts]
            + [words.place_of(function, word) for function in self.functions for word in words.FUNCTION]
            + [words.place_of(reference(), words.CLASS) for reference in self.objects]
        )
        self.functions.clear()
        self._versions, self._fixed = self._read_versions(), self._read_fixed()
        self._note_items()
        with without_function_modes():
            tensors = self.tensors()
            self._has_twins = len(_distinct(tensors)) < len(tensors)  # as tied weights are
            self._layouts = TensorGuards(*_distinct(tensors), dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self._addresses = list(map(Tensor.data_ptr, tensors))
        self._attributes = [id(vars(tensors[i])) for i in self.with_attributes]
        return self

    def tensors(self) -> list[Tensor]:
        return list(map(getitem, self.owners, self.keys))

    def change_in_python(self) -> str | None:
        if (versions := self._read_versions()) != self._versions:
            for watched in compress(self.dicts, map(ne, versions, self._versions)):
                if tokens_of(watched.container, watched.counts) != watched.tokens:
                    self.is_outdated = True
                    return watched.label
            self._versions = versions
        if self._read_fixed() != self._fixed:
            return "a dict that was empty, a function's code or an object's class"
        sequences = self._sequences
        if list(map(id, chain.from_iterable(sequences))) != self._items or list(map(len, sequences)) != self._lengths:
            for watched in self.sequences:
                if list(map(token, watched.container)) != watched.tokens:
                    return watched.label
            self._note_items()
        return None

    def change_in_tensors(self) -> str | None:
        tensors = self.tensors()
        with without_function_modes():
            distinct = _distinct(tensors) if self._has_twins else tensors
            if not self._layouts.check(*distinct) or list(map(Tensor.data_ptr, tensors)) != self._addresses:
                return "a tensor's address or layout"
        if self._attributes and [id(vars(tensors[i])) for i in self.with_attributes] != self._attributes:
            return "a tensor"
        return None

    def undoer(self) -> Callable[[], None]:
        dicts = [(watched, entries_of(watched.container, watched.counts)) for watched in self.dicts]
        sequences = [(sequence, list(sequence)) for sequence in self._sequences]
        with without_function_modes():
            tensors = [(t, t.data) for t in self.tensors() if has_storage(t)]

        def undo() -> None:
            for mapping in self.empty_dicts:
                mapping.clear()
            for watched, entries in dicts:
                if tokens_of(watched.container, watched.counts) != watched.tokens:
                    _refill_dict(watched, dict(entries))
            for sequence, items in sequences:
                if list(map(token, sequence)) != list(map(token, items)):
                    _refill_sequence(sequence, items)
            for t, data in tensors:
                if not (t.device == data.device and t.is_set_to(data) and t.dtype == data.dtype):
                    t.data = data

        return undo

    def _note_items(self) -> None:
        items = list(chain.from_iterable(self._sequences))
        self._items, self._lengths = list(map(id, items)), list(map(len, self._sequences))
        self._values = list(filter(_is_value, items))  # so that their ids are not given to others


def _is_value(item: Any) -> bool:
    return type(item) in VALUES or (isinstance(item, tuple) and not holds_a_tensor(item))


def is_container(cls: type) -> bool:
    return cls in _CONTAINERS or (issubclass(cls, tuple) and not cls.__dictoffset__)


def holds_a_tensor(container: Any) -> bool:
    """Among the objects that are nearest to it."""
    reached, seen = [container], {id(container)}
    for value in islice(reached, _NEAREST):
        if issubclass(cls := type(value), (Tensor, nn.Module)):
            return True
        parts = (value.__closure__, *CODE(value)[1:]) if cls is FunctionType else gc.get_referents(value)
        for part in parts:
            if type(part) not in VALUES and not issubclass(type(part), _LASTING) and id(part) not in seen:
                seen.add(id(part))
                reached.append(part)
    return False


def _refill_dict(watched: Watched, entries: dict[Any, Any]) -> None:
    mapping, cls = watched.container, watched.cls
    for key in dict(entries_of(mapping, watched.counts)).keys() - entries.keys():
        delattr(cls, key) if cls else mapping.pop(key)
    for key, value in entries.items():
        if key not in mapping or mapping[key] is not value:
            setattr(cls, key, value) if cls else mapping.update({key: value})


def _refill_sequence(sequence: Any, items: list[Any]) -> None:
    if type(sequence) is Fields:
        sequence.write(items)
    elif isinstance(sequence, OrderedDict):
        for key in items:
            sequence.move_to_end(key)
    else:
        refill(sequence, items)


def _distinct(tensors: list[Tensor]) -> list[Tensor]:
    return list(dict(zip(map(id, tensors), tensors, strict=True)).values())


def _versions(dicts: list[Any]) -> tuple[int, ...]:
    return tuple(map(dict_version, dicts))


def token(value: Any) -> Any:
    """Equal for values that no code can tell apart."""
    if (cls := type(value)) is tuple:
        return tuple(map(token, value))
    if cls in VALUES:
        return cls, repr(value) if cls in (float, complex) else value
    return id(value)


def entries_of(mapping: dict[Any, Any], counts: Callable[[Any, Any], bool] | None) -> list[tuple[Any, Any]]:
    """A site comes and goes without changing a result."""
    items = [item for item in list(dict.items(mapping)) if not is_ours(item[1])]
    return items if counts is None else [item for item in items if counts(*item)]


def is_ours(value: Any) -> bool:
    return type(value) is MethodType and isinstance(value.__self__, (Patch, Attachment))


def tokens_of(mapping: dict[Any, Any], counts: Callable[[Any, Any], bool] | None) -> list[Any]:
    return list(map(token, entries_of(mapping, counts)))
