"""The way that gives a model of transformers the fused loss, for the length of a call that trains it.

The model's own loss function runs, on a stand-in for the logits. That follows only a cast to fp32 and a view, up to
`F.cross_entropy`. On anything else the function runs again on the real logits, which transformers' own ones allow.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.loss.functions import cross_entropy, obstacle
from ..runtime.private import checkpointing, interception
from ..runtime.trace import Tally, counted_in, record_fallback
from ..sites.slots import with_loss_function
from ..sites.way import PASS, inner
from .autograd.uses import Use, Watcher
from .autograd.watching import watched

_DEFAULTS = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0.0}


class _Unfused(Exception):
    """The message says why."""


class _Logits:
    def __init__(self, real: Tensor, is_wide: bool) -> None:
        self._real, self._is_wide, self.device, self.shape = real, is_wide, real.device, real.shape

    def float(self) -> _Logits:
        return _Logits(self._real, is_wide=True)

    def view(self, *shape: int) -> _Logits:
        return _Logits(self._real.view(*shape), self._is_wide)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        if func is not F.cross_entropy or not args[0]._is_wide or any(kwargs[k] != v for k, v in _DEFAULTS.items()):
            raise _Unfused("it is not a plain cross-entropy in fp32")
        logits, target, ignore_index = args[0]._real, args[1], kwargs["ignore_index"]
        if reason := obstacle(logits, target, ignore_index):
            raise _Unfused(reason)
        return cross_entropy(logits, target, ignore_index, kwargs["reduction"])


class FusedLoss:
    """A `Way`."""

    def __init__(self) -> None:
        self._use = Use()

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tally: Tally) -> Any:
        if kwargs.get("labels") is None or not torch.is_grad_enabled() or checkpointing() or interception():
            return PASS
        if not getattr(stock := model.loss_function, "__module__", "").startswith("transformers.loss."):
            return PASS
        inner.saved = math.inf  # it is not timed, and saves memory too
        with with_loss_function(model, functools.partial(counted_in, tally, self._loss, stock)):
            return type(model).forward(model, *args, **kwargs)

    def _loss(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def either(python: Callable[[], Any], _: Any) -> Any:
            try:
                if not (reason := self._use.why_stock()):
                    return _on_a_stand_in(stock, args, kwargs)
            except _Unfused as why:
                reason = str(why)
            except (AttributeError, TypeError, ValueError):  # if the input is bad, the stock call raises too
                reason = "it does more with the logits than a cross-entropy"
            record_fallback("loss", reason)
            return python()

        return watched(Watcher(self._use), (), either, functools.partial(stock, *args, **kwargs), None)


def _on_a_stand_in(stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if type(logits := args[0] if args else kwargs.get("logits")) is not Tensor or not logits.requires_grad:
        raise _Unfused("its logits are not a plain tensor that needs a gradient")
    stand_in = _Logits(logits, logits.dtype == torch.float32)
    return stock(stand_in, *args[1:], **kwargs) if args else stock(**kwargs | {"logits": stand_in})
