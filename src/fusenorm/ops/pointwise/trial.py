"""The self-check of SiLU. Triton's and PyTorch's exponentials come from different releases of one library."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F

from ...dispatch.exactness import Allowed, require
from ...dispatch.operands import memory_by_field
from ...dispatch.selfcheck import Check, Random, run_once
from ...eager.equality import same_bits
from .launch import pointwise_launch
from .operands import PointwiseOperands, Steps


def require_silu(steps: Steps, dtype: torch.dtype, device: torch.device) -> Allowed:
    """`require` it, if it is among the steps. The verdict is the quickest form of it that has PyTorch's bits."""
    if "silu" not in steps:
        return Allowed("silu", "")
    name = f"SiLU in {dtype}"
    return require(Check(name, name, partial(_try_silu, dtype), assumed="silu", sums=False), device)


def _try_silu(dtype: torch.dtype, random: Random) -> str | None:
    """On every 16-bit value. In fp32, on every bf16 value and on as many random ones."""
    patterns = torch.arange(2**16, device=random.device).to(torch.int16)
    if dtype == torch.float32:
        x = torch.cat([patterns.view(torch.bfloat16).float(), 8 * random(2**16)]).view(-1, 64)
    else:
        x = patterns.view(dtype).view(-1, 64)
    operands = PointwiseOperands(x, out=(out := torch.empty_like(x)))
    memory = memory_by_field(operands)
    for form in ("quick silu", "silu") if dtype == torch.bfloat16 else ("silu",):
        run_once(pointwise_launch(memory, ("silu",), form), operands)
        if same_bits(out, F.silu(x)):
            return form
    return None
