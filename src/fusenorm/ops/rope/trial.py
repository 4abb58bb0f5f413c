"""The self-check of a rotation: which products PyTorch fuses into fmas."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ... import reference
from ...dispatch.exactness import Allowed, require
from ...dispatch.selfcheck import Check, Random, run_once
from ...eager.equality import same_bits
from ...kernels.spec import Formula
from ...reference import Arithmetic
from ...runtime.layout import Memory
from .launch import rope_launch
from .operands import RopeOperands
from .spec import COMPLEX_FORMS, Rotation


def require_arithmetic(arithmetic: Arithmetic, x: Tensor) -> Allowed:
    """`require` it, unless it has no fma. The verdict is its form, for `Rotation.arithmetic`."""
    if arithmetic == "separate":
        return Allowed(arithmetic, "")
    allowed = require(form_check(arithmetic), x.device)
    if arithmetic == "addcmul" and x.itemsize == 2:  # a complex multiply is always in fp32
        name = f"addcmul in {x.dtype}"
        require(Check(name, name, partial(_try_addcmul, x.dtype), sums=False), x.device)
    return allowed


def form_check(arithmetic: Arithmetic) -> Check:
    forms = COMPLEX_FORMS if arithmetic == "complex" else (arithmetic,)
    return Check(arithmetic, f"{arithmetic} RoPE", partial(_try_forms, arithmetic, forms), forms[0], sums=False)


def _try_addcmul(dtype: torch.dtype, random: Random) -> bool:
    """That it rounds its fp32 result, and nothing before."""
    a, b, c = random(3, 4096).to(dtype)
    return same_bits(a.addcmul(b, c), a.float().addcmul(b.float(), c.float()).to(dtype))


def _try_forms(arithmetic: Arithmetic, forms: Sequence[str], random: Random) -> str | None:
    """PyTorch has one kernel for tables that broadcast, and another for those that do not. Both must agree."""
    x, cos, sin = random(1, 64, 8, 128), random(1, 64, 1, 64), random(1, 64, 1, 64)
    twin = partial(reference.norm_rope, x, interleaved=True, arithmetic=arithmetic)
    want = twin(cos, sin), twin(cos.repeat(1, 1, 8, 1), sin.repeat(1, 1, 8, 1))
    operands = RopeOperands(x, cos, sin, out=(out := torch.empty_like(x)))
    for form in forms:
        rotation = Rotation(8, 128, 64, True, form, across_heads=False, shared_tables=True)
        run_once(rope_launch(operands, Memory.of(out), Formula(), rotation, 0.0), operands)
        if same_bits((out, out), want):
            return form
    return None
