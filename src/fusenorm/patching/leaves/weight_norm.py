"""Weight norm through both of PyTorch's interfaces: the parametrization, and the older hook."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm

from ...ops import weight_norm
from ...sites.slots import pre_hooks
from ..rewrite import Rewrite, knows_method

HOOK = "torch.nn.utils.weight_norm.WeightNorm.compute_weight"


def _parametrized_weight(self: Any, weight_g: Tensor, weight_v: Tensor) -> Tensor:
    return weight_norm(weight_v, weight_g, self.dim)


def hooks_of(module: nn.Module) -> list[WeightNorm]:
    return [hook for hook in pre_hooks(module) if isinstance(hook, WeightNorm)]


def hook_obstacle(hook: WeightNorm) -> str | None:
    known = knows_method(type(hook), "compute_weight", HOOK)
    return None if known else f"the source of {type(hook).__name__}.compute_weight is not one that this fusenorm knows"


def hooked_weight(hook: WeightNorm, module: nn.Module) -> Tensor:
    return weight_norm(getattr(module, f"{hook.name}_v"), getattr(module, f"{hook.name}_g"), hook.dim)


PARAMETRIZATION = Rewrite(
    "torch.nn.utils.parametrizations._WeightNorm", _parametrized_weight, leaf=True, has_exact_backward=True
)
