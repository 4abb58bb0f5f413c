"""One check of a compiled graph, gradients included.

The graphs run on stand-ins for the inputs as they were when the call began, and leave no trace. So the real call may be
made before them or after them.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from ...dispatch.autograd import grad_dtype_of, new_leaf
from ...dispatch.edges import is_differentiable, outside_autocast
from ...eager.equality import as_numbers, same_bits
from ...runtime.generators import random_states, rewinding, set_random_states
from ...runtime.trace import untraced
from ...sites.memory import Saved, has_storage, place_of
from ..autograd.layouts import usual_layout
from ..tracing.graphs import Effects
from .aliasing import overlaps
from .operators import Recording

Graph = Callable[..., Sequence[Any]]
_SMALL = 2**20  # bytes. Some operators, such as batch norm, write to small buffers without saying so
_REPEATS = 3  # further eager runs, to tell whether eager repeats itself
_NOISE = 10  # times the distance between two eager runs, that a result may then be from eager's


class Place(NamedTuple):
    """What is compared.

    | kind | number |
    |---|---|
    | "output" | Its position |
    | "input" | The position of one that may have been written to |
    | "gradient" | The position of its input. With `other` 0 it is added to a later reader's, and 1 is its layout |
    | "generator" | Its device's place among those that the graph draws on |
    | "operand" | Its place among all that other libraries' operators were given |
    | "alias" | The position of an output. It shares memory with `other`, which counts the outputs and then the inputs |
    """

    kind: str
    number: int
    other: int = -1


Found = dict[Place, Any]


class Positions(NamedTuple):
    inputs: set[int]
    outputs: set[int]


class Verdict(NamedTuple):
    differing: list[Place]
    unrepeatable: list[Place]  # eager gives other bits from run to run, and the compiled graph is as close as it is


class Trial:
    """Make it before the real call. With a `recording` of that call, other libraries' operators do not run again."""

    def __init__(self, inputs: Sequence[Any], effects: Effects, recording: Recording | None = None) -> None:
        self.inputs, self._effects, self._recording = inputs, effects, recording
        self._tensors = {i: t for i, t in enumerate(inputs) if isinstance(t, Tensor)}
        self._before = {i: (t.detach(), t.requires_grad, t.is_leaf) for i, t in self._tensors.items()}
        self._grad_dtypes = {i: grad_dtype_of(t) for i, t in self._tensors.items() if t.requires_grad}
        self._states, self._memory = random_states(effects.drawn_on), Saved()
        for i, t in self._tensors.items():
            if has_storage(t) and (i in effects.written or t.untyped_storage().nbytes() <= _SMALL):
                self._memory.copy(t)
            elif i in effects.written:
                self._before[i] = t.detach().clone(), t.requires_grad, t.is_leaf
        self._copied = [i for i, t in self._tensors.items() if i in effects.written or self._is_saved(t)]
        for i in self._tensors.keys() - self._copied:
            self._memory.watch(self._tensors[i])

    def compare(self, graph: Graph, eager: Graph, traced: Found, want: Found) -> Verdict:
        """`traced` is `outcome(eager)`. `want` is that, with the real call's values wherever they are known."""
        got = self.outcome(graph)
        differing = [place for place in want | got if not same(got.get(place), want.get(place))]
        noise = dict.fromkeys(differing, 0.0)
        for _ in range(_REPEATS * bool(differing)):
            again = self.outcome(eager)
            noise = {place: max(most, _distance(again.get(place), traced.get(place))) for place, most in noise.items()}
        near = [p for p in differing if noise[p] and _distance(got.get(p), want.get(p)) <= _NOISE * noise[p]]
        return Verdict([place for place in differing if place not in near], near)

    def left_by_the_real_call(self) -> Found:
        """What it has done to the inputs and the generators, and given to other libraries' operators."""
        changed = {id(t) for t in self._memory.written()}
        found = {
            Place("input", i): t.detach() for i, t in self._tensors.items() if i in self._copied or id(t) in changed
        }
        return found | self._generators() | _numbered("operand", self._recording.operands if self._recording else [])

    def written(self, found: Found) -> list[int]:
        """The positions of the inputs that a graph writes to, whether or not it says so. `found` is its `outcome`."""
        before = self._stand_ins()[0]
        return [i for i in self._copied if i in self._effects.written or not same(found[Place("input", i)], before[i])]

    def outcome(self, graph: Graph) -> Found:
        with self._unobserved(), self._replaying() as given:
            inputs, leaves = self._stand_ins()
            outputs = list(graph(*inputs))
            found = _numbered("output", outputs) | _numbered("operand", given) | self._generators()
            found |= {Place("input", i): inputs[i].detach() for i in self._copied}
            found |= aliases(dict(enumerate([*outputs, *inputs])), len(outputs))
            roots = [y for y in outputs if is_differentiable(y)]
            if roots and leaves and torch.is_grad_enabled() and not self._recording:
                found |= self._gradients(roots, leaves, inputs)
        return found

    def saved_by(self, graph: Graph) -> Positions:
        """The inputs and outputs whose memory it saves for its backward."""
        saved: list[Tensor] = []

        def pack(t: Tensor) -> Tensor:
            saved.append(t.detach())
            return saved[-1]

        with self._unobserved(), self._replaying(), torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
            outputs = graph(*(inputs := self._stand_ins()[0]))
        places = {place_of(t) for t in saved if has_storage(t)}
        own = [
            {i for i, t in enumerate(each) if has_storage(t) and place_of(t) in places} for each in (inputs, outputs)
        ]
        saved.clear()
        return Positions(*own)

    def _gradients(self, roots: Sequence[Tensor], leaves: Mapping[int, Tensor], inputs: Sequence[Any]) -> Found:
        """For seeds from generators of their own. The caller's backward follows its autocast, so this one does too."""
        with outside_autocast((*roots, *leaves.values())):
            seeds = [_seed(y, i) for i, y in enumerate(roots)]
            alone = torch.autograd.grad(roots, list(leaves.values()), seeds, retain_graph=True, allow_unused=True)
            found: Found = {Place("gradient", i): _dense(g) for i, g in zip(leaves, alone, strict=True)}
            # The order in which a gradient's terms are added shows only beside another, of about their size.
            shared = [i for i in leaves if not isinstance(self.inputs[i], Parameter)]
            laid_out = {i: g for i, g in zip(leaves, alone, strict=True) if i in shared and has_storage(g)}
            found |= {Place("gradient", i, 1): usual_layout(g.shape, g.stride()) for i, g in laid_out.items()}
            if later := {i: -0.7 * g for i in shared if (g := found[Place("gradient", i)]) is not None}:
                ends, wanted = [*roots, *(inputs[i] for i in later)], [leaves[i] for i in later]
                added = torch.autograd.grad(ends, wanted, [*seeds, *later.values()])
                found |= {Place("gradient", i, 0): _dense(g) for i, g in zip(later, added, strict=True)}
        return found

    def _replaying(self) -> Any:
        return self._recording.replaying() if self._recording else contextlib.nullcontext([])

    def _generators(self) -> Found:
        return _numbered("generator", list(random_states(self._effects.drawn_on).values()))

    def _is_saved(self, t: Tensor) -> bool:
        return has_storage(t) and t in self._memory and not t.is_conj()

    @contextlib.contextmanager
    def _unobserved(self) -> Iterator[None]:
        """Checkpointing counts the tensors that a pass saves, so its hooks must not see these."""
        with (
            untraced(),
            rewinding(self._states),
            torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t),
            torch.set_grad_enabled(torch.is_grad_enabled()),
        ):
            set_random_states(self._states)
            yield

    def _stand_ins(self) -> tuple[list[Any], dict[int, Tensor]]:
        """The inputs, and the autograd leaves behind them. Aliases stay aliases."""
        inputs, leaves, storages = list(self.inputs), {}, self._memory.new_storages()
        for i, (t, requires_grad, is_leaf) in self._before.items():
            if self._is_saved(t):
                t = t.new_empty(0).set_(storages[place_of(t)], t.storage_offset(), t.shape, t.stride())
            elif i in self._effects.written:
                t = t.clone()
            if requires_grad:
                leaves[i] = t = new_leaf(t, self._grad_dtypes[i])
                if not is_leaf:  # autocast casts a leaf only once, which changes how its gradients are added
                    t = t.clone() if i in self._effects.written else t.view_as(t)
            inputs[i] = t
        return inputs, leaves


def aliases(values: Mapping[int, Any], outputs: int) -> Found:
    """Among these values, which are numbered as for a `Place`, each pair of an output and a later one that overlap."""
    by_storage: dict[Any, list[int]] = {}
    for i, t in sorted(values.items()):
        if has_storage(t) and t.numel():
            by_storage.setdefault(place_of(t), []).append(i)
    pairs = [pair for own in by_storage.values() for pair in itertools.combinations(own, 2) if pair[0] < outputs]
    return {Place("alias", i, j): True for i, j in pairs if overlaps(values[i], values[j])}


def _numbered(kind: str, values: Sequence[Any]) -> Found:
    return {Place(kind, i): _detached(value) for i, value in enumerate(values)}


def _seed(y: Tensor, number: int) -> Tensor:
    generator = None if y.is_meta else torch.Generator(y.device).manual_seed(number)
    return torch.empty_like(y).normal_(generator=generator)


def _detached(y: Any) -> Any:
    return y.detach() if isinstance(y, Tensor) else y


def _dense(gradient: Tensor | None) -> Tensor | None:
    """Its layout is compared apart. That of a weight's gradient is not, since autograd gives it the weight's own."""
    return None if gradient is None else gradient.to_dense().contiguous()


def same(got: Any, want: Any) -> bool:
    if not (isinstance(got, Tensor) and isinstance(want, Tensor)):
        if isinstance(got, Tensor) and want is None:  # a gradient that eager leaves out
            return not got.any()
        return type(got) is type(want) and got == want
    laid_out = all(n <= 1 or a == b for n, a, b in zip(want.shape, got.stride(), want.stride(), strict=False))
    return got.dtype == want.dtype and (laid_out or not want.numel()) and same_bits(as_numbers(got), as_numbers(want))


def _distance(a: Any, b: Any) -> float:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or a.shape != b.shape:
        return 0.0 if same(a, b) else float("inf")
    return float((as_numbers(a).float() - as_numbers(b).float()).nan_to_num().norm())
