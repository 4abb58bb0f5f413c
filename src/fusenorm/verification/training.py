"""A training step as a call that `verify` can repeat."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch.edges import nodes_behind, outside_autocast
from ..eager.equality import differing
from ..sites.objects import modules_of, tensors_of


def usual_loss(result: Any) -> Any:
    if isinstance(result, Mapping):
        return result.get("loss")
    return result if isinstance(result, Tensor) else getattr(result, "loss", None)


class Step:
    """It returns the loss and then each gradient, the last weight's first. Every `.grad` is left as it was."""

    def __init__(self, model: Any, call: Callable[[], Any], loss: Callable[[Any], Any], arguments: Any) -> None:
        self._call, self._loss = call, loss
        named = {t: f"input {i}" for i, t in enumerate(tensors_of(arguments))}
        for at, module in modules_of(model):
            named |= {weight: f"{at}.{name}".lstrip(".") for name, weight in module.named_parameters(recurse=False)}
        self._leaves = {t: name for t, name in reversed(named.items()) if t.requires_grad and t.is_leaf}

    def __call__(self) -> list[Tensor]:
        before = {t: t.grad for t in self._leaves}
        try:
            for t in self._leaves:
                t.grad = None
            torch.clear_autocast_cache()
            with torch.enable_grad():
                loss = self._loss(self._call())
            if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
                raise ValueError(
                    "verify: the loss must be one value that needs a gradient. Give `verify.training` a function from "
                    "the model's result to that, and see that a weight requires a gradient"
                )
            for node in nodes_behind([loss]):  # the loss's own weights, and those behind an input
                if (leaf := getattr(node, "variable", None)) is not None and leaf not in before:
                    before[leaf], leaf.grad = leaf.grad, None
            with outside_autocast(self._leaves):
                torch.autograd.backward(loss, retain_graph=True)  # an input's graph serves every run
            return [loss.detach(), *(t.new_empty(0) if t.grad is None else t.grad for t in self._leaves)]
        finally:
            for t, gradient in before.items():
                t.grad = gradient

    def first_difference(self, got: Sequence[Tensor], want: Sequence[Tensor]) -> str | None:
        names = ["the loss", *(f"the gradient of {name}" for name in self._leaves.values())]
        return next((name for name, a, b in zip(names, got, want, strict=False) if differing([a], [b])), None)
