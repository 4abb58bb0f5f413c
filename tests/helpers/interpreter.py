"""Make Triton's interpreter compute what a GPU does.

Left alone, it truncates to bf16, adds bf16 as integers and does not fuse fma. It also spends most of its time on
work that changes no result.
"""

import dataclasses

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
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
        is_bf16 = a.dtype.scalar == tl.bfloat16
        values = op(_decode(a), _decode(b)) if is_bf16 else (result := binary(self, a, b, op)).data
        if values.dtype == bool:  # it would give a comparison the type of its operands
            return interpreter.TensorHandle(values, tl.int1)
        return _encode(values, tl.bfloat16) if is_bf16 else result

    builder.cast_impl, builder.binary_op = cast_impl, binary_op
    builder.get_bf16 = lambda self, value: _encode([value], tl.bfloat16)
    builder.create_fma = lambda self, a, b, c: _encode(fma(a.data, b.data, c.data), tl.float32)

    functions = "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "floor", "ceil", "tanh"
    for name, function in {"nearbyint": np.rint, **{name: getattr(np, name) for name in functions}}.items():
        setattr(libdevice, name, lambda x, f=function: tl.tensor(_encode(f(x.handle.data), tl.float32), x.type))
    libdevice.fast_dividef = lambda a, b: a / b

    _patch_language_once()
    _remember_types()
    # Its overflow checks end in an assertion that is off, and triple the work of each integer operation.
    options = interpreter.interpreter_builder.options
    interpreter.interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=False)


def _patch_language_once():
    """The interpreter would patch triton.language again for each launch, and for each call of a helper."""
    patch, patched = interpreter._patch_lang, []

    def patch_once(function):
        if not patched:
            patched.extend(map(patch, (function, tl.standard.zeros.fn)))  # the second sees triton.language.core
            # A loop bound that is known only at run time: NumPy 2.4 does not turn an array of one element into an int.
            tl.tensor.__index__ = lambda self: int(self.handle.data.item())
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once


def _remember_types():
    """Each operation builds the same few types and shapes anew."""
    new_block, new_tensor, np_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    blocks, tensors, np_dtypes = {}, {}, {}

    def block(self, element_ty, shape):
        key = element_ty.name, *[getattr(extent, "value", extent) for extent in shape]
        if key not in blocks:
            new_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    def numpy_type(type):
        if type.name not in np_dtypes:
            np_dtypes[type.name] = np_dtype(type)
        return np_dtypes[type.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, numpy_type
    equal = tl.dtype.__eq__
    tl.dtype.__eq__ = lambda self, other: self.name == other.name if type(other) is tl.dtype else equal(self, other)
