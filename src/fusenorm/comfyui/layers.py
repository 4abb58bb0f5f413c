"""What a graph, or deferred work, sees of ComfyUI's layers. The names of `comfy.ops` are used here alone.

A layer's weight may be on another device, in fp8 or quantised, and may come with functions that add a LoRA on each
call. Dynamo cannot follow that. So a linear layer is one operator, and so is the cast of any other layer's weights.
Each calls ComfyUI's code at the point where the block's Python would.

No weight is hidden or replaced, so code that reads one itself gets what it gets stock. And in a compiled block, a
stand-in differs from what it stands for only while Dynamo traces it. So a graph is checked against ComfyUI's own code.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..patching.deferred.scope import OPEN
from ..runtime import waiting
from ..runtime.private import without_function_modes
from ..sites import slots
from . import operators
from .overlay import Overlay

_OPS = "comfy.ops"
_NAMES = "run_every_op", "cast_bias_weight", "uncast_bias_weight", "linear_input_act", "INPUT_ACT_EAGER"
_PLAIN = (Tensor, nn.Parameter)
_OVERWRITING = "fp8_ops."  # its linear layer clamps its input in place

_stock: dict[str, Any] = {}  # what `comfy.ops` has under those names
_applied = weakref.WeakSet[Any]()  # dynamic VRAM's patches. ComfyUI makes new ones whenever it loads a model


def obstacle() -> str | None:
    ops = vars(sys.modules[_OPS])
    return next((f"this release of ComfyUI has no {_OPS}.{name}" for name in _NAMES if name not in ops), None)


def raise_if_cancelled() -> None:
    sys.modules[_OPS].run_every_op()


@contextlib.contextmanager
def traceable(block: nn.Module) -> Iterator[None]:
    """For one call of the block."""
    modules = [module for module in slots.descendants(block) if hasattr(type(module), "comfy_cast_weights")]
    layers = [_Layer(number, module) for number, module in enumerate(modules)]
    is_repeatable = all([_repeats_itself(module) for module in modules])
    token = operators.running_layers.set(layers)
    try:
        with _functions, Overlay() as overlay, contextlib.nullcontext() if is_repeatable else waiting.without_stalls():
            for layer in layers:
                overlay.put(layer.module, fusenorm_layer=layer)
                if layer.features is not None:
                    overlay.put(layer.module, forward=layer.forward)
            yield
    finally:
        operators.running_layers.reset(token)


def deferrable() -> contextlib.AbstractContextManager[None]:
    """Around a call whose work is deferred."""
    return _functions


def _repeats_itself(module: nn.Module) -> bool:
    """Whether a second call would give the first one's bits, which a check relies on.

    Dynamic VRAM adds a LoRA to a weight as that arrives. The first call gets the sum before it is rounded for keeping.
    And if a prefetched weight cannot be kept, each call adds the LoRA to it once more.
    """
    state = vars(module)
    if (patch := state.get("weight_lowvram_function") or state.get("bias_lowvram_function")) is None:
        return True
    was_applied = patch in _applied
    _applied.add(patch)
    if (prefetch := state.get("_prefetch")) is None:
        return was_applied
    is_unused = was_applied and prefetch["signature"] is not None and state["_v_signature"] is None
    return bool(prefetch["resident"] or is_unused)


class _Layer:
    """Dynamo reads its attributes in place of the module's, most of which change with each LoRA and each offloading.

    What is installed is the bound method `forward`, since Dynamo guards on the identity of any other callable.
    """

    def __init__(self, number: int, module: Any) -> None:
        self.number, self.module, self.stock_forward = number, module, module.forward
        state, own = vars(module), slots.parameters(module)
        weight, bias = own.get("weight"), own.get("bias")
        self.features: int | None = state.get("out_features")
        self.is_plain = type(weight) in _PLAIN
        if self.features is not None:
            self.overwrites = type(module).__qualname__.startswith(_OVERWRITING)
            self.keeps_activation_apart = self.is_plain or str(state.get("layout_type")).startswith("TensorCoreFP8")
        elif weight is not None and self.is_plain:
            self.layout = tuple(weight.shape), weight.stride(), None if bias is None else tuple(bias.shape)
            is_stored = not (state.get("weight_function") or state.get("bias_function") or "_v" in state)
            self.stored_on = weight.device if is_stored and (bias is None or bias.device == weight.device) else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Of a linear layer."""
        if not (len(args) == 1 and not kwargs and _is_traced(args[0])):
            return _untraced(self.stock_forward, *args, **kwargs)
        if self.overwrites:
            y, left = operators.overwriting_linear(args[0], self.number, self.features)
            args[0].copy_(left)
            return y
        return operators.linear(args[0], self.number, self.features, None)

    def project(self, x: Tensor, activation: str | None) -> Any:
        return self.stock_forward(x) if activation is None else _stock["linear_input_act"](self.module, x, activation)

    def copies_of_weights(self, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        """ComfyUI only lends them, and a graph may write to what an operator has given it."""
        weight, bias, loan = _stock["cast_bias_weight"](
            self.module, dtype=dtype, device=device, bias_dtype=dtype, offloadable=True
        )
        try:
            return [weight.clone()] if bias is None else [weight.clone(), bias.clone()]
        finally:
            _stock["uncast_bias_weight"](self.module, weight, bias, loan)


def _is_traced(x: Any) -> bool:
    return is_dynamo_compiling() and type(x) is Tensor and not torch.is_autocast_enabled(x.device.type)


def _untraced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In a trace, the graph ends here."""
    return _outside_the_graph(function, args, kwargs) if is_dynamo_compiling() else function(*args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_the_graph(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _run_every_op() -> None:
    """It takes a lock, to ask whether the user has cancelled."""
    if not is_dynamo_compiling():
        _stock["run_every_op"]()


def _cast_bias_weight(s: Any, input: Any = None, *args: Any, offloadable: bool = False, **kwargs: Any) -> Any:
    if not is_dynamo_compiling() and threading.get_ident() in OPEN:
        return _cast_for_later(s, input, *args, offloadable=offloadable, **kwargs)
    layer = getattr(s, "fusenorm_layer", None) if is_dynamo_compiling() and type(input) is Tensor else None
    if layer is None or args or kwargs or layer.features is not None or not layer.is_plain:
        return _untraced(_stock["cast_bias_weight"], s, input, *args, offloadable=offloadable, **kwargs)
    if layer.stored_on == input.device:  # nothing is moved or lent, and Dynamo can follow the rest
        weight, bias = _stock["cast_bias_weight"](s, input)
    else:
        weight, *rest = operators.weights(layer.number, *layer.layout, input.dtype, input.device)
        bias = rest[0] if rest else None
    return (weight, bias, None) if offloadable else (weight, bias)


def _cast_for_later(s: Any, *args: Any, **kwargs: Any) -> Any:
    """A deferred norm or bias is applied after ComfyUI has its loan back. Only a product reads its weight at once.

    The scope must not see the cast, since at each write to a buffer it would do all the work that it has put off.
    """
    with without_function_modes():
        weight, bias, *loan = _stock["cast_bias_weight"](s, *args, **kwargs)
        weight = weight if weight.ndim > 1 or weight is s.weight else weight.clone()
        return weight, bias if bias is None or bias is s.bias else bias.clone(), *loan


def _uncast_bias_weight(s: Any, weight: Any, bias: Any, offload_stream: Any) -> None:
    if offload_stream is not None:
        _untraced(_stock["uncast_bias_weight"], s, weight, bias, offload_stream)


def _linear_input_act(linear: Any, x: Any, input_act: str) -> Any:
    """An int8 layer's kernel computes the activation itself, and rounds it in its own way."""
    layer = getattr(linear, "fusenorm_layer", None) if _is_traced(x) else None
    if layer is None or layer.features is None:
        return _untraced(_stock["linear_input_act"], linear, x, input_act)
    if layer.keeps_activation_apart:
        return linear(_stock["INPUT_ACT_EAGER"][input_act](x))
    return operators.linear(x, layer.number, layer.features, input_act)


class _Functions:
    """The stand-ins in `comfy.ops`. They stay while any thread is inside a block: ComfyUI has one for each GPU."""

    _STAND_INS = (_run_every_op, _cast_bias_weight, _uncast_bias_weight, _linear_input_act)

    def __init__(self) -> None:
        self._lock, self._users, self._overlay = threading.Lock(), 0, Overlay()
        self._named = {function.__name__.removeprefix("_"): function for function in self._STAND_INS}

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                ops = sys.modules[_OPS]
                _stock.update({name: getattr(ops, name) for name in _NAMES})
                self._overlay.put(ops, **self._named)
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._overlay.undo()


_functions = _Functions()
