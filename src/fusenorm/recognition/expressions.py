"""What a small function computes, as a tree that two spellings of the same arithmetic share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .attributes import Outside, Reads
from .surroundings import watching

_Result = TypeVar("_Result")
_CASTS = {"to", "float", "type_as", "type", "half", "bfloat16"}
_COMMUTATIVE = {"add", "mul"}
_ARITHMETIC = {*_COMMUTATIVE, "pow", "square", "mean", "rsqrt", "layer_norm", "rms_norm", "neg"}
_QUESTIONS = {"dtype", "ndim", "dim", "shape", "size"}
_HARMLESS = {*_CASTS, *_ARITHMETIC, *_QUESTIONS, "getitem", "cat", "unsqueeze"}


class Expression(NamedTuple):
    tree: object
    numbers: tuple[float, ...]  # the floats in it, one of which is a norm's eps


class _Hidden:
    """Stands for a size that a function must not depend on."""

    def _refuse(self, *args: object) -> NoReturn:
        raise ValueError("it depends on a size that may change from call to call")

    __bool__ = __eq__ = __ne__ = __hash__ = __getattr__ = _refuse


def run_in_clean_thread(function: Callable[[], _Result]) -> _Result:
    """Call it in a thread of its own, where none of the caller's modes, transforms or autocast applies.

    An executor would refuse the work once the main thread has ended.
    """
    outcome: Future[_Result] = Future()

    def work() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        (thread := threading.Thread(target=work, name="fusenorm-recognition")).start()
    except RuntimeError as error:
        raise ValueError(f"recognition needs a thread: {error}") from error
    thread.join()
    return outcome.result()


def stand_in(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """It has one element of memory, whatever its shape."""
    return torch.ones((), dtype=dtype, device="cpu").expand(tuple(shape))


def expression_of(
    function: Callable[..., Any], inputs: Mapping[str, Tensor | None], strict: bool = False,
    reads: Reads | None = None, classes: Iterable[type] = (),
) -> Expression:  # fmt: skip
    """Run `function(*inputs.values())` on stand-ins, and record its operations. Call it through `run_in_clean_thread`.

    The tree holds for all inputs of those dtypes, ranks and last sizes, for as long as `reads` do. A function that
    depends on anything else, such as a tensor's length or the grad mode, raises `ValueError`.

    Args:
        function: What to run.
        inputs: Its arguments, by the names that they have in the tree.
        strict: It may not even ask for a tensor's device. Otherwise it may, if a CPU and a GPU give the same tree.
        reads: Receives the variables outside the function that it used. With None, those may only be functions.
        classes: Those whose methods it may call.
    """
    methods = {Outside(cls, name): value for cls in classes for name, value in vars(cls).items()}
    expressions = []
    for device in ("cpu", "cuda"):
        recorder = _Recorder(inputs, None if strict else torch.device(device))
        with torch.no_grad(), recorder, watching([function, *methods.values()], _HARMLESS, reads) as ran:
            result = function(*inputs.values())
        if isinstance(result, (tuple, list)) and len(result) == 1:  # its tree would equal that of its element
            raise ValueError("it returns a sequence of one")
        expressions.append(Expression(recorder.tree(result), tuple(sorted(recorder.numbers))))
        if reads is not None:  # the methods that only `super()` reaches
            names = [place.name for place in methods]
            inherited = [place for i, place in enumerate(methods) if place.name in names[:i]]
            reads |= {place: place.setting() for place in inherited if getattr(methods[place], "__code__", 0) in ran}
        if not recorder.gave_device:
            break
    if expressions[0] != expressions[-1]:
        raise ValueError("it depends on the device")
    return expressions[0]


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Mapping[str, Tensor | None], device: torch.device | None) -> None:
        super().__init__()
        self.numbers: set[float] = set()
        self.gave_device = False
        self._device = device  # where the stand-ins claim to be, if they may be asked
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
        if name == "device" and self._device is not None:
            self.gave_device = True
            return self._device
        if name not in _HARMLESS:
            raise ValueError(f"it uses {name}")
        if name in ("shape", "size"):
            sizes = (*(_Hidden() for _ in args[0].shape[:-1]), *args[0].shape[-1:])
            return next((sizes[dim] for dim in (*args[1:], *kwargs.values())), sizes)
        if name in _CASTS:
            args, kwargs = [self._on_cpu(a) for a in args], {key: self._on_cpu(a) for key, a in kwargs.items()}
        if name not in _QUESTIONS:
            self._check(name, [t for t in (*args, *kwargs.values()) if isinstance(t, Tensor)])
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            if name not in _QUESTIONS:
                raise ValueError(f"it calls {name} on a tensor")
            return result
        if name in _CASTS:
            tree = self.tree(args[0]) if result.dtype == args[0].dtype else ("to", self.tree(args[0]), result.dtype)
        elif id(result) in self._trees:
            raise ValueError(f"its {name} works in place")
        else:
            # Options by position and by name read alike, as in mean(-1, True) and mean(dim=-1, keepdim=True).
            tree = self._operation(name, [*args, *(kwargs[k] for k in sorted(kwargs))], result.dtype)
        self._trees[id(result)] = (result, tree)
        return result

    def _on_cpu(self, argument: Any) -> Any:
        if not isinstance(argument, (str, torch.device)):
            return argument
        if argument is not self._device:
            raise ValueError("it moves a tensor to another device")
        return "cpu"

    def _check(self, name: str, tensors: Sequence[Tensor]) -> None:
        """Before an operation runs, since a tensor that is not a stand-in may be of any size."""
        self.tree(tensors[:1] if name in _CASTS else tensors)
        widened = name in _ARITHMETIC - _COMMUTATIVE and any(t.dtype != torch.float32 for t in tensors)
        if widened and any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            raise ValueError(f"it turns autocast on for {name}")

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
