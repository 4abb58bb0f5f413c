"""`cross_entropy`, which only a compiled language model uses."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dispatch.autograd import recomputed_gradients
from ...dispatch.core import dispatch
from ...dispatch.exactness import require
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
    picked = _Picked.apply(logits, target)[0]  # type: ignore[no-untyped-call]
    is_class = (target >= 0) & (target < logits.shape[1])  # any other is ignored, or raises PyTorch's own error
    return F.nll_loss(picked, target.masked_fill(is_class, 0), ignore_index=ignore_index, reduction=reduction)


class _Picked(torch.autograd.Function):
    """The copy is a result, so that a second derivative leads through it to the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        picked, statistics, copy = dispatch(LOSS, ("loss",), (logits.detach(), target))
        ctx.save_for_backward(copy, target, statistics)
        ctx.set_materialize_grads(False)
        return picked, copy

    @staticmethod
    def backward(ctx: Any, gradient: Any, of_copy: Any) -> tuple[Any, None]:
        copy, target, statistics = ctx.saved_tensors
        if gradient is None:
            return of_copy, None
        if torch.is_grad_enabled() or is_batched(gradient):
            (found,) = recomputed_gradients(
                lambda x: picked_from(x.float().log_softmax(-1), target), [copy], [True], [gradient]
            )
        else:
            x = copy.detach()
            operands = x, target, gradient.contiguous(), statistics, None if backward_retains_graph() else x
            found = dispatch(LOSS_BACKWARD, ("loss_backward",), operands)
        return found if of_copy is None else found + of_copy, None
