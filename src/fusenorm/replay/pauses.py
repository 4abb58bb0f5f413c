"""The calls of a transformers model that see its cache: making the mask, the cache's `update`, and the attention.

Their sizes grow with each token, and a cache of fixed size would change the attention's bits. So a recording pauses for
them, and they run as they are on every replay. The model's own code gets stand-ins for the cache, the mask and what
those calls give back. If it does more with one than hand it on, it is refused.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..recognition.blocks import is_cache
from ..runtime.replacing import replaced
from .refusal import Refused

MASK = "attention_mask"
# Takes the function of a pause, its arguments and its keywords. It gives back a pair.
Pause = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class OtherMask(Exception):
    """A replay's mask is None where the recording's was not, or the other way round. Nothing has been written yet."""


def update(cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The function of a pause for the cache. That of a pause for the attention is the attention's own."""
    return cache.update(*args, **kwargs)


def mask(make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, None]:
    """The function of a pause for a mask."""
    return make(*args, **kwargs), None


class Late:
    """Stands in for a value that differs between the replays of one recording."""

    def __init__(self, like: Any, pause: Pause | None = None) -> None:
        known = {"__class__": type(like)} | {n: getattr(like, n) for n in ("dtype", "ndim") if hasattr(like, "stride")}
        if pause is not None and is_cache(type(like)):
            known["update"] = lambda *args, **kwargs: pause(update, (self, *args), kwargs)
        object.__setattr__(self, "known", known)

    def __getattribute__(self, name: str) -> Any:
        if name not in (known := object.__getattribute__(self, "known")):
            raise Refused(f"it reads the {name} of its cache or its mask")
        return known[name]

    def _refuse(self, *args: Any) -> Any:
        raise Refused("it uses its cache or its mask itself")

    __setattr__ = __bool__ = __len__ = __getitem__ = __eq__ = _refuse
    __hash__ = object.__hash__


def disconnect(values: Iterable[Any]) -> None:
    """A cache's stand-in refers to itself and to its pause, which would keep the call's tensors until a collection."""
    for value in values:
        if type(value) is Late:
            object.__getattribute__(value, "known").pop("update", None)


def substituted(meanings: dict[int, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Each stand-in is replaced with what its id means, or else with None."""

    def meant(x: Any) -> Any:
        return meanings.get(id(x)) if type(x) is Late else x

    return tuple(map(meant, args)), {name: meant(x) for name, x in kwargs.items()}


def mask_makers(spaces: Iterable[dict[str, Any]]) -> list[tuple[Any, str]]:
    """Each as a Python module and a name, among the globals of a model's functions."""
    homes = {sys.modules.get(str(space.get("__name__"))) for space in spaces} - {sys.modules.get(_MASKING), None}
    named = [
        (home, name, value) for home in homes for name, value in list(vars(home).items()) if name.endswith("_mask")
    ]
    return [(home, name) for home, name, value in named if getattr(value, "__module__", None) == _MASKING]


_MASKING = "transformers.masking_utils"


@contextlib.contextmanager
def paused_through(pause: Pause, makers: Iterable[tuple[Any, str]]) -> Iterator[None]:
    """On this thread, the attention that a layer looks up is called through `pause`, and so are these functions."""
    registry = sys.modules["transformers.modeling_utils"].AttentionInterface
    name = "get_interface" if hasattr(registry, "get_interface") else "__getitem__"
    look_up, thread = getattr(registry, name), threading.get_ident()

    def looked_up(*args: Any, **kwargs: Any) -> Any:
        function = look_up(*args, **kwargs)
        return function if threading.get_ident() != thread else lambda *args, **kwargs: pause(function, args, kwargs)

    def pausing(make: Callable[..., Any]) -> Callable[..., Any]:
        def made(*args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs) if threading.get_ident() != thread else pause(mask, (make, *args), kwargs)[0]

        return made

    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(registry, name, looked_up))
        for home, maker in makers:
            stack.enter_context(replaced(home, maker, pausing(getattr(home, maker))))
        yield
