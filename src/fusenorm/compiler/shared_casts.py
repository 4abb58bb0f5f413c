"""Autocast casts a trainable weight once, and keeps that cast for the rest of its region.

So the gradients of all its readers are added in 16 bits, and a later write to the weight goes unseen. Any code in the
region may be such a reader, on any step. So compiled code is given autocast's own casts of these weights.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from ..runtime.autocast import KEEPS_CASTS_IN_ANY_MODE, as_in_a_region, is_in_a_region
from .tracing import graphs
from .tracing.gate import hand_back
from .tracing.reads import Reads

UNSHARED = "autocast casts a weight of its once for all readers, and it also reads that weight in another way"
UNSAVED = "autocast's casts of its weights cannot be had, since memory is short or autograd may save nothing"
_DIMENSIONS = 8  # more than a weight has

Readers = dict[int, set[Node]]  # the steps that read a kept cast, by the position of its weight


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


def kept_casts(graph: GraphModule, inputs: Sequence[Any], written: Sequence[int]) -> tuple[GraphModule, Readers | None]:
    """The graph or a copy of it, and its readers of kept casts. Those are None if it cannot be given one of the casts.

    It runs twice on fakes, as inside a region. What the second run reads of the first one's results has been kept.
    """
    trained = [i for i, t in enumerate(inputs) if isinstance(t, nn.Parameter) and t.requires_grad]
    if all(inputs[i].dtype != torch.float32 for i in trained) or not (is_in_a_region() or graphs.has_autocast(graph)):
        return graph, {}
    fakes, own = graphs.fakes_for(graph, inputs, written), GraphModule(graph, copy.deepcopy(graph.graph))
    with graphs.on_fakes(graph), as_in_a_region():
        try:
            first, second = Reads(own, fakes), Reads(own, fakes)
        except Exception:  # it takes a gradient, say
            return graph, {}
        casts = {i: cast for i in trained for cast in first.made_of(fakes[i]) if second.readers_of(cast)}
        if not casts:
            return graph, {}
        if len({cast.device for cast in casts.values()}) > 1:
            return graph, None
        weights, readers = graphs.inputs_of(own), Readers()
        for i, cast in casts.items():
            readers[i], others = second.readers_of(cast), second.readers_of(fakes[i])
            # Its cast is taken ahead of the graph, and would miss the graph's own write.
            if i in written or first.writes_to(fakes[i]) or readers[i] & others or not _can_be_given(cast, fakes[i]):
                return graph, None
            _leave_only(readers[i] | others, weights[i], second.giving(fakes[i]))
    own.recompile()
    return own, readers


def _can_be_given(cast: Tensor, weight: Tensor) -> bool:
    """Not if the graph's own autocast has made it, in another dtype than the caller's."""
    is_usual = may_be_cast_once(weight) and cast.dtype == torch.get_autocast_dtype(weight.device.type)
    return is_usual and [id(t) for t in casts_of([weight])] == [id(cast)]


def _leave_only(readers: set[Node], weight: Node, same: list[Node]) -> None:
    """As its users. `same` give the weight itself, as `w.float()` may. Others need only its like, as `x.to(w)` does."""
    graph, fake = weight.graph, graphs.example(weight)
    for step in same:
        if step is not weight and step not in readers:
            step.replace_all_uses_with(weight)
            graph.erase_node(step)
    for step in [step for step in weight.users if step not in readers and step.op != "output"]:
        layout, kind = (tuple(fake.shape), fake.stride()), {"dtype": fake.dtype, "device": fake.device}
        with graph.inserting_before(step):
            step.replace_input_with(weight, like := graph.call_function(torch.empty_strided, layout, kind))
        like.meta["example_value"] = torch.empty_strided(*layout, **kind)


def are_only_readers(graph: GraphModule, readers: Readers) -> bool:
    """Whether no other step reads these weights, so that their casts can take their places."""
    weights = graphs.inputs_of(graph)
    return all({*weights[i].users} == own for i, own in readers.items())


def add_inputs(graph: GraphModule, inputs: list[Any], readers: Readers) -> None:
    """Give a graph that has no backward, and its example inputs, a further input for each cast."""
    weights = graphs.inputs_of(graph)
    for i, steps in readers.items():
        with graph.graph.inserting_after(graphs.inputs_of(graph)[-1]):
            cast = graph.graph.placeholder(f"cast_of_{weights[i].name}")
        for step in steps:
            step.replace_input_with(weights[i], cast)
        with graphs.on_fakes(graph):
            like = torch.empty_like(graphs.example(weights[i]), dtype=torch.get_autocast_dtype(inputs[i].device.type))
            cast.meta["example_value"] = nn.Parameter(like, requires_grad=False)
        inputs.append(TracingContext.get().fake_mode.from_tensor(graphs.example(cast)))  # type: ignore[union-attr]
    graph.recompile()


def followed_by_casts(inputs: Sequence[Any], positions: Sequence[int]) -> tuple[Any, ...]:
    """The inputs of a call of such a graph."""
    with contextlib.suppress(RuntimeError):
        if casts := casts_of([inputs[i] for i in positions]):
            return *inputs, *[cast.detach() for cast in casts]
    hand_back(UNSAVED)
