"""diffusers' SwiGLU, whose two operands are the halves of one product."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..activations import activated
from ..rewrite import Rewrite


def _forward(self: Any, hidden_states: Tensor) -> Tensor:
    value, gate = self.proj(hidden_states).chunk(2, -1)
    return activated(gate, self.activation, value).computed()


REWRITE = Rewrite("diffusers.models.activations.SwiGLU", _forward)
