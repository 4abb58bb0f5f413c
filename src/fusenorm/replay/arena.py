"""The memory of the recordings that replay on one stream. They never overlap, so they all use the same.

It is no private pool, which would be lost to the rest of the program. It is what PyTorch's allocator has cached for a
side stream, on which nothing runs. So the allocator frees it when an allocation would fail, or on `empty_cache`. Before
a replay all of it is allocated again. If that gives other addresses, the recordings have lapsed.
"""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Iterator

import torch
from torch import Tensor

from ..runtime import capture
from ..runtime.private import current_device, current_stream
from ..sites.pacing import running
from .refusal import Kept

_LARGEST_SMALL = 2**20  # bytes of a block in the allocator's segments for small ones


def serves(device: torch.device) -> bool:
    """The recordings are made through NVIDIA's driver, and with PyTorch's own allocator."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_allocator_backend() == "native"


def arena_for(device: torch.device) -> Arena | None:
    """That of the current stream. None while another device is the current one."""
    return _arena(device, current_stream(device.index)) if current_device() == device.index else None


class Arena:
    """Use it under `capture.lock`. A recording is good while the `generation` is the one that it was made in."""

    def __init__(self, device: torch.device, stream: int) -> None:
        self.device, self.generation = device, 0
        self._stream, self._side = stream, capture.side_stream(device, ("arena", stream))
        self._blocks: dict[int, int] = {}  # sizes by address, which together fill its segments
        self._held: list[int] = []

    def hold(self) -> int:
        """Until the end of the model's call. Returns the generation."""
        if not self._held and self._blocks:
            side = self._side.cuda_stream
            with contextlib.suppress(torch.OutOfMemoryError):
                for size in self._blocks.values():
                    self._held.append(address := torch._C._cuda_cudaCachingAllocator_raw_alloc(size, side))
                    if self._blocks.get(address) != size:
                        break
            if self._blocks.keys() != set(self._held):
                self.let_go()
                self.generation, self._blocks = self.generation + 1, {}
            elif running.at_end is not None:
                running.at_end.append(self.let_go)
        return self.generation

    def let_go(self) -> None:
        with capture.lock:
            if self._held:  # an expandable segment is unmapped once its own stream is idle
                self._side.wait_stream(_stream_of(self.device, self._stream))
            while self._held:
                torch._C._cuda_cudaCachingAllocator_raw_delete(self._held.pop())

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """What the block allocates is in the arena, and must all be freed by its end."""
        self.let_go()
        with capture.recording_on(self._side), capture.allocator_told_of_a_capture(self.device):
            before = self._survey()
            try:
                yield
            finally:
                if (after := self._survey()) > before:
                    gc.collect()
                    after = self._survey()
        if after > before:
            raise Kept("something keeps a tensor that it has made")

    def begin(self) -> capture.CudaGraph:
        return capture.CudaGraph(self.device, self._stream)

    def borrowed(self, t: Tensor) -> Tensor:
        """A tensor on the same memory, which does not keep that allocated."""
        own = t.untyped_storage()
        storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), t.device, own.nbytes())
        with torch.inference_mode(False):
            return torch.empty(0, dtype=t.dtype, device=t.device).set_(storage, t.storage_offset(), t.shape, t.stride())

    def _survey(self) -> int:
        """Note the segments. Returns how many of their bytes are allocated."""
        place, blocks, allocated = (self.device.index, self._side.cuda_stream, (0, 0)), dict[int, int](), 0
        for segment in torch.cuda.memory_snapshot():
            if (segment["device"], segment["stream"], tuple(segment["segment_pool_id"])) == place:
                address, size = segment["address"], segment["total_size"]
                step = _LARGEST_SMALL if segment["segment_type"] == "small" else size
                blocks |= dict.fromkeys(range(address, address + size, step), step)
                allocated += segment["allocated_size"]
        if any(blocks.get(address, 0) < size for address, size in self._blocks.items()):
            self.generation += 1
        self._blocks = blocks
        return allocated


_arena = functools.cache(Arena)


@functools.cache
def _stream_of(device: torch.device, handle: int) -> torch.cuda.Stream:
    return torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
