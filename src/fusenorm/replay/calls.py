"""A call's arguments as a key and a flat list of values, and templates that build objects from such a list."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from operator import is_, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..recognition.blocks import is_cache
from ..runtime.layout import ALIGNMENT
from .pauses import MASK
from .refusal import Refused

Template = Callable[[Sequence[Any]], Any]
_PLAIN = {type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.Size}


class Arguments:
    """Calls with the same key run the same kernels, if the module's state is the same.

    Attributes:
        values: Each tensor, list, dict and other object among them, once.
        tensors: The positions of the tensors, which are copied into a recording.
        objects: The positions of the other objects. They count by their identity, and as part of the state.
        late: The positions of a cache and its mask, which only the pauses are given.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_block: bool) -> None:
        """A cache of fixed size is part of the state, but for a block, which would have to watch every layer's."""
        self.args, self.kwargs = args, kwargs
        self.values: list[Any] = []
        self.tensors, self.objects, self.late, self.containers = list[int](), list[int](), list[int](), list[int]()
        self.places: dict[int, int] = {}  # by their ids
        self._key: list[Any] = [len(args), *kwargs]
        given = (*args, *kwargs.values())
        caches = [value for value in given if is_cache(type(value))]
        if caches and (is_block or not getattr(caches[0], "is_compileable", False)):
            for value in (caches[0], kwargs[MASK]) if type(kwargs.get(MASK)) is Tensor else caches[:1]:
                self._key += (value.dtype, value.ndim) if type(value) is Tensor else (type(value),)
                self._add(value, self.late)
        try:
            self._visit(given)
        except RuntimeError:
            raise Refused("an argument is not a plain strided tensor") from None
        self.key = tuple(self._key)

    def _visit(self, items: Iterable[Any]) -> None:
        key, places = self._key, self.places
        for value in items:
            if (cls := type(value)) in _PLAIN:
                key += cls, value
            elif cls is float:
                key.append(value.hex())
            elif cls is tuple:
                key += cls, len(value)
                self._visit(value)
            elif id(value) in places:
                key.append(places[id(value)])
            elif cls is Tensor or (issubclass(cls, Tensor) and _made_plain(value)):
                offset = value.data_ptr() % ALIGNMENT if value.numel() > 1 else 0
                key += value.shape, value.stride(), value.dtype, value.device, offset, value.requires_grad
                key += value.is_conj(), value.is_neg()
                self._add(value, self.tensors)
            elif cls is list or cls is dict:
                key += cls, len(value)
                self._add(value, self.containers)
                self._visit(value if cls is list else (*value, *value.values()))
            else:
                key += object, id(value)
                self._add(value, self.objects)

    def _add(self, value: Any, kind: list[int]) -> None:
        self.places[id(value)] = len(self.values)
        kind.append(len(self.values))
        self.values.append(value)


class Copied:
    """The same call with some values replaced, and with lists and dicts of its own."""

    def __init__(self, call: Arguments, replaced: dict[int, Any]) -> None:
        self.values = [replaced.get(i, value) for i, value in enumerate(call.values)]
        for i in call.containers:
            self.values[i] = type(call.values[i])()
        copied = functools.partial(_copied, {id(call.values[i]): value for i, value in enumerate(self.values)})
        for i in call.containers:
            refill(self.values[i], map(copied, contents(call.values[i])))
        self.args, self.kwargs = copied(call.args), {name: copied(value) for name, value in call.kwargs.items()}
        self._before = {i: _items(self.values[i]) for i in call.containers}

    def changed(self) -> list[int]:
        """The positions of the lists and dicts that the call has written to."""
        now = {i: _items(self.values[i]) for i in self._before}
        return [i for i, old in self._before.items() if len(now[i]) != len(old) or not all(map(is_, now[i], old))]


def _copied(copies: dict[int, Any], value: Any) -> Any:
    return tuple([_copied(copies, item) for item in value]) if type(value) is tuple else copies.get(id(value), value)


def _items(container: Any) -> list[Any]:
    return list(container) if type(container) is list else [*container, *container.values()]


def contents(container: Any) -> tuple[Any, ...]:
    """What `refill` takes."""
    return tuple(container if type(container) is list else container.items())


def refill(container: Any, items: Iterable[Any]) -> None:
    container.clear()
    container.update(items) if isinstance(container, (dict, set)) else container.extend(items)


def template_of(value: Any, place_of: Callable[[Any], int | None], keeps_objects: bool = False) -> Template:
    """`place_of` gives the position of a tensor or of an argument among the values, and None for anything else."""
    cls = type(value)
    if cls in _PLAIN or cls is float:
        return lambda values: value
    if issubclass(cls, Tensor) and cls is not Tensor and not (keeps_objects and cls is nn.Parameter):
        _made_plain(value)
    if (place := place_of(value)) is not None:
        return itemgetter(place)
    if cls is dict:
        entries = [(key, template_of(item, place_of, keeps_objects)) for key, item in value.items()]
        return lambda values: {key: build(values) for key, build in entries}
    if issubclass(cls, (tuple, list, dict)):
        own = id(value)  # `tree_flatten` keeps its `is_leaf` until a collection
        children, spec = tree_flatten(value, is_leaf=lambda inner: id(inner) != own)
        if not spec.is_leaf():
            parts = [template_of(child, place_of, keeps_objects) for child in children]
            if cls is tuple or cls is list:
                return lambda values: cls([build(values) for build in parts])
            if getattr(tree_unflatten(children, spec), "__dict__", {}).keys() != getattr(value, "__dict__", {}).keys():
                raise Refused(f"it adds an attribute to a {cls.__name__}")
            return lambda values: tree_unflatten([build(values) for build in parts], spec)
    if not keeps_objects:
        raise Refused(f"it gives back a new {cls.__name__}")
    if issubclass(cls, nn.Module):
        module = weakref.ref(value)
        return lambda values: module()
    return lambda values: value


def _made_plain(t: Tensor) -> bool:
    """A frame that a rewrite has left in a cache becomes a plain tensor when it is first used."""
    t.detach()
    if type(t) is not Tensor:
        raise Refused(f"it is given a {type(t).__name__}, or gives one back")
    return True
