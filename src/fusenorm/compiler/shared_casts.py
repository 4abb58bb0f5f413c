"""Autocast casts a trainable weight once, and keeps that cast for the rest of its region.

So the gradients of all its readers are added in 16 bits, and a later write to the weight goes unseen. Any code in the
region may be such a reader, on any step. So compiled code is given autocast's own casts of these weights.
"""

from __future__ import annotations

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import TracingContext
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..runtime.autocast import KEEPS_CASTS_IN_ANY_MODE, as_in_a_region, is_in_a_region
from .tracing import graphs
from .tracing.gate import hand_back

UNSHARED = "autocast casts a weight of its once for all readers, and it also reads that weight in another way"
UNSAVED = "autocast's casts of its weights cannot be had, since memory is short or autograd may save nothing"
_DIMENSIONS = 8  # more than a weight has

Readers = dict[int, set[int]]  # the positions of the steps that read a kept cast, by that of its weight


def may_be_cast_once(t: Tensor) -> bool:
    kind = t.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return is_on and torch.is_autocast_cache_enabled() and t.dtype == torch.float32


def casts_of(weights: Sequence[Tensor]) -> list[Tensor]:
    """PyTorch has no call that gives them. But a product with an empty factor launches nothing, and saves the cast."""
    if not weights:
        return []
    device, saved = weights[0].device, list[Tensor]()
    dtype = torch.get_autocast_dtype(device.type)
    factor = torch.empty(0, *[1] * (_DIMENSIONS - 1), device=device, dtype=dtype, requires_grad=True)
    for weight in weights if KEEPS_CASTS_IN_ANY_MODE and not torch.is_grad_enabled() else ():
        torch.linalg.vecdot(weight, factor)
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: nothing):
        for weight in weights:
            torch.linalg.vecdot(weight, factor)
    return [t for t in saved if t.ndim < _DIMENSIONS]


def with_casts(inputs: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    """The inputs, real or fake, with autocast's cast for each weight at these positions. Those are on one device."""
    given = list(inputs)
    for i, cast in zip(positions, casts_of([given[i] for i in positions]), strict=True):
        given[i] = cast
    return given


def readers_of_casts(graph: GraphModule, inputs: Sequence[Any], written: Sequence[int]) -> Readers | None:
    """None if a region around the graph would keep a cast that the graph cannot be given.

    It runs twice on fakes. What the second run reads of the first one's results has been kept.
    """
    trained = [i for i, t in enumerate(inputs) if isinstance(t, nn.Parameter) and t.requires_grad]
    if all(inputs[i].dtype != torch.float32 for i in trained) or not (is_in_a_region() or graphs.has_autocast(graph)):
        return {}
    fakes, reference, readers = graphs.fakes_for(graph, inputs, written), graphs.as_reference(graph), Readers()
    first, second = _Run(reference, {id(fakes[i]): i for i in trained}), _Run(reference, {})
    with graphs.on_fakes(graph), as_in_a_region():
        try:
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t):
                first.run(*fakes)
                second.run(*fakes)
        except Exception:  # it takes a gradient, say
            return {}
        for i, cast in first.made_of_weights:
            if own := second.readers[id(cast)]:
                if own & second.readers[id(fakes[i])] or not _can_be_given(cast, fakes[i]):
                    return None
                readers[i] = own
    return readers if len({fakes[i].device for i in readers}) < 2 else None


def _can_be_given(cast: Tensor, weight: Tensor) -> bool:
    """Not if the graph's own autocast has made it, in another dtype than the caller's."""
    is_usual = may_be_cast_once(weight) and cast.dtype == torch.get_autocast_dtype(weight.device.type)
    return is_usual and [id(t) for t in casts_of([weight])] == [id(cast)]


class _Run(Interpreter):
    """It notes which steps give which tensors to ATen, and keeps those, so that their ids stay their own."""

    def __init__(self, graph: GraphModule, weights: dict[int, int]) -> None:
        """`weights` has the position of each by its id."""
        super().__init__(graph)
        self._weights, self._kept = weights, list[Any]()
        self._positions = {node: i for i, node in enumerate(graph.graph.nodes)}
        self.readers, self.made_of_weights = defaultdict[int, set[int]](set), list[tuple[int, Tensor]]()

    def run_node(self, n: Node) -> Any:
        def note(given: list[Any], result: Any) -> None:
            self._kept += given
            for t in given:
                self.readers[id(t)].add(self._positions[n])
            if given and id(given[0]) in self._weights and isinstance(result, Tensor) and result is not given[0]:
                self.made_of_weights.append((self._weights[id(given[0])], result))

        with _Noting(note):
            return super().run_node(n)


class _Noting(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, note: Callable[[list[Any], Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._note = note

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "namespace", None) != "prim":  # those ask a fake for its device or layout
            self._note(tree_leaves((args, kwargs)), result)
        return result


def with_inputs_for_casts(graph: GraphModule, inputs: Sequence[Any], readers: Readers) -> tuple[GraphModule, list[Any]]:
    """A copy of a graph that has no backward, and its example inputs. Each has a further input for each cast."""
    own, examples = GraphModule(graph, copy.deepcopy(graph.graph)), list(inputs)
    weights, steps = graphs.inputs_of(own), list(own.graph.nodes)
    for i, positions in readers.items():
        with own.graph.inserting_after(graphs.inputs_of(own)[-1]):
            cast = own.graph.placeholder(f"cast_of_{weights[i].name}")
        for position in positions:
            steps[position].replace_input_with(weights[i], cast)
        with graphs.on_fakes(graph):
            like = torch.empty_like(graphs.example(weights[i]), dtype=torch.get_autocast_dtype(inputs[i].device.type))
            cast.meta["example_value"] = nn.Parameter(like, requires_grad=False)
        examples.append(TracingContext.get().fake_mode.from_tensor(graphs.example(cast)))  # type: ignore[union-attr]
    graphs.forget_real_inputs(own)
    own.recompile()
    return own, examples


def followed_by_casts(inputs: Sequence[Any], positions: Sequence[int]) -> tuple[Any, ...]:
    """The inputs of a call of such a copy."""
    with contextlib.suppress(RuntimeError):
        if casts := casts_of([inputs[i] for i in positions]):
            return *inputs, *[cast.detach() for cast in casts]
    hand_back(UNSAVED)


def are_only_readers(graph: GraphModule, readers: Readers) -> bool:
    """Whether no other step reads these weights, so that their casts can take their places."""
    weights, steps = graphs.inputs_of(graph), list(graph.graph.nodes)
    return all({*weights[i].users} == {steps[position] for position in own} for i, own in readers.items())
