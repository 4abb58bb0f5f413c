"""The operators through which a graph calls ComfyUI's own code for a layer.

A graph names a layer by its number in the running block, so it serves every block, and a worker can compile it.
If ComfyUI's result is not what the graph was traced for, an operator raises, and the block returns to its stock code.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor

from ..dispatch.graph_operators import graph_operator


class Layer(Protocol):
    def project(self, x: Tensor, activation: str | None) -> Tensor: ...

    def copies_of_weights(self, dtype: torch.dtype, device: torch.device) -> list[Tensor]: ...


running_layers: ContextVar[Sequence[Layer]] = ContextVar("fusenorm_layers")


def _linear(x: Tensor, number: int, features: int, activation: str | None) -> Tensor:
    y = running_layers.get()[number].project(x, activation)
    if y.dtype != x.dtype or y.shape != (*x.shape[:-1], features):
        raise TypeError(f"a linear layer made {_described(y)} of {_described(x)}")
    return y.contiguous()


def _overwriting_linear(x: Tensor, number: int, features: int) -> tuple[Tensor, Tensor]:
    """The result, and what the layer leaves of x. PyTorch loses the offset of a slice that an operator writes to."""
    own = x.new_empty_strided(x.shape, x.stride()).copy_(x)
    return _linear(own, number, features, None), own


def _allocate_result(x: Tensor, number: int, features: int, activation: str | None = None) -> Tensor:
    return x.new_empty((*x.shape[:-1], features))


def _allocate_both(x: Tensor, number: int, features: int) -> tuple[Tensor, Tensor]:
    return _allocate_result(x, number, features), x.new_empty_strided(x.shape, x.stride())


def _weights(
    number: int, shape: list[int], strides: list[int], bias: list[int] | None, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """A layer's weight, and its bias if it has one, as ComfyUI casts and patches them."""
    weight, *rest = found = running_layers.get()[number].copies_of_weights(dtype, device)
    laid_out = list(weight.shape) == shape and all(
        n == 1 or a == b for n, a, b in zip(shape, weight.stride(), strides, strict=True)
    )
    if not laid_out or [list(t.shape) for t in rest] != [bias] * bool(bias) or any(t.dtype != dtype for t in found):
        raise TypeError(f"a weight of {shape} with strides {strides} was cast to {_described(weight)}")
    return found


def _allocate_weights(
    number: int, shape: list[int], strides: list[int], bias: list[int] | None, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    weight = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return [weight, weight.new_empty(bias)] if bias else [weight]


def _described(t: Tensor) -> str:
    return f"{t.dtype} {list(t.shape)} with strides {list(t.stride())}"


linear = graph_operator(
    "comfyui_linear(Tensor x, int number, int features, str? activation) -> Tensor",
    _linear,
    _allocate_result,
    direct=True,
)
overwriting_linear = graph_operator(
    "comfyui_overwriting_linear(Tensor x, int number, int features) -> (Tensor, Tensor)",
    _overwriting_linear,
    _allocate_both,
    direct=True,
)
weights = graph_operator(
    "comfyui_weights(int number, int[] shape, int[] strides, int[]? bias, ScalarType dtype, Device device) -> Tensor[]",
    _weights,
    _allocate_weights,
    direct=True,
)
