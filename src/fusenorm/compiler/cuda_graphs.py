"""Replaying a compiled graph as a CUDA graph, for the back end alone. It has no module, as `replay` needs.

Dynamo's guards still run before each replay, so nothing that changes in the model is missed. Weights, and whatever
the graph writes to, are read where they are, and there is one recording for each set of their addresses. All other
inputs are copied in, and every result is copied out, so no later call can overwrite it.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.fx import GraphModule

from ..runtime import capture
from ..runtime.device import capturing
from ..runtime.layout import copy_alike
from ..runtime.private import current_stream
from ..sites.settings import replay_settings
from .checking.trial import Graph
from .tracing.graphs import Effects, example

_MOST_RECORDINGS = 1024  # of one graph. Offloaded weights may land on a new address each time
_MOST_SIZES = 8  # a cache that grows has a new length on every call
_MEMORY_SHARE = 1 / 16  # of the GPU's, that the results of one graph's recordings may hold


class _Recording(NamedTuple):
    graph: capture.CudaGraph
    inputs: list[Tensor]
    outputs: Sequence[Any]
    pool: _Pool


class _Pool:
    """The memory of the recordings that replay on one stream. They never overlap, so they can all use the same."""

    def __init__(self) -> None:
        self.handle, self.uses = torch.cuda.graph_pool_handle(), list[torch.device]()
        weakref.finalize(self, _release, self.handle, self.uses).atexit = False


def _release(pool: Any, uses: list[torch.device]) -> None:
    for device in uses:
        capture.release(pool, device)


_pools = weakref.WeakValueDictionary[tuple[torch.device, int], _Pool]()


class Replayed:
    """`resident` are the positions of the inputs that stay where they are, besides those that it writes to."""

    def __init__(self, run: Graph, inputs: Sequence[Any], resident: Collection[int], effects: Effects) -> None:
        written = effects.written
        tensors = [i for i, t in enumerate(inputs) if isinstance(t, Tensor)]
        self._run, self._device, self._written = run, inputs[tensors[0]].device, list(written)
        self._resident = [i for i in tensors if i in resident or i in written]
        self._copied = [i for i in tensors if i not in self._resident]
        self._sizes = [i for i in range(len(inputs)) if i not in tensors]
        self._recordings: dict[Any, _Recording | None] = {}
        self._buffers: dict[Any, list[Tensor]] = {}
        self._failed = False
        self._spare_bytes = _MEMORY_SHARE * torch.cuda.get_device_properties(self._device).total_memory

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        shared = current_stream(self._device.index), *[inputs[i] for i in self._sizes]
        key = shared, *replay_settings(), *[inputs[i].data_ptr() for i in self._resident]
        if capturing(self._device):
            return self._run(*inputs)
        with capture.lock:
            if (recording := self._recordings.get(key)) is None:
                # The first call with these addresses may be the last, and it warms the kernels up.
                if key in self._recordings and self._has_room(shared):
                    recording = self._recordings[key] = self._record(shared, inputs)
                elif len(self._recordings) < _MOST_RECORDINGS:
                    self._recordings[key] = None
                if recording is None:
                    return self._run(*inputs)
            for buffer, i in zip(recording.inputs, self._copied, strict=True):
                copy_alike(buffer, inputs[i])
            recording.graph.replay()
            if self._written:
                increment_version([inputs[i] for i in self._written])
            return [copy_alike(_like(y), y) if isinstance(y, Tensor) else y for y in recording.outputs]

    def _has_room(self, shared: tuple[Any, ...]) -> bool:
        return (
            not self._failed and self._spare_bytes > 0 and (shared in self._buffers or len(self._buffers) < _MOST_SIZES)
        )

    def _record(self, shared: tuple[Any, ...], inputs: Sequence[Any]) -> _Recording | None:
        device, stream = self._device, shared[0]
        pool = _pools.get((device, stream)) or _Pool()
        try:
            if shared not in self._buffers:
                with torch.inference_mode(False):
                    self._buffers[shared] = [_like(inputs[i]) for i in self._copied]
            buffers = dict(zip(self._copied, self._buffers[shared], strict=True))
            arguments = [buffers.get(i, given) for i, given in enumerate(inputs)]
            with capture.recording_on(capture.side_stream(device, stream)), capture.allocating_in(pool.handle, device):
                pool.uses.append(device)
                graph = capture.CudaGraph(device, stream)
                try:
                    outputs = self._run(*arguments)
                finally:
                    graph.end()
        except Exception as error:
            self._failed = True
            warnings.warn(
                f"fusenorm: a graph runs without a CUDA graph, since recording it failed: {error}", stacklevel=2
            )
            return None
        _pools[device, stream] = pool
        self._spare_bytes -= sum(y.untyped_storage().nbytes() for y in outputs if isinstance(y, Tensor))
        return _Recording(graph, self._buffers[shared], outputs, pool)


def can_replay(graph: GraphModule, inputs: Sequence[Any], effects: Effects) -> bool:
    """It is all on one GPU, draws nothing and needs no gradient, and each result can be copied without a change."""
    tensors = [t for node in graph.graph.nodes if isinstance(t := example(node), Tensor)]
    outputs = [t for node in graph.graph.output_node().all_input_nodes if isinstance(t := example(node), Tensor)]
    given = [t for node in graph.graph.nodes if node.op == "placeholder" and isinstance(t := example(node), Tensor)]
    storages = [id(t.untyped_storage()) for t in outputs]
    return (
        bool(given)
        and not effects.drawn_on
        and {t.device for t in tensors} == {given[0].device}
        and given[0].is_cuda
        and all(type(t) in (Tensor, torch.nn.Parameter) for t in inputs if isinstance(t, Tensor))
        and not any(t.requires_grad for t in outputs)
        and len(set(storages) - {id(t.untyped_storage()) for t in given}) == len(outputs)
    )


def _like(t: Tensor) -> Tensor:
    return t.new_empty_strided(t.shape, t.stride())
