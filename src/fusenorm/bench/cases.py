"""The operations that `fusenorm bench ops` times, at the shapes of real models."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..norm import Norm
from .case import FP32, Arguments, Case, Maker
from .compat_cases import COMPAT_CASES
from .feature_cases import FEATURE_CASES


def row_cases(name: str, make: Callable[[Maker], Arguments]) -> list[Case]:
    """A block's two row operations, from the arguments of the larger."""

    def without_add(new: Maker) -> Arguments:
        arguments = make(new)
        arguments["x"] = arguments.pop("residual")
        del arguments["gate"]
        return arguments

    return [
        Case(name.format("norm + modulate"), "norm_modulate", without_add),
        Case(name.format("add + norm + modulate"), "add_norm_modulate", make, results=2),
    ]


def _block(new: Maker, rows: int, width: int, tables: Any, upcast: bool = False) -> Arguments:
    modulation = dict(zip(("gate", "scale", "shift"), tables, strict=False))
    return {
        "residual": new(1, rows, width),
        "x": new(1, rows, width),
        "norm": Norm("layer", upcast=upcast),
    } | modulation


def wan(rows: int, width: int, new: Maker) -> Arguments:
    return _block(new, rows, width, new(1, 6, width, dtype=FP32).chunk(6, 1), upcast=True)


def _ti2v(new: Maker) -> Arguments:
    pairs = zip(new(1, 1, 6, 3072, dtype=FP32).unbind(2), new(1, 27280, 6, 3072).unbind(2), strict=True)
    return _block(new, 27280, 3072, pairs, upcast=True)


def flux(rows: int, new: Maker) -> Arguments:
    return _block(new, rows, 3072, new(1, 1, 6 * 3072).chunk(6, 2))


def _select(new: Maker) -> Arguments:
    index = (torch.arange(8192, device=new.device) >= 4096).int()[None]
    return _block(new, 8192, 3072, new(1, 2, 6 * 3072).chunk(6, 2)) | {"index": index}


def _transposed(tokens: int, new: Maker) -> Arguments:
    """HunyuanVideo's stream, which has 118,800 tokens at 720p. At 32,760, every other column starts mid-sector."""
    return _block(new, tokens, 3072, new(1, 1, 6 * 3072).chunk(6, 2)) | {"residual": new(1, 3072, tokens).mT}


def _scale_shift(new: Maker) -> Arguments:
    return {"x": new(1, 32760, 5120), "norm": None, "scale": new(1, 1, 5120), "shift": new(1, 1, 5120)}


def _gated_add(new: Maker) -> Arguments:
    return {"residual": new(1, 32760, 1536), "x": new(1, 32760, 1536), "gate": new(1, 1, 1536, dtype=FP32)}


def rope(tokens: int, heads: int, across: bool, new: Maker) -> Arguments:
    """Across heads, the tables are Wan's: every other entry of tables twice as wide."""
    step = 2 if across else 1
    cos, sin = (new(1, tokens, 1, 64 * step, dtype=FP32) for _ in range(2))
    norm = Norm("rms", new(heads * 128 if across else 128))
    tables = {"cos": cos[..., ::step], "sin": sin[..., step - 1 :: step]}
    return {"x": new(1, tokens, heads, 128), "interleaved": True, "norm": norm, "across_heads": across} | tables


def _llm_rope(new: Maker) -> Arguments:
    tables = {"cos": new(1, 8192, 1, 64), "sin": new(1, 8192, 1, 64)}
    return {"x": new(1, 8192, 32, 128), "interleaved": False, "norm": Norm("rms_unfused", new(128))} | tables


def _add_rms(rows: int, new: Maker) -> Arguments:
    norm = Norm("rms_unfused", new(7168))
    return {"residual": new(rows, 7168), "x": new(rows, 7168), "norm": norm, "rounding": "once"}


ADD_RMS = "Add + RMSNorm"
CASES = [
    *row_cases("Wan {}, 32760 x 1536", partial(wan, 32760, 1536)),
    *row_cases("Wan {}, 32760 x 5120", partial(wan, 32760, 5120)),
    *row_cases("Wan TI2V {}, 27280 x 3072", _ti2v),
    *row_cases("Flux {}, 4096 x 3072", partial(flux, 4096)),
    *row_cases("Select-0/1 {}, 8192 x 3072", _select),
    *row_cases("Transposed {}, 118800 x 3072", partial(_transposed, 118800)),
    *row_cases("Transposed {}, 32760 x 3072", partial(_transposed, 32760)),
    Case("Scale and shift, 32760 x 5120", "norm_modulate", _scale_shift),
    Case("Gated add, 32760 x 1536", "gated_add", _gated_add),
    Case("RoPE, norm per head, 4608 x 24 x 128", "norm_rope", partial(rope, 4608, 24, False)),
    Case("RoPE, norm across heads, 32760 x 5120", "norm_rope", partial(rope, 32760, 40, True)),
    Case("RoPE, norm across heads, 32760 x 1536", "norm_rope", partial(rope, 32760, 12, True)),
    Case("RoPE, split halves, 8192 x 32 x 128", "norm_rope", _llm_rope),
    *(
        Case(f"{ADD_RMS}, {rows} x 7168", "add_norm_modulate", partial(_add_rms, rows), results=2)
        for rows in (1, 7, 18, 32, 64, 539, 11949, 14521)
    ),
    *FEATURE_CASES,
    *COMPAT_CASES,
]
