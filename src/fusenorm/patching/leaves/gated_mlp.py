"""The gated MLP of transformers' models, `down(activation(gate(x)) * up(x))`.

Hundreds of classes have this one line, under various names. So it is matched by its bytecode, which also gives those.
"""

from __future__ import annotations

import functools
from types import CodeType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ...recognition.modules import is_pytorchs
from ...runtime.trace import count_fallback
from ...sites.slots import is_plain, members
from ...sites.stock import run_stock
from ..activations import activated
from ..rewrite import Rewrite
from .glu import WHEN, unfused_gate


class _Spellings:
    """These are never run. Another function matches one if it differs only in its names."""

    def returned(self: Any, x: Any) -> Any:
        return self.down(self.activation(self.gate(x)) * self.up(x))

    def assigned(self: Any, x: Any) -> Any:
        y = self.down(self.activation(self.gate(x)) * self.up(x))
        return y

    def silu(self: Any, x: Any) -> Any:
        return nn.functional.silu(x)

    def delegated(self: Any, x: Any) -> Any:
        return self.function(x)


@functools.lru_cache(maxsize=256)
def _names_in(code: CodeType | None, *spellings: Any) -> tuple[str, ...]:
    """The names that the code reads, if it is one of these spellings."""
    if code is None or code.co_argcount != 2 or code.co_kwonlyargcount:
        return ()
    return code.co_names if any(code.co_code == spelling.__code__.co_code for spelling in spellings) else ()


def _code_of(module: Any) -> CodeType | None:
    return getattr(getattr(type(module), "forward", None), "__code__", None)


def _parts_of(module: nn.Module) -> tuple[str, ...]:
    return _names_in(_code_of(module), _Spellings.returned, _Spellings.assigned)


def _function_of(module: Any) -> str | None:
    """What an activation module computes, by the name that the `activation` operation has for it."""
    if not isinstance(module, nn.Module):
        return None
    if is_pytorchs(module, nn.SiLU):
        return None if module.inplace else "silu"
    if is_pytorchs(module, nn.GELU):
        return _GELUS.get(str(module.approximate))
    if _names_in(code := _code_of(module), _Spellings.silu) == _Spellings.silu.__code__.co_names:
        return "silu" if type(module).forward.__globals__.get("nn") is nn else None
    function = getattr(module, names[0]) if (names := _names_in(code, _Spellings.delegated)) else None
    if type(function) is functools.partial and function.func is F.gelu and not function.args:
        return _GELUS.get(function.keywords.get("approximate", "")) if len(function.keywords) == 1 else None
    return _GELUS["none"] if function is F.gelu else None


_GELUS = {"none": "gelu none", "tanh": "gelu tanh"}


def rewrite_of(module: nn.Module) -> Rewrite | None:
    return REWRITE if _parts_of(module) else None


class _GatedMLP(Rewrite):
    def recognises(self, module: nn.Module) -> bool:
        return _function_of(getattr(module, _parts_of(module)[1], None)) is not None

    def obstacle(self, module: nn.Module) -> None:
        """`rewrite_of` has just read its code."""

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != 1:
            return run_stock(module, "it was not given one tensor, by position", *args, **kwargs)
        return _forward(module, args[0])


def _forward(module: nn.Module, x: Tensor) -> Any:
    down, activation, gate, up = members(module, _parts_of(module))
    if (function := _function_of(activation)) is None or not is_plain(activation):
        return run_stock(module, "its activation has hooks, or is not a SiLU or a GELU", x)
    y = gate(x)
    if reason := unfused_gate(y):
        count_fallback(reason)
        y = activation(y)
        y = y * up(x)
    else:
        y = _gated(y, up(x), activation, function)
    return down(y)


def _gated(gate: Tensor, up: Any, activation: Any, function: str) -> Any:
    if unfused_gate(up) or up.dtype != gate.dtype or up.stride() != gate.stride():
        count_fallback("its two products differ in kind")
        return activation(gate) * up
    return activated(gate, activation, up, function).computed()


REWRITE = _GatedMLP("", _forward, leaf=True, when=WHEN)
