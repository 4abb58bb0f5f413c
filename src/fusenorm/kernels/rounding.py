"""Arithmetic that rounds where eager PyTorch does. Kernels are compiled with fp fusion off."""

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def widen(a: tensor) -> tensor:
    """a in fp32, for an add or a multiply whose result may be rounded to fp16.

    bf16 is converted by a shift. After a plain cast LLVM would narrow that operation to fp16, and lose bf16's range.
    """
    if a.dtype == tl.bfloat16:
        a = (a.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return a.to(tl.float32)


@triton.jit
def promote(a: tensor, b: tensor) -> "tuple[tensor, tensor]":
    """PyTorch's rule for fp32, bf16 and fp16: any two different dtypes promote to fp32."""
    if a.dtype != b.dtype:
        if a.dtype != tl.float32 and b.dtype != tl.float32:
            a, b = widen(a), widen(b)
        a, b = a.to(tl.float32), b.to(tl.float32)
    return a, b


@triton.jit
def add(a: tensor, b: tensor) -> tensor:
    a, b = promote(a, b)
    return a + b


@triton.jit
def sub(a: tensor, b: tensor) -> tensor:
    a, b = promote(a, b)
    return a - b


@triton.jit
def mul(a: tensor, b: tensor) -> tensor:
    a, b = promote(a, b)
    return a * b


@triton.jit
def offset(a: tensor, number: "tensor | None") -> tensor:
    """number + a, where None stands for 1. PyTorch keeps a Python number in fp32."""
    if number is None:
        result = a + tl.full(a.shape, 1.0, tl.float32).to(a.dtype)
    else:
        result = (a.to(tl.float32) + number).to(a.dtype)
    return result


@triton.jit
def negate(a: tensor) -> tensor:
    """Triton's unary minus is 0 - a, which loses the sign of zero."""
    return a * -1.0


@triton.jit
def fma(a: tensor, b: tensor, c: tensor) -> tensor:
    """a * b + c in fp32, rounded once."""
    return tl.fma(a.to(tl.float32), b.to(tl.float32), c.to(tl.float32))


@triton.jit
def rsqrt(a: tensor) -> tensor:
    """CUDA's rsqrtf. Triton's flushes a subnormal argument to zero, so that is scaled by 2^24 first."""
    tiny = a < 1.1754943508222875e-38
    root = tl.rsqrt(tl.where(tiny, a * 16777216.0, a))
    return tl.where(tiny, root * 4096.0, root)
