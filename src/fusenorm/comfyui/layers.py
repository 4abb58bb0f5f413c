"""What a graph sees of ComfyUI's layers. The names of `comfy.ops` are used here alone.

A layer's weight may be on another device, in fp8 or quantised, and may come with functions that add a LoRA on each
call. Dynamo would guard on all of that, layer by layer. So a linear layer is one operator, which calls the layer's own
code. Any other layer has its weights cast by ComfyUI ahead of the call, and is traced as a layer that needs no cast.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch.graph_operators import graph_operator
from ..sites import slots
from .overlay import Overlay

_OPS = "comfy.ops"
_PLAIN = (Tensor, nn.Parameter)
_NO_CAST = {"comfy_cast_weights": False, "weight_function": (), "bias_function": ()}

_linears: ContextVar[dict[str, Callable[..., Any]]] = ContextVar("fusenorm_linears")  # of the running block, by name


class _LayerError(BaseException):
    """Carries a layer's error, such as a cancelled run or a lack of memory, past the check, which blames the graph."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Layers:
    """Those of one block, as they are now."""

    def __init__(self, block: nn.Module) -> None:
        self._linears: dict[str, nn.Module] = {}
        self._castable: list[Any] = []
        self._others: list[nn.Module] = []
        for name, module in block.named_modules():
            is_layer = hasattr(type(module), "comfy_cast_weights")
            if is_layer and hasattr(module, "out_features"):
                self._linears[name] = module
            elif is_layer and _casts_as_comfyui(module):
                self._castable.append(module)
            elif slots.parameters(module):
                self._others.append(module)

    def bytes_to_cast(self) -> int:
        weights = [layer.weight for layer in self._castable if _casts(layer)]
        return sum(weight.nbytes for weight in weights if weight is not None)

    @contextlib.contextmanager
    def traceable(self, like: Tensor) -> Iterator[None]:
        """Weights are cast to the dtype and the device of `like`."""
        if (poll := getattr(sys.modules.get(_OPS), "run_every_op", None)) is not None:
            poll()  # raises if the user has cancelled
        token = _linears.set({name: layer.forward for name, layer in self._linears.items()})
        try:
            with Overlay() as overlay:
                for name, layer in self._linears.items():
                    overlay.put(layer, forward=_Linear(name, layer).forward)
                for layer in self._castable:
                    if layer.weight is None:  # nothing to cast, and Dynamo need not guard on a stand-in
                        overlay.put(layer, **_NO_CAST)
                    else:
                        forward = _Cast(layer, like).forward
                        overlay.put(layer, forward=forward, **_frozen(_weights(layer, like)), **_NO_CAST)
                for module in self._others:
                    overlay.put(module, **_frozen(slots.parameters(module)))
                yield
        except _LayerError as carrier:
            raise carrier.error from carrier.error.__cause__
        finally:
            _linears.reset(token)


@contextlib.contextmanager
def without_polling() -> Iterator[None]:
    """Each layer asks whether the user has cancelled. That takes a lock, which would break the graph there."""
    attributes = getattr(getattr(sys.modules.get(_OPS), "run_every_op", None), "__dict__", {})
    before = dict(attributes)
    attributes.update(vars(torch.compiler.assume_constant_result(lambda: None)))
    try:
        yield
    finally:
        attributes.clear()
        attributes.update(before)


def _casts_as_comfyui(module: nn.Module) -> bool:
    """Custom nodes have layers that cast in their own way. Those are traced as they are."""
    cast = getattr(type(module), "forward_comfy_cast_weights", None)
    if cast is None or cast.__module__ != _OPS:
        return False
    return all(weight is None or type(weight) in _PLAIN for weight in slots.parameters(module).values())


def _casts(layer: Any) -> bool:
    return bool(layer.comfy_cast_weights or layer.weight_function or layer.bias_function)


def _weights(layer: Any, like: Tensor) -> Any:
    if not _casts(layer):
        return slots.parameters(layer)
    ops = sys.modules[_OPS]
    if not hasattr(ops, "uncast_bias_weight"):
        weight, bias = ops.cast_bias_weight(layer, like)
        return {**slots.parameters(layer), "weight": weight, "bias": bias}
    weight, bias, stream = ops.cast_bias_weight(layer, like, offloadable=True)  # lent, from a buffer that layers share
    copies = {"weight": weight.clone(), "bias": None if bias is None else bias.clone()}
    ops.uncast_bias_weight(layer, weight, bias, stream)
    return {**slots.parameters(layer), **copies}


def _frozen(weights: Any) -> dict[str, nn.Parameter]:
    """Dynamo guards on `requires_grad`, which ComfyUI clears on each weight that it merges a LoRA into."""
    return {name: nn.Parameter(t, requires_grad=False) for name, t in weights.items() if type(t) in _PLAIN}


class _Linear:
    """What is installed is the bound method, since Dynamo guards on the identity of any other callable."""

    def __init__(self, name: str, layer: Any) -> None:
        self.name, self.features, self.stock = name, layer.out_features, layer.forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or type(x := args[0]) is not Tensor or torch.is_autocast_enabled(x.device.type):
            return self.stock(*args, **kwargs)
        return torch.ops.fusenorm.comfyui_linear(x, self.name, self.features)


class _Cast:
    """ComfyUI casts to the dtype of the layer's own input, which nearly always is that of the block's."""

    def __init__(self, layer: Any, like: Tensor) -> None:
        self.layer, self.stock, self.dtype, self.casts = layer, layer.forward, like.dtype, _casts(layer)
        self.state = {name: getattr(layer, name, None) for name in ("weight", "bias", *_NO_CAST)}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (args and getattr(args[0], "dtype", None) == self.dtype) or not self.casts:
            return self.stock(*args, **kwargs)
        return self._casting_anew(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _casting_anew(self, *args: Any, **kwargs: Any) -> Any:
        with Overlay() as overlay:
            overlay.put(self.layer, **self.state)
            return self.stock(*args, **kwargs)


def _linear(x: Tensor, name: str, features: int) -> Tensor:
    try:
        y: Tensor = _linears.get()[name](x)
    except Exception as error:
        raise _LayerError(error) from None
    if (y.dtype, y.shape) != (x.dtype, (*x.shape[:-1], features)):
        text = f"{name} made {y.dtype} {list(y.shape)} of {x.dtype} {list(x.shape)}, which no linear layer does"
        raise _LayerError(RuntimeError(f"fusenorm: {text}. Run this model without the fusenorm node"))
    return y.contiguous()


def _allocate(x: Tensor, name: str, features: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], features))


graph_operator("comfyui_linear(Tensor x, str name, int features) -> Tensor", _linear, _allocate, direct=True)
