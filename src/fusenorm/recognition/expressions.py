"""What a small function computes, as a tree that two spellings of the same arithmetic share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_Result = TypeVar("_Result")
_CASTS = {"to", "float", "type_as", "type", "half", "bfloat16"}
_COMMUTATIVE = {"add", "mul"}
_ARITHMETIC = {*_COMMUTATIVE, "pow", "square", "mean", "rsqrt", "layer_norm", "rms_norm", "neg"}
_HARMLESS = {*_CASTS, *_ARITHMETIC, "getitem", "cat", "unsqueeze", "dtype", "ndim", "dim", "shape", "size"}


class Expression(NamedTuple):
    tree: object
    numbers: tuple[float, ...]  # the floats in it, one of which is a norm's eps


class _Hidden:
    """Stands for a size that a function must not depend on."""

    def _refuse(self, *args: object) -> NoReturn:
        raise ValueError("it depends on a size that may change from call to call")

    __bool__ = __eq__ = __ne__ = __hash__ = __getattr__ = _refuse


def apart(function: Callable[[], _Result]) -> _Result:
    """Call it in a thread of its own, where none of the caller's modes, transforms or autocast applies."""
    with ThreadPoolExecutor(1, "fusenorm-recognition") as pool:
        return pool.submit(function).result()


def stand_in(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.ones(shape, dtype=dtype, device="cpu")


def expression_of(
    function: Callable[..., Any], inputs: Mapping[str, Tensor | None], strict: bool = False
) -> Expression:
    """Run `function(*inputs.values())` on stand-ins, and record its operations. Call it through `apart`.

    If `strict`, the tree holds for all inputs of those dtypes, ranks and last sizes. A function that asks for anything
    else about a tensor, such as its device or its length, raises `ValueError`.
    """
    recorder = _Recorder(inputs, strict)
    with torch.no_grad(), recorder:
        result = function(*inputs.values())
    if isinstance(result, (tuple, list)) and len(result) == 1:  # its tree would equal that of its element
        raise ValueError("it returns a sequence of one")
    return Expression(recorder.tree(result), tuple(sorted(recorder.numbers)))


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Mapping[str, Tensor | None], strict: bool) -> None:
        super().__init__()
        self.numbers: set[float] = set()
        self._strict = strict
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
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.removeprefix("__").removesuffix("__")
        name = {"radd": "add", "rmul": "mul"}.get(name, name)
        if self._strict and name not in _HARMLESS:
            raise ValueError(f"it uses {name}")
        if self._strict and name in ("shape", "size"):
            sizes = (*(_Hidden() for _ in args[0].shape[:-1]), *args[0].shape[-1:])
            return next((sizes[dim] for dim in (*args[1:], *kwargs.values())), sizes)
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            if name in ("setitem", "item", "bool", "float", "tolist"):
                raise ValueError(f"it calls {name} on a tensor")
            return result
        if name in _CASTS:
            if self._strict and any(isinstance(a, (str, torch.device)) for a in (*args, *kwargs.values())):
                raise ValueError("it moves a tensor to another device")
            tree = self.tree(args[0]) if result.dtype == args[0].dtype else ("to", self.tree(args[0]), result.dtype)
        elif id(result) in self._trees:
            raise ValueError(f"its {name} works in place")
        else:
            # Options by position and by name read alike, as in mean(-1, True) and mean(dim=-1, keepdim=True).
            tree = self._operation(name, [*args, *(kwargs[k] for k in sorted(kwargs))], result.dtype)
        self._trees[id(result)] = (result, tree)
        return result

    def _operation(self, name: str, given: list[Any], dtype: torch.dtype) -> object:
        """PyTorch's `pow` multiplies for an exponent of 2, and runs `rsqrt` for -0.5."""
        if name == "pow" and isinstance(given[1], float) and given[1] == -0.5:
            name, given = "rsqrt", given[:1]
        operands = [self.tree(a) for a in given]
        if name == "square" or (name == "mul" and len(operands) == 2 and operands[0] == operands[1]):
            return "pow", operands[0], 2, dtype
        if name in _COMMUTATIVE and len(operands) == 2:
            operands = sorted((_without_widening(a, dtype) for a in operands), key=repr)
        return name, *operands, dtype


def _without_widening(tree: object, dtype: torch.dtype) -> object:
    """An fp32 operation widens its operands anyway, so a cast to fp32 ahead of it changes nothing."""
    widened = dtype == torch.float32 and isinstance(tree, tuple) and tree[0] == "to" and tree[2] == dtype
    return tree[1] if widened else tree  # type: ignore[index]
