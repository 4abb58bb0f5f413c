"""Recording a CUDA graph through the driver.

`torch.cuda.CUDAGraph` takes over the default generator while it records, so a `torch.randn` in another thread raises.
This leaves the generator alone, and cannot record work that draws random numbers.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any

import torch
import torch.nn.functional as F

from .autocast import autocast_to
from .private import current_device
from .replacing import replaced

_THREAD_LOCAL = 1  # a capture that lets other threads go on allocating
_NON_BLOCKING = 1  # a stream that the default one does not wait for
_AUTO_FREE_ON_LAUNCH = 1  # for PyTorch's cudaMallocAsync allocator
_DEVICE_SYNCHRONISATIONS = ("_cuda_synchronize", "_accelerator_synchronizeDevice")  # in torch._C
_LONGEST_WAIT_S = 10  # for a recording, whose Python might itself be waiting for this thread

lock = threading.RLock()  # for a recording or a replay. They share their side streams and their memory


class CudaGraph:
    """Records what is launched on the current stream from now until `end`, and does not run it.

    `stream` is the handle of the one that it is replayed on.
    """

    def __init__(self, device: torch.device, stream: int) -> None:
        self._index, self._stream, self._executable = device.index, c_void_p(stream), c_void_p()
        self._recorded_on = c_void_p(torch.cuda.current_stream(device).cuda_stream)
        _call("cuStreamBeginCapture_v2", self._recorded_on, _THREAD_LOCAL)

    def end(self) -> None:
        graph, nodes = c_void_p(), c_size_t()
        try:
            _call("cuStreamEndCapture", self._recorded_on, byref(graph))
            _call("cuGraphGetNodes", graph, None, byref(nodes))
            if nodes.value:
                _call("cuGraphInstantiateWithFlags", byref(self._executable), graph, c_uint64(_AUTO_FREE_ON_LAUNCH))
                weakref.finalize(self, _driver().cuGraphExecDestroy, self._executable).atexit = False
        finally:
            if graph:
                _driver().cuGraphDestroy(graph)

    def replay(self) -> None:
        if current_device() != self._index:  # the default stream's handle means that of the current GPU
            with torch.cuda.device(self._index):
                self.replay()
        elif self._executable:
            _call("cuGraphLaunch", self._executable, self._stream)


@functools.cache
def side_stream(device: torch.device, purpose: Any) -> Any:
    """PyTorch's are shared, and another thread's work would be recorded. It is kept, like its cuBLAS workspace."""
    with torch.cuda.device(device):
        _call("cuStreamCreate", byref(handle := c_void_p()), _NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value or 0, device)


@contextlib.contextmanager
def recording_on(stream: Any) -> Iterator[None]:
    """Make a side stream current, with the workspaces of cuBLAS and cuBLASLt.

    They are in a pool that is never released: Inductor may free them under a recording.
    """
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        with allocating_in(_lasting_pool(), stream.device), autocast_to("cuda", None):
            x = torch.empty(16, 16, dtype=torch.float16, device=stream.device)
            F.linear(x @ x, x, x[0])
            del x
        with synchronisations_put_off():
            yield


@contextlib.contextmanager
def synchronisations_put_off() -> Iterator[None]:
    """CUDA refuses to synchronise a device during a capture. So another thread that wants to waits for the `lock`."""

    def later(synchronise: Callable[..., None], *args: Any) -> None:
        with contextlib.ExitStack() as stack:
            if lock.acquire(timeout=_LONGEST_WAIT_S):
                stack.callback(lock.release)
            synchronise(*args)

    with lock, contextlib.ExitStack() as stack:
        for name in _DEVICE_SYNCHRONISATIONS:
            stack.enter_context(replaced(torch._C, name, functools.partial(later, getattr(torch._C, name))))
        yield


@contextlib.contextmanager
def allocating_in(pool: Any, device: torch.device) -> Iterator[None]:
    """What this thread allocates. Each use of a pool takes one `release` before its memory is given back."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device.index, pool)


def release(pool: Any, device: torch.device) -> None:
    torch._C._cuda_releasePool(device.index, pool)


@contextlib.contextmanager
def allocator_told_of_a_capture(device: torch.device) -> Iterator[None]:
    """It then queries no event and frees no segment. It learns of one only through a pool, here an unused one."""
    with torch.cuda.stream(side_stream(device, "unused")):
        torch._C._cuda_beginAllocateCurrentStreamToPool(device.index, pool := torch.cuda.graph_pool_handle())
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device.index, pool)
        release(pool, device)


_lasting_pool = functools.cache(torch.cuda.graph_pool_handle)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA's error {status}")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
