"""The user's hooks on gradients, which PyTorch has no public way to list.

Eager calls a tensor's hooks as soon as its gradient is complete, and one node completes them all at once. The order
shows if they draw random numbers, as an optimiser that rounds stochastically does, or add to a shared sum.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...dispatch.edges import edge_of

_COUNTING = "torch.autograd.graph"  # the hooks of its `register_multi_grad_hook` wait for every leaf that is visited
_SHARDING = "torch.distributed.fsdp"  # it hooks every result, and acts on whichever comes first


def hooked_leaves(tensors: Iterable[Tensor]) -> int:
    return len([t for t in tensors if (t._backward_hooks or t._post_accumulate_grad_hooks) and t.is_leaf])


class HookPlaces:
    """Of a call that has just run: its weights, their nodes and its results. Finding them is too slow for each step."""

    def __init__(self, weights: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        nodes = [(weight, edge_of(weight)[0]) for weight in weights if weight.requires_grad]
        self._weights = [(t, _added_by(node.register_prehook), _added_by(node.register_hook)) for t, node in nodes]
        self._results = [_added_by(y.register_hook) for y in results] if len(results) > 1 else []  # one comes first

    def hooked(self) -> int:
        """How many of those tensors have hooks by now."""
        weights = sum(bool(hooked_leaves([weight]) or before() or after()) for weight, before, after in self._weights)
        return weights + sum(any(not _home(hook).startswith(_SHARDING) for hook in own()) for own in self._results)


def _added_by(register: Callable[[Any], Any]) -> Callable[[], list[Any]]:
    """A function that lists the hooks of one kind. The handle of a new one leads to their dict."""
    with register(lambda *gradients: None) as handle:
        return lambda: [*(handle.hooks_dict_ref() or {}).values()]


def _home(hook: Any) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def guard_hooks_once(leaf: Tensor) -> None:
    """Against a backward that visits the leaf with no gradient."""
    hooks: dict[int, Any] = leaf._backward_hooks or {}
    for key, hook in [*hooks.items()]:
        if not isinstance(hook, _Guard) and _home(hook) != _COUNTING:
            hooks[key] = _Guard(hooks, key, hook)


class _Guard(NamedTuple):
    """It stands in for a tensor's hook until its next call, which it leaves out if there is no gradient."""

    hooks: dict[int, Any]
    key: int
    hook: Callable[[Tensor], Tensor | None]

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        if self.key in self.hooks:  # an earlier hook may have removed it
            self.hooks[self.key] = self.hook
        return None if gradient is None else self.hook(gradient)
