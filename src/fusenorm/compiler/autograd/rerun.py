"""A backward that the compiled code cannot serve: under `create_graph=True`, batched, partial or in a new layout.

Each call keeps its inputs, and hooks its node. In an ordinary backward the hooks only look for writes to the inputs,
and let go of them. In these they run the graph again, eagerly, and replace the node's gradients with those of that run,
which under `create_graph` stays as a graft. `uses` then sees to it that later calls need none of this. A call that is
known to be unrepeatable runs stock in the first place.
"""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from ...dispatch.edges import Gradients, edge_of
from ...dispatch.grafts.graft import eager_terms
from ...dispatch.grafts.steering import handed_over
from ...eager.equality import checksum, same_bits
from ...runtime.generators import random_states, rewinding, set_random_states
from ...runtime.private import backward_retains_graph, saving_hooks, version_of
from ...sites.memory import has_storage
from ...sites.settings import running_settings, running_with
from ..inductor import base_of
from ..tracing import graphs
from ..tracing.graphs import Effects
from .backward_node import Sources
from .layouts import Layouts, layout_of, usual_layout
from .uses import OVERWRITTEN, UPDATED, Watcher, is_plain_gradient

_NEXT_CALL = "Its later calls run the stock code, which has one"
_LATE_HOOKS = (
    "has new hooks on its gradients, which its compiled backward may call in another order than eager's. "
    "Its later calls run the stock code"
)
_UNUSED = "one of its results gets no gradient, where compiled code would compute with zeros"
_CHANGED = "one of its inputs or weights was written to or freed after it ran"
_ODD_LAYOUT = "its gradient is not laid out as an aligned slice of a tensor is"


class _Held(NamedTuple):
    """What a call holds until its last backward. The keys are positions."""

    saved: list[Tensor]  # the first result of each `_Save`
    versions: list[tuple[Tensor, int]]  # their other results, but for a checkpoint's
    casts: dict[int, Tensor]  # autocast's, which may be older than the weights' values
    sums: dict[int, Tensor]  # of its results


class _Refusal(Exception):
    """The graph cannot run again as it ran. The message says why."""


class Rerun:
    """A graph that can run again. It notes autocast and PyTorch's settings once, since Dynamo guards on them."""

    def __init__(
        self, name: str, graph: GraphModule, inputs: Sequence[Any], effects: Effects,
        origins: Sequence[int], cast_weights: Sequence[int], exposed: Sequence[int],
    ) -> None:  # fmt: skip
        """`origins` has each input's position in a call. For those of `cast_weights`, the input is autocast's cast,
        and for those of `exposed` it may be a copy.
        """
        self.exposed = exposed
        self.name, self._graph, self.drawn_on, self.origins = name, graph, effects.drawn_on, origins
        tensors = {i: t for i, t in enumerate(inputs) if isinstance(t, Tensor) and i == origins[i]}
        # Autograd cannot save a tensor that was made in inference mode, so that is copied too.
        self.copied = {*effects.written, *(i for i, t in tensors.items() if t.is_inference())}
        self.cast_to = {i: t.dtype for i, t in tensors.items() if i in cast_weights}
        weights = [i for i, t in tensors.items() if isinstance(t, nn.Parameter) and i not in self.copied]
        self.weights = {*weights, *self.cast_to}
        saved = [i for i in tensors if i not in self.weights]
        # A node of several would take a backward from one to the others too, and call their hooks with None.
        apart = [i for i in saved if tensors[i].requires_grad][1:]
        self.saved_together = [[i for i in saved if i not in apart], *([i] for i in apart)]
        self.saved = [i for group in self.saved_together for i in group]
        self._grad_enabled, self._settings = torch.is_grad_enabled(), running_settings()
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), torch.is_autocast_cache_enabled())
            for kind in {device.type for device in graphs.devices_of(graph)}
            if torch.amp.is_autocast_available(kind)
        ]

    def run_again(self, inputs: Sequence[Any], states: dict[torch.device, Tensor]) -> list[Any]:
        """The outputs of an eager run. The real inputs and generators stay as they are."""
        inputs = [t.clone() if i in self.copied else t for i, t in enumerate(inputs) if i == self.origins[i]]
        with contextlib.ExitStack() as stack:
            stack.enter_context(rewinding(states))
            stack.enter_context(torch.set_grad_enabled(self._grad_enabled))
            stack.enter_context(running_with(self._settings))
            for autocast in self._autocasts:
                stack.enter_context(torch.autocast(*autocast))
            set_random_states(states)
            return [*self._graph(*inputs)]


class KeptCall:
    """What it takes to repeat one call, which is about to be made."""

    def __init__(
        self, graph: Rerun, given: Sequence[Any], inputs: Sequence[Any], watcher: Watcher | None, layouts: Layouts
    ) -> None:
        """`given` is what the call has, and `inputs` what its code gets."""
        self._graph, self._watcher, self._layouts = graph, watcher, layouts
        self._under_way: tuple[_Held, Gradients] | None = None  # from one hook to the other
        self._unpacked: list[tuple[Tensor, int]] | None = None  # with their versions. Only once it has a graft
        self._numbers = [None if isinstance(x, Tensor) else x for x in inputs]  # such as dynamic sizes
        # The model owns its weights. Saving them would undo offloading, and cost time under checkpointing.
        self._weights = {i: (weakref.ref(given[i]), version_of(given[i])) for i in graph.weights}
        self._cast_edges = {i: (inputs[i].grad_fn, 0) for i in graph.cast_to}
        self._states = random_states(graph.drawn_on)
        with torch.enable_grad():
            anchor = torch.empty(0, device="cpu", requires_grad=True)  # only a node with a gradient can save
            saves = [
                _save([i in graph.copied for i in group], anchor, *[inputs[i] for i in group])
                for group in graph.saved_together
            ]
        # Under a checkpoint, eager too computes all anew from the weights as they then are.
        self._keeps_all = saving_hooks() is None
        versions = [(t, version_of(t)) for results in saves for t in results[1:] if self._keeps_all]
        casts = {i: inputs[i] for i in graph.cast_to if self._keeps_all}
        self._held: _Held | None = _Held([results[0] for results in saves], versions, casts, {})

    def watch(self, node: Any, sources: Sources, outputs: Sequence[Any]) -> None:
        self._node, self._sources = weakref.ref(node), sources  # the node owns this object
        self._strides = {
            result: (base_of(outputs[i]) if is_base else outputs[i]).stride()
            for result, (i, is_base) in sources.items()
        }
        if self._held and self._keeps_all and self._watcher:  # a check's call has none, and never runs again
            self._held.sums.update({i: checksum(outputs[i]) for i, _ in sources.values() if has_storage(outputs[i])})
        node.register_prehook(self._before_backward)
        node.register_hook(self._after_backward)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_backward(self, incoming: Gradients) -> Gradients | None:
        """A compiled backward fails on a gradient that is batched, or that has a graph and other strides."""
        held, self._under_way = self._held, None
        if not backward_retains_graph():
            self._held = None
        if held and self._watcher:
            if self._watcher.finds_hooks():
                warnings.warn(f"fusenorm: {self._graph.name} {_LATE_HOOKS}", stacklevel=1)
            if reason := self._writes_to(held):  # a later backward may be of a new kind
                self._watcher.use.reason = reason
        if self._unpacked is not None and handed_over(self._node(), incoming):
            self._unpacked = self._unpacked if self._held else None
        elif (
            held is None
            or (watcher := self._watcher) is None
            or (watcher.saw(incoming) and self._lie_as_expected(incoming, watcher))
        ):
            return None
        else:
            self._under_way = held, incoming
        return tuple(None if g is None or not is_plain_gradient(g) else g.detach() for g in incoming)

    def _writes_to(self, held: _Held) -> str:
        """What has changed since the forward, as far as versions show."""
        for i, (reference, version) in self._weights.items():
            if i not in held.casts and ((weight := reference()) is None or version_of(weight) != version):
                return UPDATED
        return OVERWRITTEN if any(version_of(t) != version for t, version in held.versions) else ""

    def _lie_as_expected(self, incoming: Gradients, watcher: Watcher) -> bool:
        expected, seen = dict(self._layouts), dict(self._layouts)
        for result, source in self._sources.items():
            if (g := incoming[result]) is None:
                watcher.use.reason = _UNUSED
                return False
            if not has_storage(g):
                continue
            is_usual = g.stride() == self._strides[result] and g.is_contiguous()
            layout = None if is_usual else layout_of(g.shape, g.stride())
            if g.data_ptr() & 15 or not (is_usual or layout):
                watcher.use.reason = _ODD_LAYOUT
                return False
            if layout is None or layout == usual_layout(g.shape, self._strides[result]):
                seen.pop(source, None)
            else:
                seen[source] = layout
        watcher.use.got(tuple(sorted(seen.items())))
        return seen == expected

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_backward(self, gradients: Gradients, _: Gradients) -> Gradients | None:
        under_way, self._under_way = self._under_way, None
        try:
            return under_way and self._replacements(gradients, *under_way)
        finally:
            if self._held is None:
                self._weights = {}  # `swap_tensors` refuses a tensor that has a weak reference

    def _replacements(self, gradients: Gradients, held: _Held, incoming: Gradients) -> Gradients | None:
        try:
            return self._eager_gradients(held, gradients, incoming)
        except _Refusal as refusal:
            name = self._graph.name
            if not all(g is None or is_plain_gradient(g) for g in incoming):
                raise RuntimeError(f"fusenorm: {name} has no batched gradient, since {refusal}. {_NEXT_CALL}") from None
            if not torch.is_grad_enabled():
                warnings.warn(f"fusenorm: one gradient of {name} may differ in its last bits: {refusal}", stacklevel=1)
                return None
            message = f"fusenorm: {name} has no second derivative, since {refusal}. {_NEXT_CALL}"
            weights = [weight() for weight, _ in self._weights.values()]
            return _refuse(message, gradients, *held.saved, *weights, *incoming)

    def _eager_gradients(self, held: _Held, gradients: Gradients, incoming: Gradients) -> Gradients:
        saves: list[Any] = [t.grad_fn for t in held.saved]  # they have the compiled node's edges to the inputs
        inputs, positions = self._inputs(held, saves), defaultdict[Any, list[int]](list)
        edges = dict(zip(self._graph.saved, (edge for save in saves for edge in save.next_functions[1:]), strict=True))
        edges |= {i: edge_of(inputs[i]) for i in self._weights if inputs[i].requires_grad} | self._cast_edges
        copies = [i for i in self._graph.exposed if self._keeps_all and inputs[i].requires_grad]
        real = edges | {i: edges[i][0].next_functions[0] for i in copies}  # eager's nodes read the inputs themselves
        for i, origin in enumerate(self._graph.origins):  # an input has an edge for each term of its gradient
            if origin in edges:
                positions[edges[i] if i == origin else real[origin]].append(i)
        node: Any = self._node()
        # From the last on, since PyTorch may drop the edge of an input that gets its terms by the further ones.
        own = [positions[edge].pop() if positions[edge] else None for edge in node.next_functions[::-1]][::-1]
        wanted = [None if g is None else i for g, i in zip(gradients, own, strict=True)]
        given = {result: g for result, g in enumerate(incoming) if g is not None}
        unknown = _Refusal("its inputs or results share memory in a way that fusenorm cannot follow")
        if given.keys() - self._sources.keys() or wanted.count(None) != sum(g is None for g in gradients):
            raise unknown

        def results(*inputs: Any) -> dict[int, Tensor]:
            outputs = self._graph.run_again(inputs, self._states)
            if not same_bits([checksum(outputs[i]) for i in held.sums], [*held.sums.values()]):
                raise _Refusal(_CHANGED)
            found = {n: base_of(outputs[i]) if is_base else outputs[i] for n, (i, is_base) in self._sources.items()}
            if any(found[n].shape != g.shape for n, g in given.items()):
                raise unknown
            return found

        origins = [None if i is None else self._graph.origins[i] for i in wanted]
        room = {i: origins.count(i) for i in edges if inputs[i].requires_grad}
        terms = eager_terms(node, results, inputs, real, room, given)
        own_gradients = zip(
            (terms[i].pop(0) if i is not None and terms[i] else None for i in origins), gradients, strict=True
        )
        return tuple(g if g is None or like is None else g.to(like.dtype) for g, like in own_gradients)

    def _inputs(self, held: _Held, saves: Sequence[Any]) -> list[Any]:
        changed = _Refusal(_CHANGED)
        if self._writes_to(held):
            raise changed
        inputs: list[Any] = list(self._numbers)
        for i, (reference, _) in self._weights.items():
            inputs[i] = reference()
        with torch.enable_grad():
            for i, dtype in self._graph.cast_to.items():
                inputs[i] = held.casts[i] if held.casts else inputs[i].to(dtype)
        try:
            unpacked = self._unpacked or [(t, version_of(t)) for save in saves for t in save.saved_tensors]
        except RuntimeError as error:
            raise changed from error
        # A second derivative goes through `saves`, and on a device's thread may free them before it reaches this call.
        self._unpacked = unpacked if torch.is_grad_enabled() else self._unpacked
        for i, (t, version) in zip(self._graph.saved, unpacked, strict=True):
            if version_of(t) != version:
                raise changed
            inputs[i] = t
        return inputs


class _Save(torch.autograd.Function):
    """Saves tensors as any operator does, so that checkpointing drops them.

    `copies` says which to copy first. The first result is empty, and keeps the node alive.
    """

    @staticmethod
    def forward(ctx: Any, copies: list[bool], anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        # As results, they keep their present place in autograd's graph if the caller goes on to write to its own.
        results = [t.clone() if copy else t.detach() for t, copy in zip(tensors, copies, strict=True)]
        ctx.mark_non_differentiable(*[y for y, t in zip(results, tensors, strict=True) if not t.requires_grad])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*results)
        return anchor.detach(), *results

    @staticmethod
    def backward(ctx: Any, _: Any, *incoming: Any) -> Any:
        return None, None, *incoming


class _Refuse(torch.autograd.Function):
    """Gives the gradients as they are, and raises if they are differentiated for any of the tensors that follow."""

    @staticmethod
    def forward(ctx: Any, message: str, gradients: Gradients, *tensors: Any) -> Any:
        ctx.message = message
        return tuple(None if g is None else g.detach() for g in gradients)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        raise RuntimeError(ctx.message)


_save: Callable[..., Sequence[Tensor]] = _Save.apply
_refuse: Callable[..., Gradients] = _Refuse.apply
