"""Holding a compiled graph against the same graph run eagerly, gradients included.

Both run on stand-ins for the real inputs and from the same state of the generators, and leave no trace: whichever is
chosen then makes the real call, once.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ..eager.equality import as_numbers, same_bits
from ..runtime.generators import random_states, rewinding
from ..runtime.trace import listeners

Graph = Callable[..., Sequence[Any]]
# For each result that needs a gradient, the positions of the inputs behind it. Results are numbered as the graph's
# outputs, followed by its inputs, of which only those that it writes to count.
Reach = dict[int, frozenset[int]]
TRACED_FUNCTION = (
    "Dynamo traces the backward of a torch.autograd.Function for first derivatives only. "
    "Put @torch.compiler.disable on the code that calls its `apply`"
)
_SMALL = 2**20  # bytes. Some operators, such as batch norm, write to small buffers without saying so
_REPEATS = 3  # further eager runs, to tell whether eager repeats itself
_NOISE = 10  # times the distance between two eager runs, that a result may then be from eager's


class Place(NamedTuple):
    kind: str  # "output", "input" (that the graph wrote to), "gradient" (of an input) or "generator"
    number: int


class Verdict(NamedTuple):
    differing: list[Place]
    unrepeatable: list[Place]  # eager gives other bits from run to run, and the compiled graph is as close as it is


class Effects(NamedTuple):
    """What a graph does besides giving its outputs."""

    written: list[int]  # the positions of the inputs that it writes to
    drawn_on: list[torch.device]  # where it draws random numbers


class Trial:
    """Runs graphs on one set of inputs.

    `written` are the positions of those that the graph writes to, and `devices` are where it works. Only their
    generators are rewound, since another thread may be drawing from the others.
    """

    def __init__(self, inputs: Sequence[Any], written: Collection[int], devices: Collection[torch.device]) -> None:
        self._inputs, self._written = inputs, written
        self._devices = [device for device in devices if device.type != "meta"]
        self.reach: Reach = {}  # of the graph that ran last

    def compare(self, graph: Graph, eager: Graph, want: dict[Place, Any]) -> Verdict:
        """`want` is `outcome(eager)`."""
        got = self.outcome(graph)
        differing = [place for place in want | got if not _same(got.get(place), want.get(place))]
        noise = dict.fromkeys(differing, 0.0)
        for _ in range(_REPEATS * bool(differing)):
            again = self.outcome(eager)
            noise = {place: max(most, _distance(again.get(place), want.get(place))) for place, most in noise.items()}
        near = [p for p in differing if noise[p] and _distance(got.get(p), want.get(p)) <= _NOISE * noise[p]]
        return Verdict([place for place in differing if place not in near], near)

    def effects(self, found: dict[Place, Any]) -> Effects:
        """`found` is a graph's `outcome`."""
        after = {place.number: t for place, t in found.items() if place.kind == "input"}
        written = [i for i, t in after.items() if i in self._written or not _same(t, self._inputs[i].detach())]
        states = enumerate(random_states(self._devices).items())
        return Effects(written, [device for i, (device, now) in states if not _same(found[Place("generator", i)], now)])

    def outcome(self, graph: Graph) -> dict[Place, Any]:
        with self._unobserved():
            inputs, leaves, copied = self._stand_ins()
            outputs = list(graph(*inputs))
            found = {Place("output", i): _detached(y) for i, y in enumerate(outputs)}
            found |= {Place("input", i): inputs[i].detach() for i in copied}
            found |= {Place("generator", i): state for i, state in enumerate(random_states(self._devices).values())}
            results = dict(enumerate(outputs)) | {len(outputs) + i: inputs[i] for i in self._written}
            self.reach = _reach_of(results, leaves)
            if roots := [results[i] for i in self.reach if i < len(outputs) or not results[i].is_leaf]:
                seeds = [torch.randn_like(y) for y in roots]
                with contextlib.ExitStack() as stack:
                    for device in self._devices:  # the caller's backward comes after its autocast
                        stack.enter_context(torch.autocast(device.type, enabled=False))
                    gradients = torch.autograd.grad(roots, list(leaves.values()), seeds, allow_unused=True)
                found |= {Place("gradient", i): _dense(g) for i, g in zip(leaves, gradients, strict=True)}
        return found

    @contextlib.contextmanager
    def _unobserved(self) -> Iterator[None]:
        """Checkpointing counts the tensors that a pass saves, so its hooks must not see these."""
        token = listeners.set(())
        try:
            with (
                rewinding(self._devices),
                torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t),
                torch.set_grad_enabled(torch.is_grad_enabled()),
            ):
                yield
        finally:
            listeners.reset(token)

    def _stand_ins(self) -> tuple[list[Any], dict[int, Tensor], list[int]]:
        """The inputs, the autograd leaves behind them, and which of them are copies. Aliases stay aliases."""
        inputs, leaves, copied = list(self._inputs), {}, []
        tensors = {i: t for i, t in enumerate(inputs) if isinstance(t, Tensor)}
        plain = {i: t.untyped_storage() for i, t in tensors.items() if type(t) in (Tensor, nn.Parameter)}
        small = [i for i, storage in plain.items() if type(tensors[i]) is Tensor and storage.nbytes() <= _SMALL]
        copies = {plain[i].data_ptr(): plain[i].clone() for i in (*self._written, *small) if i in plain}
        for i, t in tensors.items():
            new = t.detach()
            if i in plain and (copy := copies.get(plain[i].data_ptr())) is not None and not t.is_conj():
                new = new.new_empty(0).set_(copy, t.storage_offset(), t.shape, t.stride())
                copied.append(i)
            elif i in self._written:
                new = new.clone()
                copied.append(i)
            if t.requires_grad:
                leaves[i] = new = new.detach().requires_grad_()
                if not t.is_leaf:  # autocast casts a leaf only once, which changes how its gradients are added
                    new = new.clone() if i in self._written else new.view_as(new)
            inputs[i] = new
        return inputs, leaves, copied


def _reach_of(results: Mapping[int, Any], leaves: Mapping[int, Tensor]) -> Reach:
    """From the autograd graph of an eager run. `leaves` are its inputs, by position."""
    roots = {i: y for i, y in results.items() if isinstance(y, Tensor) and y.requires_grad}
    if not (roots and leaves and torch.is_grad_enabled()):
        return {}
    positions = {get_gradient_edge(leaf).node: i for i, leaf in leaves.items()}

    def behind(y: Tensor) -> frozenset[int]:
        seen, waiting = set(), list[Any]([get_gradient_edge(y).node])
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
        return frozenset(positions[node] for node in seen if node in positions)

    return {i: behind(y) for i, y in roots.items()}


def _detached(y: Any) -> Any:
    return y.detach() if isinstance(y, Tensor) else y


def _dense(gradient: Tensor | None) -> Tensor | None:
    """Only a gradient's values are compared: autograd does not promise its layout."""
    return None if gradient is None else gradient.to_dense().contiguous()


def _same(got: Any, want: Any) -> bool:
    if not (isinstance(got, Tensor) and isinstance(want, Tensor)):
        if isinstance(got, Tensor) and want is None:  # a gradient that eager leaves out
            return not got.any()
        return type(got) is type(want) and got == want
    laid_out = all(n <= 1 or a == b for n, a, b in zip(want.shape, got.stride(), want.stride(), strict=False))
    return got.dtype == want.dtype and (laid_out or not want.numel()) and same_bits(as_numbers(got), as_numbers(want))


def _distance(a: Any, b: Any) -> float:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or a.shape != b.shape:
        return 0.0 if _same(a, b) else float("inf")
    return float((as_numbers(a).float() - as_numbers(b).float()).nan_to_num().norm())
