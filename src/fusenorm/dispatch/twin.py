"""On a GPU that the tests have not run on, each compiled kernel is compared once with its twin, the reference.

The other self-checks hold PyTorch to an order, through kernels of their own. This one holds the GPU's compiler to the
very kernels that a call launches. It makes up the operands: a call's own may be zeros, or too few to show a fault.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..eager.equality import as_numbers, same_bits
from ..runtime.device import facts, has_room
from ..runtime.launch import CompileFailure, variant_of
from . import samples
from .operands import Operands, memory_by_field, present
from .operation import Operation, Plan
from .samples import Draw, Layouts
from .selfcheck import Check, Random, verdict_of

_RESULTS = 2**22  # of normal values: enough for about 90 to show a lost rounding. A larger call is cut to this size
_MOST_DRAWS = 1024  # by which a small call gets there
_BYTES_PER_ELEMENT = 24  # that the twin's intermediate results and the comparison may take
_TOLERANCE = 0.02  # of the norm of a result that need not have the twin's bits

_everywhere = False
_planning = ContextVar("fusenorm_planning_a_sample", default=False)  # so its plan needs no comparison of its own


@contextlib.contextmanager
def on_every_gpu() -> Iterator[None]:
    """Compare the kernels of new plans on a tested GPU too, in all threads."""
    global _everywhere
    before, _everywhere = _everywhere, True
    try:
        yield
    finally:
        _everywhere = before


def is_doubted(device: torch.device) -> bool:
    return _everywhere or facts(device).untested


def twin_failure(operation: Operation, options: Any, operands: Operands, plan: Plan) -> str | None:
    """Why the plan's kernels must not run, if so. Raises `Postponed` if they cannot be compared now."""
    device = operation.roles.leader(operands).device
    if not (plan.launches and is_doubted(device)) or _planning.get():
        return None
    call = _Sample(operation, options, memory_by_field(operands), plan, operation.exact and not plan.call.reason)
    thorough = _size(call.layouts) * _MOST_DRAWS >= _RESULTS  # if not, a larger call compares them again
    check = Check((_kernels(plan), call.exact, thorough), options.op, partial(_try_kernels, call), tuned=True)
    return None if verdict_of(check, device) else f"on this GPU, the kernel of {options.op} differs from PyTorch"


@dataclass(frozen=True)
class _Sample:
    """A call without its values."""

    operation: Operation
    options: Any
    layouts: Layouts
    plan: Plan
    exact: bool  # False for a backward, and under `exact=False`

    def operands(self, draw: Draw, random: Random) -> Any:
        roles = self.operation.roles
        rows = [m.shape[-2] for field, m in self.layouts.items() if field not in roles.integers and len(m.shape) > 1]

        def indices(count: int, dtype: torch.dtype) -> Tensor:
            """They are valid for a table of any operand's shape, and in any dtype."""
            return random.integers(count, min([127, *rows, *self.operation.table_rows(self.options)]))

        draws: dict[str, Draw] = dict.fromkeys(roles.integers, indices)
        given = {field: samples.drawn(m, draws.get(field, draw)) for field, m in self.layouts.items()}
        return self.operation.operands(*map(given.get, self.operation.operands._fields))

    def by_twin(self, operands: Any) -> list[Tensor]:
        """With destinations of its own."""
        roles = self.operation.roles
        operands = operands._replace(
            **{f: torch.empty_like(getattr(operands, f)) for f in roles.given_outputs(operands)}
        )
        return self._results(self.operation.reference(self.options, operands), operands)

    def by_kernels(self, operands: Any) -> list[Tensor]:
        try:
            return self._results(self.plan.step(operands, [t.data_ptr() for _, t in present(operands)]), operands)
        except (TypeError, ValueError) as error:  # this back end's launcher takes other arguments
            raise CompileFailure(f"Triton could not launch the kernel: {error}") from error

    def _results(self, returned: Any, operands: Any) -> list[Tensor]:
        results = [returned] if isinstance(returned, Tensor) else list(returned)
        written = [getattr(operands, field) for field in self.operation.roles.given_outputs(operands)]
        return [as_numbers(t) for t in results + [t for t in written if not any(t is y for y in results)]]


def _try_kernels(call: _Sample, random: Random) -> bool:
    sample = _smaller(call, random) or call
    if not has_room(random.device, _bytes(sample.layouts)):
        raise torch.OutOfMemoryError
    if not sample.exact:
        operands = sample.operands(samples.normal(random), random)
        return all(map(is_close, sample.by_kernels(operands), sample.by_twin(operands)))
    return all(same_bits(sample.by_kernels(each), sample.by_twin(each)) for each in _revealing_operands(sample, random))


def _revealing_operands(sample: _Sample, random: Random) -> Iterator[Any]:
    """The draws that are likeliest to show a fault come first."""
    yield sample.operands(samples.few_values(random), random)
    yield sample.operands(samples.small_values(random), random)
    roles, normal = sample.operation.roles, samples.normal(random)
    inputs = [field for field in sample.layouts if field not in (*roles.integers, *roles.outputs)]
    results = sample.by_twin(operands := sample.operands(normal, random))
    for field, (i, result) in itertools.product(inputs, enumerate(results)):
        if samples.broadcasts_to(getattr(operands, field), result):
            operands = sample.operands(normal, random)
            for _ in range(3):  # a 16-bit result cancels at least 8 bits each time
                samples.cancel(getattr(operands, field), sample.by_twin(operands)[i])
            yield operands
    for _ in range(min(-(-_RESULTS // _size(sample.layouts)), _MOST_DRAWS)):
        yield sample.operands(normal, random)


def _smaller(call: _Sample, random: Random) -> _Sample | None:
    """The same kernels on fewer rows, so that the comparison takes little memory. None if they need the call's size."""
    if max(map(samples.span_of, call.layouts.values())) <= 2 * _RESULTS:
        return None
    operation = call.operation
    for most in (2**power for power in range(30, 0, -1)):
        options, layouts = operation.shrunk(call.options, call.layouts, samples.cut_to(most))
        if _size(layouts) <= 2 * _RESULTS:
            break
    if not has_room(random.device, _bytes(layouts)):
        return None
    operands = _Sample(operation, options, layouts, call.plan, call.exact).operands(samples.normal(random), random)
    token = _planning.set(True)
    try:
        plan = operation.plan(options, operands, operation.check(options, operands))
    finally:
        _planning.reset(token)
    return _Sample(operation, options, layouts, plan, call.exact) if _kernels(plan) == _kernels(call.plan) else None


def _kernels(plan: Plan) -> tuple[Any, ...]:
    return tuple(map(variant_of, plan.launches))


def _size(layouts: Layouts) -> int:
    return max(math.prod(m.shape) for m in layouts.values())


def _bytes(layouts: Layouts) -> int:
    """Two sets of operands can be alive at once."""
    return _BYTES_PER_ELEMENT * _size(layouts) + 2 * sum(
        samples.span_of(m) * m.dtype.itemsize for m in layouts.values()
    )


def is_close(got: Tensor, want: Tensor) -> bool:
    """The operands are of about 1, so a result that is far smaller is noise, and one that is far larger overflows."""
    floor = _TOLERANCE * math.sqrt(want.numel())
    got, want = (t.float().where(want.isfinite(), 0).clamp(-1e4, 1e4) for t in (got, want))
    return bool((got - want).norm() <= _TOLERANCE * (want.norm() + floor))
