"""`Site`: what stands in a module's `forward`."""

from __future__ import annotations

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling

from ..runtime.trace import Tally, counted_in
from . import slots
from .attachment import Attachment, attached
from .choosing import wants_gradient
from .pacing import running
from .stock import run_stock, traced_stock
from .way import STOCK, Declined, Traced, Way, inner


class Stored(NamedTuple):
    """How a copy or a pickle of the module gets its site: by `rebuild(module, version)`."""

    rebuild: Callable[[nn.Module, int], Site]
    version: int


class Site(slots.Patch):
    """It holds its module weakly, so that `del model` frees the weights at once, as it does without a site.

    What is installed is the bound method `forward`. For any other callable, a `functools.partial` too, Dynamo guards
    on its identity, and `compile_repeated_blocks` would compile every block anew.

    Args:
        module: It is left as it is, but for its `Attachment`.
        ways: They are asked in turn.
        stored: None for a site that lasts for one call. That attaches nothing.
        traced: What a compiler of the user's own sees.
    """

    forward: Callable[..., Any]  # see `_site_class`

    def __new__(cls, module: nn.Module, ways: Any, stored: Any = None, traced: Traced = traced_stock) -> Site:
        return super().__new__(_site_class(type(module).__name__, type(module).forward, traced))

    def __init__(
        self, module: nn.Module, ways: Sequence[Way], stored: Stored | None = None, traced: Traced = traced_stock
    ) -> None:
        self.module, self._stored, self._traced = weakref.ref(module), stored, traced
        self.attachment = attached(module) if stored else Attachment(module)
        self.attachment.ways, self.attachment.tally.undone, self.attachment.naps = ways, False, 0
        self.attachment.pacing = self.attachment.idle_forward = self.attachment.follows = None

    def __reduce__(self) -> tuple[Any, ...]:
        assert self._stored
        return self._stored.rebuild, (self.module(), self._stored.version)

    def for_copy(self, twin: nn.Module) -> Site:
        assert self._stored
        return self._stored.rebuild(twin, self._stored.version)

    def serves(self, module: nn.Module) -> bool:
        return self.module() is module

    def __del__(self) -> None:
        """Only the module's `forward` holds a site. So if the module is still there, that has been overwritten."""
        if (module := self.module()) is None or Attachment.of(module) is not self.attachment:
            return
        # At `train()`, `kernels` resets each layer that it has no kernel for. Its newer releases do so by deleting.
        forward = module.forward if hasattr(module, "kernel_layer_name") else vars(module).get("forward")
        if slots.is_original(module, forward):
            pacing, site = self.attachment.pacing, Site(module, self.attachment.ways, self._stored, self._traced)
            site.attachment.pacing, vars(module)["forward"] = pacing, site.forward
        elif self._stored is not AS_STOCK and not slots.runs_a_patch(module):
            self.attachment.tally.undone = True
            warnings.warn(
                f"fusenorm: the patched forward of a {type(module).__name__} was removed or replaced, so it is no "
                "longer fused. Call fusenorm.patch after the code that does this.",
                stacklevel=2,
            )


def ask(ways: Sequence[Way], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tally: Tally) -> Any:
    """The result of the first way that takes the call, or else of the stock code."""
    reason = ""
    if inner.rule is not STOCK:
        for way in ways:
            if type(result := way(module, args, kwargs, tally)) is not Declined:
                return result
            reason = result.reason
    if reason:
        return counted_in(tally, run_stock, module, reason, *args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


def stock_site(module: nn.Module, version: int) -> Site:
    """What a copy or a pickle gets in place of a site that fuses nothing itself. A pickle can hold this name."""
    return Site(module, [], AS_STOCK)


AS_STOCK = Stored(stock_site, 1)


@functools.cache
def _site_class(name: str, stock: Any, traced: Traced) -> type[Site]:
    """Dynamo limits the graphs of each code object, so each class of module gets a `forward` of its own.

    It shows the stock signature. `__wrapped__` would too, but libraries that unwrap it would then drop the site.
    """

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Every call comes through here, so it is written for speed.

        `self` is the module itself where a library has bound this function anew, as accelerate does for autocast.
        """
        rebound = not isinstance(self, Site)
        module = self if rebound else self.module()
        if module is None:
            raise ReferenceError("the module of this patched forward no longer exists")
        if is_dynamo_compiling():
            return traced(module, args, kwargs)
        if (attachment := Attachment.of(module) if rebound else self.attachment) is None:
            return type(module).forward(module, *args, **kwargs)  # it has been unpatched
        if (attachment.naps or attachment.follows) and attachment.skips(module, args, kwargs):
            return type(module).forward(module, *args, **kwargs)
        if attachment.pacing is None or running.at_end is not None:
            return ask(attachment.ways, module, args, kwargs, attachment.tally)
        call = functools.partial(ask, attachment.ways, module, args, kwargs, attachment.tally)
        call = functools.partial((lookout := attachment.pacing.lookout).run, call, attachment, module, args, kwargs)
        wants = functools.partial(wants_gradient, module, args, kwargs)
        return attachment.pacing.run(call, name, wants, (*args, *kwargs.values()), lookout.is_idle())

    code = forward.__code__.replace(co_name=f"forward_of_{name}")
    own: Any = FunctionType(code, globals(), "forward", None, forward.__closure__)
    own.__signature__, own.__doc__ = inspect.signature(stock), stock.__doc__
    slots.PATCH_FUNCTIONS.add(own)
    return type("Site", (Site,), {"forward": own})
