"""The user's hooks on gradients, which PyTorch has no public way to list.

Eager calls a tensor's hooks as soon as its gradient is complete, and one node completes them all at once. A hook sees
that if it draws random numbers, as an optimiser that rounds stochastically does, or reads another weight's gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from ...dispatch.edges import edge_of

# FSDP hooks every result, and acts on whichever comes first. fusenorm hooks the nodes of a second derivative.
_NOT_THE_USERS = "torch.distributed.fsdp", "fusenorm."


def has_a_hooked_leaf(tensors: Iterable[Tensor]) -> bool:
    return any([t.is_leaf for t in tensors if t._backward_hooks or t._post_accumulate_grad_hooks])


class HookPlaces:
    """The nodes that accumulate these weights' gradients, and the results of a call that has just run."""

    def __init__(self, weights: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        nodes = [edge_of(weight)[0] for weight in weights if weight.requires_grad]
        registers = [register for node in nodes for register in (node.register_prehook, node.register_hook)]
        if len(results) > 1:  # the hooks of an only result come first in eager too
            registers += [y.register_hook for y in results]
        self._dicts = [*map(_dict_behind, registers)]

    def have_hooks(self) -> bool:
        return any(_is_the_users(hook) for own in self._dicts for hook in (own() or {}).values())


def _dict_behind(register: Callable[[Any], Any]) -> Any:
    """A weak reference to where that method keeps its hooks."""
    with register(lambda *gradients: None) as handle:
        return handle.hooks_dict_ref


def _is_the_users(hook: Any) -> bool:
    return not str(getattr(getattr(hook, "func", hook), "__module__", None)).startswith(_NOT_THE_USERS)
