"""diffusers' SwiGLU and GEGLU, whose two operands are the halves of one product."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from ...runtime.trace import count_fallback
from ...sites.stock import run_stock
from ..activations import activated
from ..rewrite import OptionalRewrite, Rewrite
from ..streams import are_plain

UPSTREAM = "diffusers.models.activations"


def unfused_gate(gate: Any) -> str | None:
    """Why no kernel can take this product, or None."""
    if not are_plain(gate):
        return "its product needs a gradient, or is not a plain tensor"
    return None if gate.itemsize == 2 else "its product does not have 16 bits"


def _gated(self: Any, x: Tensor, activation: Any, function: str | None = None) -> Tensor:
    value, gate = self.proj(x).chunk(2, -1)
    if (y := activated(gate, activation, value, function)).function is None:
        count_fallback(unfused_gate(gate) or "its activation has hooks, or is another")
    return y.computed()


def _swiglu(self: Any, hidden_states: Tensor) -> Tensor:
    return _gated(self, hidden_states, self.activation)


def _geglu(self: Any, hidden_states: Tensor) -> Any:
    if sys.modules[UPSTREAM].is_torch_npu_available():
        return run_stock(self, "diffusers has a kernel of its own for NPUs", hidden_states)
    return _gated(self, hidden_states, self.gelu, "gelu none")


WHEN = "for 16-bit input"
REWRITES = (
    Rewrite(f"{UPSTREAM}.SwiGLU", _swiglu, leaf=True, when=WHEN),
    OptionalRewrite(f"{UPSTREAM}.GEGLU", _geglu, (f"{UPSTREAM}.GEGLU.gelu",), leaf=True, when=WHEN),
)
