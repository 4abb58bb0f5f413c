"""The private names of PyTorch and CPython that a call uses. Their public equivalents are missing or too slow.

If a name is gone, the public one takes over. If there is none, every operation runs in plain PyTorch.
"""

from __future__ import annotations

import contextlib
import inspect
import operator
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .dynamo import constant
from .overrides import REARRANGED, overridden, override_among


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return None


# What tracers put in place of a plain tensor. One that is not found counts as any other subclass.
_STAND_INS = "torch._subclasses.fake_tensor:FakeTensor", "torch._subclasses.functional_tensor:FunctionalTensor"
STAND_INS: tuple[type, ...] = tuple(filter(None, map(_find, _STAND_INS)))

current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)

compile_context = _find("torch._guards:CompileContext.try_get") or (lambda: None)  # while this thread compiles
without_function_modes = _find("torch:_C.DisableTorchFunction") or contextlib.nullcontext

_jit_tracing = _find("torch:_C._is_tracing") or _find("torch:jit.is_tracing") or (lambda: False)
_dispatch_modes = _find("torch:_C._len_torch_dispatch_stack")
_dispatch_mode_at = _find("torch:_C._get_dispatch_stack_at")
_any_function_mode = _find("torch:_C._is_torch_function_mode_enabled")
_function_modes = _find("torch:_C._len_torch_function_stack")
_function_mode_at = _find("torch:_C._get_function_stack_at")
_transforms = _find("torch:_C._are_functorch_transforms_active")
_has_no_data = _find("torch:Tensor._is_zerotensor") or (
    lambda t: type(t) is torch.Tensor and not t.untyped_storage().data_ptr()
)
_TRANSFORMED = "a torch.func transform or forward-mode differentiation is active"
_TRACED = "torch.jit.trace or an ONNX export is active"
_MODES = _dispatch_modes, _dispatch_mode_at, _any_function_mode, _function_modes, _function_mode_at
if not (all(_MODES) and _transforms and hasattr(forward_ad, "_current_level")):
    _dispatch_modes = _any_function_mode = _function_modes = lambda: 0
    _transforms = lambda: True  # noqa: E731
    _TRANSFORMED = "fusenorm cannot tell whether a mode or transform of this PyTorch is active"

_environment: Any = os.environ
_SWITCH: Any = "FUSENORM_DISABLE"
_OFF: tuple[Any, ...] = None, "", "0"
if all(hasattr(os.environ, name) for name in ("_data", "encodekey", "encodevalue")):
    _environment, _SWITCH = _environment._data, os.environ.encodekey(_SWITCH)
    _OFF = None, os.environ.encodevalue(""), os.environ.encodevalue("0")
_SWITCHED_OFF = "FUSENORM_DISABLE is set"


def interference() -> str | None:
    """Why PyTorch's calls must be made as they are written right now: none may be skipped, reordered or fused."""
    return interception() or (override_among(REARRANGED) if overridden() else None)


def interception() -> str | None:
    """Why no kernel may be launched directly right now, whatever its operands."""
    if _environment.get(_SWITCH) not in _OFF:
        return _SWITCHED_OFF
    if _dispatch_modes() or _jit_tracing():
        return "a dispatch mode or tracer is active"
    if _transforms() or forward_ad._current_level >= 0:
        return _TRANSFORMED
    return foreign_mode() if _any_function_mode() else None


def under_dispatch_mode() -> bool:
    return bool(_dispatch_modes())


def foreign_mode() -> str | None:
    """Names an active mode that may change what PyTorch's functions give, and so has to see each of their calls."""
    traced = is_dynamo_compiling()  # Dynamo follows the function modes itself, and runs under no other's dispatch mode
    if traced or _any_function_mode():
        for depth in range(_function_modes()):
            if reason := (_traced_objection if traced else _objection)(type(_function_mode_at(depth))):
                return reason
    if not traced and _dispatch_modes():
        for depth in range(_dispatch_modes()):
            if reason := _objection(type(_dispatch_mode_at(depth))):
                return reason
    return None


def _objection(mode: type) -> str | None:
    """PyTorch's own modes trace, count, cache or set a default device. Only those that run its primitives compute."""
    home = f"{mode.__module__}."
    passive = home.startswith(("torch.", "fusenorm.")) and not home.startswith("torch._prims")
    return None if passive or getattr(mode, "_fusenorm_passive", False) else f"the mode {mode.__name__} is active"


_traced_objection = constant(_objection)


def switched_off() -> str | None:
    if is_dynamo_compiling():  # Dynamo can guard on `os.environ`, but not on its private dictionary
        off = os.environ.get("FUSENORM_DISABLE", "") not in ("", "0")
    else:
        off = _environment.get(_SWITCH) not in _OFF
    return _SWITCHED_OFF if off else None


def needs_plain_operations() -> str | None:
    """Why the call cannot be a `torch.library` operator either, if it cannot."""
    return transformed() or foreign_mode()


@constant
def transformed() -> str | None:
    """Names an active tracer or transform that knows only PyTorch's operators. Dynamo guards on transforms itself."""
    exported = "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
    return _TRACED if exported else running_transform()


def running_transform() -> str | None:
    """`transformed`, at a fraction of its cost, for a caller that neither Dynamo nor `torch.export` is tracing."""
    if _jit_tracing():
        return _TRACED
    return _TRANSFORMED if _transforms() or forward_ad._current_level >= 0 else None


_top_hooks = _find("torch:_C._autograd._top_saved_tensors_default_hooks") or (lambda ignore_tracing: None)
_without_subclasses = _find("torch:_C._DisableTorchDispatch") or contextlib.nullcontext
version_of: Callable[[torch.Tensor], int] = (
    operator.attrgetter("_version") if hasattr(torch.Tensor, "_version") else lambda t: 0
)


# The number of the backward that is running.
backward_number: Callable[[], int] = _find("torch:_C._current_graph_task_id") or (lambda: 0)
_BATCHED = [found for name in ("", "legacy_") if (found := _find(f"torch:_C._functorch.is_{name}batchedtensor"))]


# Whether the backward that is running has `retain_graph=True`. Where that cannot be told, it may have.
backward_retains_graph = _find("torch:_C._autograd._get_current_graph_task_keep_graph") or (lambda: True)


def is_batched(t: torch.Tensor) -> bool:
    """As `vmap` and `is_grads_batched=True` make it."""
    return any(test(t) for test in _BATCHED)


def saving_hooks() -> tuple[Callable[[Any], Any], Callable[[Any], Any]] | None:
    """The innermost `saved_tensors_hooks`, as (pack, unpack)."""
    hooks: tuple[Any, Any] | None = _top_hooks(False)
    return hooks


def checkpointing() -> bool:
    """Whether what autograd saves now goes to a non-reentrant checkpoint, in either of its passes."""
    hooks = _top_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def is_offloading() -> bool:
    """Whether it goes to other hooks. An offloader expects the backward to take back all that is saved."""
    return saving_hooks() is not None and not checkpointing()


def checkpoint_pass() -> tuple[Any, Any]:
    """The object that stands for the innermost non-reentrant checkpoint, and in its recomputation a key for that."""
    if (hooks := saving_hooks()) is None or not checkpointing():
        return None, None
    pack = inspect.unwrap(hooks[0])
    known = dict(zip(pack.__code__.co_freevars, (cell.cell_contents for cell in pack.__closure__ or ()), strict=True))
    return (
        (known["target_frame_ref"](), known.get("gid", 0))
        if "target_frame_ref" in known
        else (known.get("frame"), None)
    )


def version_witness(wrapper: torch.Tensor) -> torch.Tensor:
    """A tensor that shares the version counter of a wrapper subclass, and keeps none of its data alive."""
    with without_function_modes(), _without_subclasses():
        return wrapper.detach()


def in_memory(grad: Any) -> Any:
    """An incoming gradient that a kernel can read. Autograd may send a sparse one, or zeros with no data."""
    if not isinstance(grad, torch.Tensor) or is_dynamo_compiling():
        return grad
    if grad.layout != torch.strided:
        return grad.to_dense()
    return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device) if _has_no_data(grad) else grad


def example_of(size: Any) -> Any:
    """What a symbolic size is in the call that is being traced, or None if that is not known. Asking adds no guard."""
    return getattr(getattr(size, "node", None), "hint", None) if isinstance(size, torch.SymInt) else size
