"""The RoPE of transformers' attention modules, which call a global function named `apply_rotary_pos_emb`.

Their `forward` changes with every release, so it is not rewritten. A patched module runs a copy of it, in which that
one name means something else.
"""

from __future__ import annotations

import functools
import inspect
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ...expressions import apart, expression_of, stand_in
from ...ops.forms import general_rope
from ...runtime.trace import Call, record
from ..rewrite import Rewrite, needs_gradient
from ..slots import has_hub_kernels

NAME = "apply_rotary_pos_emb"


def is_called_by(forward: Any) -> bool:
    return inspect.isfunction(inner := inspect.unwrap(forward)) and NAME in inner.__code__.co_names


def _formula(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    half = q.shape[-1] // 2
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return tuple(x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin for x in (q, k))


@functools.lru_cache(maxsize=256)
def _is_formula(function: Any, helper: Any, dtype: torch.dtype, size: int) -> bool:
    """`helper` is in the key because some libraries replace it."""
    shapes = {"q": (2, 3, 5, size), "k": (2, 1, 5, size), "cos": (2, 5, size), "sin": (2, 5, size)}

    def compare() -> bool:
        inputs = {name: stand_in(shape, dtype) for name, shape in shapes.items()}
        return expression_of(function, inputs, strict=True) == expression_of(_formula, inputs)

    try:
        return apart(compare)
    except Exception:
        return False


def _knows(names: dict[str, Any], dtype: torch.dtype, size: int) -> bool:
    return _is_formula(names.get(NAME), names.get("rotate_half"), dtype, size)


def _rotate(names: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 4 or not _fit(*args):
        reason = "its arguments are not q, k, cos and sin of one dtype and head size"
    elif not _knows(names, args[0].dtype, args[0].shape[3]):
        reason = "it is not the rotation that fusenorm knows"
    elif needs_gradient(*args):
        reason = "it needs a gradient"
    else:
        cos, sin = args[2].unsqueeze(2), args[3].unsqueeze(2)
        return _rotated(args[0], cos, sin), _rotated(args[1], cos, sin)
    record(Call(NAME, "torch", reason))
    return names[NAME](*args, **kwargs)


def _fit(q: Any, k: Any, cos: Any, sin: Any) -> bool:
    if not all(type(t) is Tensor and t.dtype == q.dtype for t in (q, k, cos, sin)) or q.ndim != 4 or k.ndim != 4:
        return False
    batch, _, length, size = q.shape
    tables = cos.shape == sin.shape and cos.shape in ((batch, length, size), (1, length, size))
    return tables and size % 2 == 0 and k.shape[2:] == (length, size) and len(k) == batch


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is [B, H, L, Dh]. The result is laid out as eager's, because attention may round by the layout."""
    y = torch.empty_like(x, memory_format=torch.contiguous_format if x.is_contiguous() else torch.preserve_format)
    general_rope(x.transpose(1, 2), cos, sin, None, y.transpose(1, 2), interleaved=False, per_channel=True)
    return y


class _Overlay(dict[str, Any]):
    """Globals that differ from a module's in one name. The others are read from the module at each use."""

    def __init__(self, names: dict[str, Any]) -> None:
        super().__init__({name: names[name] for name in ("__builtins__", "__name__", "__package__") if name in names})
        self[NAME], self._names = functools.partial(_rotate, names), names

    def __missing__(self, name: str) -> Any:
        return self._names[name]


@functools.lru_cache(maxsize=256)
def _copy_of(function: Any) -> Any:
    """The function with `_Overlay` as its globals, inside copies of its decorators. None if one of those hides it."""
    if not inspect.isfunction(function):
        return None
    names, cells = function.__globals__, function.__closure__ or ()
    if (inner := getattr(function, "__wrapped__", None)) is None:
        names = _Overlay(names)
    elif (copied := _copy_of(inner)) and CellType(inner) in cells:
        cells = tuple(CellType(copied) if cell == CellType(inner) else cell for cell in cells)
    else:
        return None
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Attention(Rewrite):
    def recognises(self, module: nn.Module) -> bool:
        forward = type(module).forward
        return _copy_of(forward) is not None and _knows(inspect.unwrap(forward).__globals__, torch.bfloat16, 8)

    def obstacle(self, module: nn.Module) -> str | None:
        if _copy_of(type(module).forward) is None:
            return "a decorator hides its forward"
        return "it uses a kernel from the Hub" if has_hub_kernels(module) else None

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _copy_of(type(module).forward)(module, *args, **kwargs)


REWRITE = _Attention("", _rotate)
