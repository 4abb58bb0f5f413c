"""`fusenorm::chain`, the operator that a compiled graph calls."""

from __future__ import annotations

from torch import Tensor

from ...dispatch.graph_operators import graph_operator
from ...dispatch.held import graph_call
from .operands import allocated, extents_of
from .plan import CHAIN
from .program import chain_of


def chain(text: str, operands: list[Tensor]) -> list[Tensor]:
    """The results of the `Chain` with this text."""
    results: list[Tensor] = graph_call(CHAIN, ("chain", text), operands)
    return results


def _allocate(text: str, operands: list[Tensor]) -> list[Tensor]:
    return allocated(extents_of(chain_of(text), operands).results, operands[0])


OPERATOR = graph_operator("chain(str text, Tensor[] operands) -> Tensor[]", chain, _allocate, direct=True)
