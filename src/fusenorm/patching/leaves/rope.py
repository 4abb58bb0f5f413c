"""The RoPE of transformers' attention modules, which call a global function named `apply_rotary_pos_emb`.

Their `forward` changes with every release, so it is not rewritten. A patched module runs a copy of it, whose globals
bind that one name to the fused rotation.
"""

from __future__ import annotations

import functools
import inspect
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.rope.functions import general_rope
from ...recognition.expressions import expression_of, run_in_clean_thread, stand_in
from ...runtime.cache import remember
from ...runtime.dynamo import fixed
from ...runtime.private import STAND_INS
from ...runtime.trace import record_fallback
from ...sites.slots import has_hub_kernels
from ..rewrite import Rewrite
from ..streams import are_plain

NAME = "apply_rotary_pos_emb"
_PLAIN = (Tensor, *STAND_INS)


def is_called_by(forward: Any) -> bool:
    return inspect.isfunction(inner := inspect.unwrap(forward)) and NAME in inner.__code__.co_names


def _formula(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    half = q.shape[-1] // 2
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return tuple(x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin for x in (q, k))


@functools.lru_cache(maxsize=256)
def _is_formula(function: Any, dtype: torch.dtype, size: int, *code: Any) -> bool:
    """`code` is in the key because some libraries replace the helper, and reloading tools the code of either."""
    shapes = {"q": (2, 3, 5, size), "k": (2, 1, 5, size), "cos": (2, 5, size), "sin": (2, 5, size)}

    def compare() -> bool:
        inputs = {name: stand_in(shape, dtype) for name, shape in shapes.items()}
        return expression_of(function, inputs, strict=True) == expression_of(_formula, inputs)

    try:
        return run_in_clean_thread(compare)
    except Exception:
        return False


def _knows(forward: Any, dtype: torch.dtype, size: int) -> bool:
    function, helper = forward.__globals__.get(NAME), forward.__globals__.get("rotate_half")
    code = getattr(function, "__code__", None), getattr(helper, "__code__", None)
    return _is_formula(function, dtype, size, helper, *code)


def _rotate(forward: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the function that this `forward` calls."""
    if kwargs or len(args) != 4 or not _fit(*args):
        reason = "its arguments are not q, k, cos and sin of one dtype and head size"
    elif not _knows(forward, args[0].dtype, fixed(args[0].shape[3])):
        reason = "it is not the rotation that fusenorm knows"
    else:
        cos, sin = args[2].unsqueeze(2), args[3].unsqueeze(2)
        rotated = _rotated if are_plain(*args) else _rotated_and_moved
        return rotated(args[0], cos, sin), rotated(args[1], cos, sin)
    record_fallback(NAME, reason)
    return forward.__globals__[NAME](*args, **kwargs)


def _fit(q: Any, k: Any, cos: Any, sin: Any) -> bool:
    if not all(type(t) in _PLAIN and t.dtype == q.dtype for t in (q, k, cos, sin)) or q.ndim != 4 or k.ndim != 4:
        return False
    batch, _, length, size = q.shape
    tables = cos.shape == sin.shape and cos.shape[1:] == (length, size) and (cos.shape[0] == 1 or cos.shape[0] == batch)
    return bool(tables and size % 2 == 0 and k.shape[2:] == (length, size) and k.shape[0] == batch)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is [B, H, L, Dh]. The result is laid out as eager's, because attention may round by the layout."""
    y = torch.empty_like(x, memory_format=torch.contiguous_format if x.is_contiguous() else torch.preserve_format)
    general_rope(x.transpose(1, 2), cos, sin, None, y.transpose(1, 2), interleaved=False, per_channel=True)
    return y


def _rotated_and_moved(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`_rotated` without `out=`, for any tensor. The usual x, a view of [B, L, H, Dh], needs no copy."""
    y = general_rope(x.transpose(1, 2), cos, sin, interleaved=False, per_channel=True).transpose(1, 2)
    if x.is_contiguous():
        return y.flatten().view(x.shape)  # which also sets the strides of dimensions of size 1
    return y if x.stride(0) >= x.stride(2) >= x.stride(1) >= x.stride(3) else torch.empty_like(x).copy_(y)


class _Overlay(dict[str, Any]):
    """Globals that differ from a module's in one name. The others are read from the module at each use."""

    def __init__(self, forward: Any) -> None:
        names = forward.__globals__
        super().__init__({name: names[name] for name in ("__builtins__", "__name__", "__package__") if name in names})
        self[NAME], self._names = functools.partial(_rotate, forward), names

    def __missing__(self, name: str) -> Any:
        return self._names[name]


_copies: dict[Any, tuple[Any, Any, Any]] = {}  # for a `forward`: the function inside it, that one's code, and the copy


def _redirected(forward: Any) -> Any:
    """`_copy_of`, made again if a reloading tool has replaced the code."""
    entry = _copies.get(forward)
    if entry is None or entry[0].__code__ is not entry[1]:
        inner = inspect.unwrap(forward)
        entry = remember(_copies, forward, (inner, inner.__code__, _copy_of(forward)))
    return entry[2]


def _copy_of(function: Any) -> Any:
    """The function with other globals, inside copies of its decorators. None if one of those hides it."""
    if not inspect.isfunction(function):
        return None
    names, cells = function.__globals__, function.__closure__ or ()
    if (inner := getattr(function, "__wrapped__", None)) is None:
        names = _Overlay(function)
    elif (copied := _copy_of(inner)) and CellType(inner) in cells:
        cells = tuple(CellType(copied) if cell == CellType(inner) else cell for cell in cells)
    else:
        return None
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _takes_another_rotation(module: nn.Module) -> bool:
    """Some classes, such as DeepSeek-V3's, choose between this rotation and an interleaved one."""
    names = inspect.unwrap(type(module).forward).__code__.co_names
    return f"{NAME}_interleave" in names and getattr(getattr(module, "config", None), "rope_interleave", True)


class _Attention(Rewrite):
    def recognises(self, module: nn.Module) -> bool:
        forward = type(module).forward
        if _takes_another_rotation(module):
            return False
        return _redirected(forward) is not None and _knows(inspect.unwrap(forward), torch.bfloat16, 8)

    def obstacle(self, module: nn.Module) -> str | None:
        if _redirected(type(module).forward) is None:
            return "a decorator hides its forward"
        return "it uses a kernel from the Hub" if has_hub_kernels(module) else None

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _redirected(type(module).forward)(module, *args, **kwargs)


REWRITE = _Attention("", _rotate, leaf=True)
