"""Tensors with guard bytes around and between their elements.

Every guard byte is 255. That is NaN in each floating-point dtype and outside every table as an index, so a stray read
shows in the result, as does an element that was never written. A stray write shows in `assert_intact`.
"""

import torch
from support import DEVICE
from torch.overrides import TorchFunctionMode

MARGIN = 512  # bytes on either side
_ALLOCATORS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


class Guards(TorchFunctionMode):
    """Hands out guarded tensors. Within `with`, what PyTorch allocates uninitialised is guarded too."""

    _fusenorm_passive = True  # the kernels stay on

    def __init__(self):
        super().__init__()
        self._buffers = []  # (all the bytes, the tensor among them, what the bytes were or None if it may be written)

    def empty(self, shape, strides, dtype, start=0):
        """A tensor that may be written. It begins `start` elements after an aligned address."""
        extent = 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True))
        memory = torch.full((2 * MARGIN + (start + extent) * dtype.itemsize,), 255, dtype=torch.uint8, device=DEVICE)
        offset = MARGIN // dtype.itemsize + start
        t = memory.new_zeros(0, dtype=dtype).set_(memory.untyped_storage(), offset, shape, strides)
        self._buffers.append([memory, t, None])
        return t

    def holding(self, values, strides, start=0):
        """A tensor that must keep these values."""
        t = self.empty(values.shape, strides, values.dtype, start).copy_(values)
        self._buffers[-1][2] = self._buffers[-1][0].clone()
        return t

    def allow(self, t):
        """Let a call write to the elements of a tensor that `holding` made."""
        for buffer in self._buffers:
            if buffer[0].data_ptr() == t.untyped_storage().data_ptr():
                buffer[2] = None

    def assert_intact(self):
        changed = []
        for memory, t, before in self._buffers:
            if before is None:
                memory, before, size = memory.clone(), 255, t.itemsize
                strides = [stride * size for stride in t.stride()]
                memory.as_strided((*t.shape, size), (*strides, 1), t.storage_offset() * size).fill_(255)
            changed.append((memory != before).any())
        for (_, t, before), wrong in zip(self._buffers, torch.stack(changed).tolist(), strict=True):
            what = "a guard of the output" if before is None else "the input"
            assert not wrong, f"{what} of shape {list(t.shape)} and strides {list(t.stride())} was written to"

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _ALLOCATORS and result.device.type == DEVICE:
            return self.empty(result.shape, result.stride(), result.dtype)
        return result
