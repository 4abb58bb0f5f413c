"""The self-check of a rotation: whether PyTorch fuses the same products into fmas as the kernel does."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ... import reference
from ...dispatch.exactness import require
from ...dispatch.selfcheck import Check, Random, run_once
from ...eager.equality import same_bits
from ...kernels.spec import Formula
from ...reference import Arithmetic
from ...runtime.layout import Memory
from .launch import rope_launch
from .operands import RopeOperands
from .spec import Rotation


def require_arithmetic(arithmetic: Arithmetic, x: Tensor) -> str:
    """`require` it, unless it has no fma. Returns the note for `trace`."""
    if arithmetic == "separate":
        return ""
    check = Check(arithmetic, f"{arithmetic} RoPE", partial(_try_arithmetic, arithmetic), sums=False)
    note = require(check, x.device).note
    if arithmetic == "addcmul" and x.itemsize == 2:  # a complex multiply is always in fp32
        name = f"addcmul in {x.dtype}"
        require(Check(name, name, partial(_try_addcmul, x.dtype), sums=False), x.device)
    return note


def _try_addcmul(dtype: torch.dtype, random: Random) -> bool:
    """That it rounds its fp32 result, and nothing before."""
    a, b, c = random(3, 4096).to(dtype)
    return same_bits(a.addcmul(b, c), a.float().addcmul(b.float(), c.float()).to(dtype))


def _try_arithmetic(arithmetic: Arithmetic, random: Random) -> bool:
    x, cos, sin = random(1, 64, 8, 128), random(1, 64, 1, 64), random(1, 64, 1, 64)
    operands = RopeOperands(x, cos, sin, out=(out := torch.empty_like(x)))
    rotation = Rotation(8, 128, 64, True, arithmetic, across_heads=False, shared_tables=True)
    run_once(rope_launch(operands, Memory.of(out), Formula(), rotation, 0.0), operands)
    return same_bits(out, reference.norm_rope(x, cos, sin, interleaved=True, arithmetic=arithmetic))
