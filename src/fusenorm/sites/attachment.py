"""What a patched module holds besides its `forward`: its ways, its tally, and the means to be copied with its patch."""

from __future__ import annotations

import copy
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, is_grad_enabled, nn

from ..runtime.private import running_transform
from ..runtime.trace import Tally
from . import slots
from .pacing import Pacing
from .steps import Steps
from .timing import first_argument
from .way import Way

_REDUCE = "__reduce_ex__"


class Attachment:
    """A shallow copy shares the attributes of its module, so its `forward` would run the original's weights.

    `nn.DataParallel` and `copy.copy` both ask the instance for the copy. So two methods of this class are set on the
    module, and give each copy a patch of its own. They are left out of pickles, since a `Site` sets them again.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module, self.tally = weakref.ref(module), Tally()
        self.ways: Sequence[Way] = ()
        self.pacing: Pacing | None = None
        self.idle_forward: Any = None  # that of a site which has taken itself out
        self.naps, self._nap_outline = 0, tuple[Any, ...]()  # so many calls with that outline ask no way
        self.napped = 0  # calls that it has skipped so, and that nobody has counted yet
        self.follows: Steps | None = None  # while they stay stock, nor does a call that needs a gradient

    @staticmethod
    def of(module: nn.Module) -> Attachment | None:
        found = getattr(vars(module).get(_REDUCE), "__self__", None)
        return found if isinstance(found, Attachment) and found._module() is module else None

    @staticmethod
    def remove(module: nn.Module) -> None:
        for name in (slots.REPLICATE, _REDUCE):
            if isinstance(getattr(vars(module).get(name), "__self__", None), Attachment):
                del vars(module)[name]

    def nap(self, calls: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """Skip so many calls with this one's outline, if it has one. Returns how many."""
        if outline := self._outline(args, kwargs):
            self.naps, self._nap_outline = calls, outline
        return self.naps

    def _outline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """It is taken once in a pass, when the host has none of its code cached, so each call in here costs much.

        Unlike a shape, `nbytes` is not seen by a tracer. Under `compile`, the types tell whether an optional argument
        is given, such as the labels for a loss.
        """
        if type(x := args[0] if args else first_argument(args, kwargs)) is not Tensor:
            return ()
        try:
            outline = x.nbytes, is_grad_enabled()
        except RuntimeError:  # it is sparse
            return ()
        return outline if self.pacing is None else (outline, *map(type, args), *kwargs, *map(type, kwargs.values()))

    def calls_since_counted(self) -> int:
        """The running one, and those that it has napped through."""
        calls, self.napped = self.napped + 1, 0
        return calls

    def skips(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether this call runs the stock code without asking a way, because of `naps` or `follows`."""
        if self.naps and self._outline(args, kwargs) == self._nap_outline:
            self.naps, self.napped = self.naps - 1, self.napped + 1
            return True
        self.naps = 0
        if self.follows is None or not (self.follows.stays_stock and is_grad_enabled()):
            return False
        if type(x := first_argument(args, kwargs)) is not Tensor or not x.requires_grad or running_transform():
            return False
        self.follows.ran_unasked(module)
        return True

    def take_site_out(self) -> None:
        """The module runs its own `forward` at no cost. A site that is inside another library's wrapper stays."""
        module = self._module()
        state = vars(module) if module is not None and Attachment.of(module) is self else {}
        if isinstance(getattr(forward := state.get("forward"), "__self__", None), slots.Patch):
            self.idle_forward = forward
            state.pop("forward", None)

    def put_site_back(self) -> bool:
        """False while other code has replaced the module's `forward`."""
        module, forward = self._module(), self.idle_forward
        if module is not None and forward is not None and Attachment.of(module) is self:
            if not (free := slots.holding(module, slots.is_original)):
                return False
            for slot in free:
                slot.put(forward)
        self.idle_forward = None
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        """For a class that copies its attributes itself, as a parametrized module's does."""
        return attached, (self._module(),)

    def replicate(self) -> nn.Module:
        module = self._module()
        return self._patched(getattr(type(module), slots.REPLICATE)(module))

    def reduce(self, protocol: int) -> Any:
        module: Any = self._module()
        cls: Any = type(module)
        reduced = cls.__reduce_ex__(module, protocol)
        if len(reduced) < 3 or not isinstance(reduced[2], dict):
            return reduced
        make, arguments, state, *others = reduced
        state = {name: value for name, value in state.items() if name not in (slots.REPLICATE, _REDUCE)}
        if self.idle_forward is not None:
            state.setdefault("forward", self.idle_forward)
        if sys._getframe(1).f_code is not copy.copy.__code__:  # a deep copy or a pickle, which copies the site too
            return make, arguments, state, *others
        (twin := make(*arguments)).__setstate__(state)
        return self._patched, (twin,)

    def _patched(self, twin: nn.Module) -> nn.Module:
        """A shallow copy, with a site of its own in place of the module's. Its calls count as the module's."""
        Attachment.remove(twin)
        site: Any = getattr(vars(twin).get("forward"), "__self__", None)
        if isinstance(site, slots.Patch):
            own: Any = site.for_copy(twin)
            vars(twin)["forward"], own.attachment.tally = own.forward, self.tally
        return twin


def attached(module: nn.Module) -> Attachment:
    """A pickle can hold this function's name."""
    if (attachment := Attachment.of(module)) is None:
        attachment = Attachment(module)
        vars(module).update({slots.REPLICATE: attachment.replicate, _REDUCE: attachment.reduce})
    return attachment
