"""The self-checks that run on the chain kernel: of each entry, of softmax, and of the backward steps.

Triton brings its own libdevice, whose functions may be of another release than those that PyTorch was built with.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...dispatch.selfcheck import Check, Random
from ...eager.elementwise import ENTRIES, FUNCTIONS
from ...eager.equality import same_bits
from ...eager.orders import fp32
from ...runtime.launch import launcher_of
from ...runtime.layout import Memory
from .launch import loop_launch
from .program import Loop, Step, Store, name_of

aten = torch.ops.aten
EAGER_SOFTMAXES: dict[str, Any] = {
    "softmax": torch.softmax, "log_softmax": torch.log_softmax, "safe_softmax": torch.ops.aten._safe_softmax,
}  # fmt: skip
_WIDTH = 256
_ONLY_X = [True, False, False]
_FRAME = (0,), (1,)
_ELEMENTS = 2**21  # among so many 16-bit results, another order of summing changes dozens


@functools.cache
def entries_check(name: str | None = None) -> Check:
    """For one entry, or else for all but `FUNCTIONS`. Its verdict pairs each with its form's number, or None."""
    names = (name,) if name else tuple(name for name in ENTRIES if name not in FUNCTIONS)
    assumed, trial = tuple((name, 0) for name in names), functools.partial(_try_entries, names)
    return Check(names, name or "elementwise arithmetic", trial, assumed, sums=False)


def check_of(name: str) -> Check:
    return entries_check(name if name in FUNCTIONS else None)


def softmax_check(op: str, width: int, dtype: torch.dtype) -> Check:
    name = f"{op} of {dtype} at width {width}"
    return Check(name, name, functools.partial(_try_softmax, op, width, dtype))


def norm_backward_check(op: str, width: int, dtype: torch.dtype, is_weighted: bool) -> Check:
    name = f"{op} of {dtype} at width {width}"
    return Check((name, is_weighted), name, functools.partial(_try_norm_backward, op, width, dtype, is_weighted))


def softmax_backward_check(width: int, dtype: torch.dtype) -> Check:
    name = f"softmax_backward of {dtype} at width {width}"
    return Check(name, name, functools.partial(_try_softmax_backward, width, dtype))


def eager_softmax_backward(gradient: Tensor, y: Tensor) -> Tensor:
    of_x: Tensor = aten._softmax_backward_data(gradient, y, -1, y.dtype)
    return of_x


def eager_norm_backward(op: str, gradient: Tensor, x: Tensor, *rest: Tensor) -> Tensor:
    """The operands are those of the step."""
    if op == "layer_norm_backward":
        mean, rstd, weight, *_ = *rest, None
        found = aten.native_layer_norm_backward(gradient, x, x.shape[-1:], mean, rstd, weight, None, _ONLY_X)
    else:
        rstd, weight, *_ = *rest, None
        found = aten._fused_rms_norm_backward(gradient, x, x.shape[-1:], rstd, weight, _ONLY_X[:2])
    of_x: Tensor = found[0]
    return of_x


def _try_entries(names: Sequence[str], random: Random) -> tuple[tuple[str, int | None], ...]:
    """In fp32. x has every value of bf16 and of fp16, and as many others. Each of its zeros meets the other in z."""
    bits = torch.arange(2**16, device=random.device).to(torch.int16)
    x = torch.cat([bits.view(torch.bfloat16).float(), bits.view(torch.float16).float(), 3 * random(2**16)])
    tensors = {"x": x, "y": random(len(x)), "z": torch.where(x == 0, -x, x[random.integers(len(x), len(x))])}
    places = dict.fromkeys([*tensors, *(operand for name in names for operand in ENTRIES[name].tried_on)])
    numbers = [Step("number", (), "float32", fp32(n).hex()) for n in places if isinstance(n, float)]
    tried = [
        Step(name, tuple(map(list(places).index, ENTRIES[name].tried_on)), "float32", form)
        for name in names
        if ENTRIES[name].tried_on
        for form in range(len(ENTRIES[name].forms))
    ]
    forms = {name: None if ENTRIES[name].tried_on else 0 for name in names}
    for step, result in zip(tried, _run([t.view(-1, _WIDTH) for t in tensors.values()], numbers, tried), strict=True):
        operands = [tensors[n] if isinstance(n, str) else n for n in ENTRIES[step.op].tried_on]
        if same_bits(result.view(-1), ENTRIES[step.op].eager(*operands)):
            forms[step.op] = step.detail
    return tuple(forms.items())


def _try_softmax(op: str, width: int, dtype: torch.dtype, random: Random) -> bool:
    """The kernel in fp32, and then PyTorch's for this dtype against that. A few rows reach down into the subnormals."""
    x = random(_ELEMENTS // width, width)
    x[::64] *= 30
    (wide,) = _run([(x := x.to(dtype)).float()], [], [Step(op, (0,), "float32")])
    eager = EAGER_SOFTMAXES[op]
    return same_bits(wide, eager(x.float(), -1)) and same_bits(wide.to(dtype), eager(x, -1))


def _try_norm_backward(op: str, width: int, dtype: torch.dtype, is_weighted: bool, random: Random) -> bool:
    """As for softmax. Any statistics will do."""
    rows = _ELEMENTS // width
    gradient, x, weight = (random(*shape).to(dtype) for shape in ((rows, width), (rows, width), (width,)))
    given = [gradient, x, *(random(rows, 1) for _ in range(1 + (op == "layer_norm_backward"))), *[weight] * is_weighted]
    wide = [t.float() for t in given]
    (got,) = _run(wide, [], [Step(op, tuple(range(len(wide))), "float32")])
    return same_bits((got, got.to(dtype)), (eager_norm_backward(op, *wide), eager_norm_backward(op, *given)))


def _try_softmax_backward(width: int, dtype: torch.dtype, random: Random) -> bool:
    """Any result will do."""
    given = [random(_ELEMENTS // width, width).to(dtype) for _ in range(2)]
    (got,) = _run(given, [], [Step("softmax_backward", (0, 1), name_of(dtype))])
    return same_bits(got, eager_softmax_backward(*given))


def _run(tensors: list[Tensor], numbers: list[Step], tried: list[Step]) -> list[Tensor]:
    """The results of the `tried` steps. Their arguments count through the tensors, and then the numbers."""
    frames = [((1,),) if t.ndim == 1 else ((0,), ()) if t.shape[1] == 1 else _FRAME for t in tensors]
    given = [*(Step("load", (), name_of(t.dtype), (i, frames[i])) for i, t in enumerate(tensors)), *numbers]
    results, (shape, device) = [torch.empty_like(tensors[0]) for _ in tried], (tensors[0].shape, tensors[0].device)
    stores = tuple(Store(len(given) + i, i, _FRAME) for i in range(len(tried)))
    loop = Loop((None, shape[1]), 1, None, (*given, *tried), stores)
    launch = loop_launch(loop, shape, [*map(Memory.of, tensors)], [*map(Memory.of, results)], device)
    launcher_of(launch, device, range(len(launch.views)))([t.data_ptr() for t in (*tensors, *results)])
    return results
