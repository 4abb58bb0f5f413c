"""What a small function computes, as a tree that two spellings of the same arithmetic share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CASTS = {"to", "float", "type_as", "type", "half", "bfloat16"}
_COMMUTATIVE = {"add", "mul"}


class Expression(NamedTuple):
    tree: object
    numbers: tuple[float, ...]  # the floats in it, one of which is a norm's eps


def expression_of(
    function: Callable[[Tensor, Any, Any], Tensor], width: int, dtype: torch.dtype, weight: Any, bias: Any
) -> Expression:
    """Run `function(x, weight, bias)` on CPU stand-ins of the same shapes and dtypes, and record its operations."""
    x = torch.ones(2, 3, width, dtype=dtype, device="cpu")
    w, b = (None if t is None else torch.ones(t.shape, dtype=t.dtype, device="cpu") for t in (weight, bias))
    recorder = _Recorder({"x": x, "weight": w, "bias": b})
    with torch.no_grad(), torch.autocast("cpu", enabled=False), recorder:
        result = function(x, w, b)
    return Expression(recorder.tree(result), tuple(sorted(recorder.numbers)))


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Mapping[str, Tensor | None]) -> None:
        super().__init__()
        self.numbers: set[float] = set()
        # Holding each tensor keeps its id from being used again.
        self._trees: dict[int, tuple[Tensor, object]] = {
            id(t): (t, name) for name, t in inputs.items() if t is not None
        }

    def tree(self, value: object) -> object:
        if isinstance(value, Tensor):
            if id(value) not in self._trees:
                raise ValueError("it reads a tensor other than its input, weight and bias")
            return self._trees[id(value)][1]
        if isinstance(value, (tuple, list)):
            return self.tree(value[0]) if len(value) == 1 else tuple(map(self.tree, value))
        if isinstance(value, float):
            if value != 0 and value.is_integer():
                return int(value)
            self.numbers.add(value)
        return value

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.__name__.removeprefix("__").removesuffix("__")
        name = {"radd": "add", "rmul": "mul"}.get(name, name)
        if not isinstance(result, Tensor):
            if name in ("setitem", "item", "bool", "float", "tolist"):
                raise ValueError(f"it calls {name} on a tensor")
            return result
        if name in _CASTS:
            tree = self.tree(args[0]) if result.dtype == args[0].dtype else ("to", self.tree(args[0]), result.dtype)
        elif id(result) in self._trees:
            raise ValueError(f"its {name} works in place")
        else:
            # Options by position and by name read alike, as in mean(-1, True) and mean(dim=-1, keepdim=True).
            operands = [self.tree(a) for a in (*args, *(kwargs[k] for k in sorted(kwargs)))]
            if name in _COMMUTATIVE and len(operands) == 2:
                operands = sorted((_without_widening(a, result.dtype) for a in operands), key=repr)
            tree = (name, *operands, result.dtype)
        self._trees[id(result)] = (result, tree)
        return result


def _without_widening(tree: object, dtype: torch.dtype) -> object:
    """An fp32 operation widens its operands anyway, so a cast to fp32 ahead of it changes nothing."""
    widened = dtype == torch.float32 and isinstance(tree, tuple) and tree[0] == "to" and tree[2] == dtype
    return tree[1] if widened else tree  # type: ignore[index]
