"""`cross_entropy`, which only a compiled language model uses."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dispatch.core import dispatch
from ...dispatch.exactness import require
from ...dispatch.grafts.graft import eager_terms
from ...dispatch.grafts.steering import handed_over
from ...eager.orders import NoKernelOrder
from ...runtime.device import DTYPES, facts
from ...runtime.launch import CompileFailure
from ...runtime.overrides import LOSS as REPLACED
from ...runtime.overrides import override_among
from ...runtime.private import backward_retains_graph, is_batched
from ...runtime.waiting import Postponed
from .plan import LOSS, LOSS_BACKWARD, picked_from
from .trial import loss_check

_FEWEST_CLASSES = 12_256  # PyTorch holds a narrower row in shared memory or registers, and sums it in other orders


def obstacle(logits: Tensor, target: Any, ignore_index: int) -> str | None:
    """Why `cross_entropy` cannot take these, or would be no quicker than PyTorch's."""
    if not (type(logits) is type(target) is Tensor and logits.ndim == 2 and target.shape == logits.shape[:1]):
        return "its operands are not plain rows of logits, with a class for each"
    if logits.dtype not in DTYPES or target.dtype != torch.int64 or target.device != logits.device or ignore_index >= 0:
        return "it has other dtypes or devices than usual, or ignores a class"
    if not (len(logits) and logits.is_contiguous() and target.is_contiguous()) or logits.data_ptr() % 16:
        return "its operands are empty, or are not contiguous and aligned"
    if logits.shape[1] < _FEWEST_CLASSES:
        return f"it has fewer than {_FEWEST_CLASSES} classes"
    if reason := facts(logits.device).no_kernels or override_among(REPLACED, logits.device):
        return reason
    try:
        require(loss_check(logits.shape[1]), logits.device)
    except (CompileFailure, NoKernelOrder, Postponed) as why:
        return str(why)
    return None


def cross_entropy(logits: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean") -> Tensor:
    """`F.cross_entropy(logits.float(), target)`, for operands that have no `obstacle`."""
    picked, statistics, copy = dispatch(LOSS, ("loss",), (logits.detach(), target))
    copy = _Copy.apply(logits, (copy,))  # type: ignore[no-untyped-call]
    picked = _Picked.apply(logits, (picked, copy, target, statistics))  # type: ignore[no-untyped-call]
    is_class = (target >= 0) & (target < logits.shape[1])  # any other is ignored, or raises PyTorch's own error
    return F.nll_loss(picked, target.masked_fill(is_class, 0), ignore_index=ignore_index, reduction=reduction)


class _Copy(torch.autograd.Function):
    """Gives the kernel's copy of the logits an edge to them, which only a second derivative takes."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, computed: tuple[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return computed[0]

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None]:
        return gradient, None


class _Picked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, computed: tuple[Tensor, ...]) -> Tensor:
        ctx.save_for_backward(*computed[1:])
        ctx.set_materialize_grads(False)
        return computed[0]

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None]:
        if handed_over(ctx, [gradient]) or gradient is None:
            return None, None
        copy, target, statistics = ctx.saved_tensors
        if torch.is_grad_enabled() or is_batched(gradient):

            def results(x: Tensor) -> dict[int, Tensor]:
                return {0: picked_from(x.float().log_softmax(-1), target)}

            return eager_terms(ctx, results, [copy], {0: ctx.next_functions[0]}, {0: 1}, {0: gradient})[0][0], None
        x = copy.detach()
        operands = x, target, gradient.contiguous(), statistics, None if backward_retains_graph() else x
        return dispatch(LOSS_BACKWARD, ("loss_backward",), operands), None
