"""A recorded call: CUDA graphs with pauses between them, and the copies into them and out of them.

Arguments are copied in, and every result is copied out. So no later call can overwrite a tensor that the user holds,
and nothing in the arena has to last from one replay to the next.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.layout import Memory, allocate, copy_alike, layout_of
from ..runtime.replacing import replaced
from ..sites.memory import storage_address
from . import pauses
from .arena import Arena
from .calls import Arguments, Copied, Template, contents, refill, template_of
from .operators import Findings, as_recorded
from .pauses import Late
from .refusal import Refused

Take = Callable[[], Sequence[Tensor]]  # tensors out of the arena


class Unwanted(Exception):
    pass


class _Piece(NamedTuple):
    graph: Any
    takes: list[Take]  # what they give is added to the values
    build: Template  # a pause's function, arguments and keywords. For the last piece, the result and the containers
    into: Tensor | None = None  # where an attention's result goes
    has_no_mask: bool | None = None  # for the pause of a mask


class Recording:
    """Records `run`, and does not execute it. Raises `Refused`."""

    def __init__(
        self, arena: Arena, run: Callable[..., Any], call: Arguments, findings: Findings, resident: set[int]
    ) -> None:
        recorder = _Recorder(arena, resident, findings)
        with arena.recording():
            recorder.record(run, call)
        if recorder.failure:
            raise torch.OutOfMemoryError if recorder.is_short_of_memory else Refused(recorder.failure)
        self.generation, self.changed = arena.generation, recorder.changed
        *self._paused, self._last = recorder.pieces
        self.is_harmless = not (self._paused or findings.written or findings.asserting)  # if its result is dropped
        buffers = recorder.buffers
        self._expanded = [(buffer, i) for i, buffer in buffers.items() if 0 in buffer.stride()]
        self._given = [i for i, buffer in buffers.items() if 0 not in buffer.stride()]
        self._buffers = [buffers[i] for i in self._given]

    def replay(self, values: list[Any], is_wanted: Callable[[], bool] | None = None) -> Any:
        """`values` are those of the call's `Arguments`. Raises `Unwanted` if it is not, once it has been launched."""
        result, filled = self.run(values, _call)
        if is_wanted is not None and not is_wanted():
            raise Unwanted
        for i, items in zip(self.changed, filled, strict=True):
            refill(values[i], items)
        return result

    def run(self, values: list[Any], pause: pauses.Pause) -> Any:
        """The result, and what is to be in each of the `changed` arguments. It extends `values`."""
        if self._given:
            torch._foreach_copy_(self._buffers, [values[i] for i in self._given])
        for buffer, i in self._expanded:
            copy_alike(buffer, values[i])
        for graph, takes, build, into, has_no_mask in self._paused:
            graph.replay()
            for take in takes:
                values += take()
            values += pause(*build(values))
            if into is not None:
                into.copy_(values[-2])
            elif has_no_mask is not None and has_no_mask != (values[-2] is None):
                raise pauses.OtherMask(len(values), has_no_mask)
        self._last.graph.replay()
        for take in self._last.takes:
            values += take()
        return self._last.build(values)


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


class _Recorder:
    def __init__(self, arena: Arena, resident: set[int], findings: Findings) -> None:
        self._arena, self._resident, self._findings = arena, resident, findings
        self._attended, self._masks = iter(findings.attended), iter(findings.masks)
        self._values: list[Any] = []  # as a replay will have them. None for a tensor that is made in the arena
        self._graph: Any = None
        self.pieces: list[_Piece] = []
        self.buffers: dict[int, Tensor] = {}
        self.changed: list[int] = []
        self.failure: str | None = None
        self.is_short_of_memory = False

    def record(self, run: Callable[..., Any], call: Arguments) -> None:
        """An error is kept only as text, since its traceback would keep the arena's tensors."""
        try:
            self._record(run, call)
        except (Exception, Refused) as error:
            self.failure = str(error) if type(error) is Refused else f"recording it failed: {error}".splitlines()[0]
            self.is_short_of_memory = isinstance(error, torch.OutOfMemoryError)
        finally:
            if self._graph is not None:
                with contextlib.suppress(RuntimeError):
                    self._graph.end()
            pauses.disconnect(self._values)
            self._values.clear()

    def _record(self, run: Callable[..., Any], call: Arguments) -> None:
        static = {i: allocate(layout_of(call.values[i]), self._arena.device) for i in self._findings.read}
        self.buffers = {i: self._arena.borrowed(t) for i, t in static.items()}
        copy = Copied(call, static | {i: Late(call.values[i], self._pause) for i in call.late})
        self._values, self._graph = list(copy.values), self._arena.begin()
        with as_recorded(call, self._pause, self._findings.makers), _capture_hidden():
            result = run(*copy.args, **copy.kwargs)
        self.changed = copy.changed()
        self._end_piece((result, tuple(contents(copy.values[i]) for i in self.changed)), is_pause=False, lends=False)

    def _pause(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A cache may keep what it is given, and so gets copies."""
        self._end_piece((function, args, kwargs), is_pause=True, lends=function is not pauses.update)
        results: tuple[Any, Any]
        if function is pauses.update:
            results = Late(args[1]), Late(args[2])
            self._values += results
        elif function is pauses.mask:
            self._values += (results := (next(self._masks), None))
            self.pieces[-1] = self.pieces[-1]._replace(has_no_mask=results[0] is None)
        else:
            layout, has_weights = next(self._attended)
            y = allocate(layout, self._arena.device)
            results = y, Late(y) if has_weights else None
            self.pieces[-1] = self.pieces[-1]._replace(into=self._arena.borrowed(y))
            self._values += None, results[1]
        self._graph = self._arena.begin()
        return results

    def _end_piece(self, value: Any, is_pause: bool, lends: bool) -> None:
        places = {id(each): i for i, each in enumerate(self._values) if each is not None}
        given = {storage_address(t) for t in self._values if type(t) is Tensor}
        made: dict[int, dict[int, Tensor]] = {}  # by their storages, and then by their ids

        def collect(each: Any) -> int | None:
            if type(each) is not Tensor or id(each) in places:
                return places.get(id(each))
            if each.device != self._arena.device or (each.numel() and storage_address(each) in given | self._resident):
                raise Refused("it gives back a view of an argument or of a weight, or a tensor on another device")
            made.setdefault(storage_address(each) or id(each), {})[id(each)] = each
            return 0

        template_of(value, collect, is_pause)
        graph, self._graph = self._graph, None
        graph.end()
        takes = []
        for sharing in made.values():
            places |= {key: len(self._values) + n for n, key in enumerate(sharing)}
            self._values += [None] * len(sharing)
            takes.append(_taking([*map(self._arena.borrowed, sharing.values())], lends))
        self.pieces.append(_Piece(graph, takes, template_of(value, lambda each: places.get(id(each)), is_pause)))
        made.clear()


def _taking(tensors: list[Tensor], lends: bool) -> Take:
    """They share one storage, and so do their copies, with the same offsets and strides."""
    if lends:
        return lambda: tensors
    first, storage = tensors[0], tensors[0].untyped_storage()
    if (
        len(tensors) == 1
        and first.nbytes == storage.nbytes()
        and torch.empty_like(first, device="meta").stride() == first.stride()
    ):
        return lambda: (first.clone(),)
    layouts = [Memory(t.shape, t.stride(), t.dtype, t.storage_offset()) for t in tensors]  # type: ignore[arg-type]

    def take() -> list[Tensor]:
        own = storage.clone()
        return [first.new_empty(0, dtype=m.dtype).set_(own, m.address, m.shape, m.strides) for m in layouts]

    return take


@contextlib.contextmanager
def _capture_hidden() -> Iterator[None]:
    """Libraries take another branch while a graph is being captured, which may round differently."""
    truth = torch.cuda.graphs._cuda_isCurrentStreamCapturing  # type: ignore[attr-defined]

    def answer() -> bool:
        asking = str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0]
        return asking in ("torch", "fusenorm") and truth()

    with replaced(torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", answer):
        yield
