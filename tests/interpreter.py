"""Make Triton's interpreter compute what a GPU does.

Left alone, it truncates to bf16, adds bf16 as integers and does not fuse fma.
"""

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def fma(a, b, c):
    """An exact fp32 fma of arrays. The fp64 sum is rounded to odd, so that rounding it again is harmless."""
    with np.errstate(all="ignore"):
        product, c = np.asarray(a, np.float64) * np.asarray(b, np.float64), np.asarray(c, np.float64)
        total = np.asarray(product + c)
        part = total - product
        error = (product - (total - part)) + (c - part)
        even = total.view(np.int64) & 1 == 0
        odd = np.nextafter(total, np.where(error > 0, np.inf, -np.inf))
        return np.where(np.isfinite(total) & (error != 0) & even, odd, total).astype(np.float32)


def _decode(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle.data
    return (handle.data.astype(np.uint32) << 16).view(np.float32)


def _encode(values, dtype):
    if dtype != tl.bfloat16:
        return interpreter.TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype)
    values = np.array(values, np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
    return interpreter.TensorHandle(np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16), dtype)


def mend():
    builder = interpreter.InterpreterBuilder
    cast, binary = builder.cast_impl, builder.binary_op

    def cast_impl(self, x, dtype):
        return (
            _encode(_decode(x), dtype.scalar) if tl.bfloat16 in (x.dtype.scalar, dtype.scalar) else cast(self, x, dtype)
        )

    def binary_op(self, a, b, op):
        return (
            _encode(op(_decode(a), _decode(b)), tl.bfloat16)
            if a.dtype.scalar == tl.bfloat16
            else binary(self, a, b, op)
        )

    builder.cast_impl, builder.binary_op = cast_impl, binary_op
    builder.get_bf16 = lambda self, value: _encode([value], tl.bfloat16)
    builder.create_fma = lambda self, a, b, c: _encode(fma(a.data, b.data, c.data), tl.float32)

    # A loop bound that is known only at run time: NumPy 2.4 no longer turns an array of one element into an int.
    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = with_index

    # The interpreter patches triton.language again on every call of a helper, which is most of its time.
    # The kernel's launch has patched it already; Triton's own helpers also need triton.language.core.
    call = interpreter.InterpretedFunction.__call__

    def call_helper(self, *args, **kwargs):
        if self.fn.__module__.startswith("fusenorm"):
            return self.rewrite()(*args, **kwargs)
        return call(self, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_helper
