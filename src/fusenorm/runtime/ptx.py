"""Keeping ptxas from erasing a rounding.

For sm100 and later, LLVM packs pairs of fp32 operations into one instruction. ptxas 12.9 fuses a packed multiply into
the add that follows it, despite `.rn` and `--fmad=false`. It leaves a scalar multiply alone.
"""

from __future__ import annotations

import re
from typing import Any

_PACKED = re.compile(r"\b(mul(?:\.\w+)*\.f32)x2\s+(\S+), (\S+), (\S+);")
_SCALAR = r"{ .reg .b32 a,b,c,d; mov.b64 {a, b}, \3; mov.b64 {c, d}, \4; \1 a, a, c; \1 b, b, d; mov.b64 \2, {a, b}; }"


def packs_multiplies(target: Any) -> bool:
    """For Triton's `GPUTarget`."""
    return bool(target.backend == "cuda" and target.arch >= 100)


def with_scalar_multiplies(ptx: str) -> str:
    return _PACKED.sub(_SCALAR, ptx)
