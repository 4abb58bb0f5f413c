"""diffusers' SwiGLU and GEGLU, whose two operands are the halves of one product."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from ..activations import activated
from ..rewrite import OptionalRewrite, Rewrite, run_stock

UPSTREAM = "diffusers.models.activations"


def _swiglu(self: Any, hidden_states: Tensor) -> Tensor:
    value, gate = self.proj(hidden_states).chunk(2, -1)
    return activated(gate, self.activation, value).computed()


def _geglu(self: Any, hidden_states: Tensor) -> Any:
    if sys.modules[UPSTREAM].is_torch_npu_available():
        return run_stock(self, "diffusers has a kernel of its own for NPUs", hidden_states)
    value, gate = self.proj(hidden_states).chunk(2, -1)
    return activated(gate, self.gelu, value, "gelu none").computed()


REWRITES = (
    Rewrite(f"{UPSTREAM}.SwiGLU", _swiglu),
    OptionalRewrite(f"{UPSTREAM}.GEGLU", _geglu, (f"{UPSTREAM}.GEGLU.gelu",)),
)
