"""The passes that bring batch and instance norms to `aten.batch_norm` with given statistics, which is spelled out."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.fx import Graph

from ...dispatch.graph_operators import graph_operator
from ...runtime.device import DTYPES
from .allow_list import has_cuda_arithmetic
from .nodes import aten, call, calls, replace, results, sizes, value


def restore_batch_norms(graph: Graph) -> None:
    """Tracing puts PyTorch's own batch norm where eager may call cuDNN's. This lets ATen choose again."""
    for node in calls(graph, aten._native_batch_norm_legit_no_training.default):
        if list(results(node)) == [0]:
            *tensors, momentum, eps = node.args
            chosen = call(node, aten.batch_norm.default, *tensors, False, momentum, eps, torch.backends.cudnn.enabled)
            replace(results(node)[0], chosen)
    graph.eliminate_dead_code()


def split_instance_norms(graph: Graph) -> None:
    """PyTorch's own kernel finds the statistics, and then normalises as in inference. cuDNN's takes fp32 weights."""
    for node in calls(graph, NORMALISE_BATCH):
        x, weight, bias, running, momentum, eps, cudnn = node.args
        is_cudnns = cudnn and weight is not None and bias is not None and value(weight).dtype == torch.float32
        is_served = value(x).dtype in DTYPES and has_cuda_arithmetic(value(x).device) and not is_cudnns
        if is_served and 0 not in sizes(value(x)) and not running and results(node).keys() == {0}:
            moments = call(node, _MOMENTS, x)
            statistics = [call(node, operator.getitem, moments, i) for i in (0, 1)]
            wide = [t and call(node, aten._to_copy.default, t, dtype=torch.float32) for t in (weight, bias)]
            replace(
                results(node)[0],
                call(node, aten.batch_norm.default, x, *wide, *statistics, False, momentum, eps, False),
            )
    graph.eliminate_dead_code()


def _moments(x: Tensor) -> list[Tensor]:
    """Each channel's mean and variance."""
    return [t.float() for t in torch.batch_norm_update_stats(x, None, None, 0.0)]


def _normalise_batch(x: Tensor, weight: Any, bias: Any, running: list[Tensor], *options: Any) -> list[Tensor]:
    """The result, and then the updated statistics."""
    updated = [t.clone() for t in running]
    mean, variance = updated or (None, None)
    y = torch.batch_norm(x, weight, bias, mean, variance, True, *options)
    return [y, *updated]


def _allocate(x: Tensor, weight: Any, bias: Any, running: list[Tensor], *options: Any) -> list[Tensor]:
    arguments = x, weight, bias, None, None, True, *options
    y = aten.batch_norm.default._op_dk(DispatchKey.CompositeImplicitAutograd, *arguments)
    return [torch.empty_like(y), *map(torch.empty_like, running)]


NORMALISE_BATCH = graph_operator(
    "normalise_batch(Tensor x, Tensor? weight, Tensor? bias, Tensor[] running, float momentum, float eps, bool cudnn)"
    " -> Tensor[]",
    _normalise_batch,
    _allocate,
)
_MOMENTS = graph_operator(
    "channel_moments(Tensor x) -> Tensor[]",
    _moments,
    lambda x: [x.new_empty(x.shape[1], dtype=torch.float32) for _ in range(2)],
)
