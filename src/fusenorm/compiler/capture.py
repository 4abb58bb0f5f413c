"""Recording a CUDA graph through the driver.

`torch.cuda.CUDAGraph` takes over the default generator while it records, so a `torch.randn` in another thread raises.
This leaves the generator alone, and cannot record work that draws random numbers.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable
from ctypes import byref, c_uint64, c_void_p
from typing import Any

import torch
import torch.nn.functional as F

_THREAD_LOCAL = 1  # a capture that lets other threads go on allocating
_NON_BLOCKING = 1  # a stream that the default one does not wait for
_AUTO_FREE_ON_LAUNCH = 1  # for PyTorch's cudaMallocAsync allocator


class Lane:
    """What the recordings that replay on one stream share. They never overlap, so they can use the same memory."""

    def __init__(self, device: torch.device, stream: int) -> None:
        self.device, self.stream, self.pool = device, stream, torch.cuda.graph_pool_handle()


class CudaGraph:
    """Records what `work` launches, and does not run it. `outputs` are what it returned, in the lane's memory."""

    def __init__(self, lane: Lane, work: Callable[[], Any]) -> None:
        self._lane, self._executable = lane, c_void_p()
        index, graph = lane.device.index, c_void_p()
        with torch.cuda.device(index), torch.cuda.stream(side := _side_stream(index, lane.stream)):
            _make_workspaces(index)
            torch._C._cuda_beginAllocateCurrentThreadToPool(index, lane.pool)
            weakref.finalize(self, _release, self._executable, index, lane.pool).atexit = False
            try:
                _call("cuStreamBeginCapture_v2", c_void_p(side.cuda_stream), _THREAD_LOCAL)
                try:
                    self.outputs = work()
                finally:
                    _call("cuStreamEndCapture", c_void_p(side.cuda_stream), byref(graph))
                _call("cuGraphInstantiateWithFlags", byref(self._executable), graph, c_uint64(_AUTO_FREE_ON_LAUNCH))
            finally:
                torch._C._cuda_endAllocateToPool(index, lane.pool)
                if graph:
                    _driver().cuGraphDestroy(graph)

    def replay(self) -> None:
        with torch.cuda.device(self._lane.device.index):  # the default stream's handle means that of the current GPU
            _call("cuGraphLaunch", self._executable, c_void_p(self._lane.stream))


@functools.cache
def _side_stream(index: int, stream: int) -> Any:
    """PyTorch's are shared, and another thread's work would be recorded. It is kept, like its cuBLAS workspace."""
    _call("cuStreamCreate", byref(handle := c_void_p()), _NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value or 0, index)


def _make_workspaces(index: int) -> None:
    """Those of cuBLAS and cuBLASLt, in a pool that is never released: Inductor may free them under a recording."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(index, pool := _lasting_pool())
    try:
        x = torch.empty(16, 16, dtype=torch.float16, device=index)
        F.linear(x @ x, x, x[0])
    finally:
        torch._C._cuda_endAllocateToPool(index, pool)


_lasting_pool = functools.cache(torch.cuda.graph_pool_handle)


def _release(executable: c_void_p, index: int, pool: Any) -> None:
    if executable:
        _driver().cuGraphExecDestroy(executable)
    torch._C._cuda_releasePool(index, pool)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA's error {status}")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
