"""`verify`: run a model stock and fused on the user's own inputs, and compare every bit.

    state            what a call can change, and how it is put back
    runs             one run of one side, always from the same start
    measuring        its time and memory
    blame            the first module that differs
    training         a step of training as such a run
    result           the verdict

The model is never copied. Its attributes are saved three times: as found, without a patch, and fused. Restoring one set
switches sides, so their timed runs take turns.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..eager.equality import differing
from ..entry import compile, patch, unpatch
from ..runtime.trace import trace
from ..runtime.waiting import insisting, settled
from ..sites.objects import modules_of
from ..sites.report import Report
from .blame import first_difference
from .result import Verification, any_fused
from .runs import Run, Side, is_under_torch_compile, left_as_found
from .state import Attributes, Contents
from .training import Step, usual_loss

__all__ = ["verify"]

_MOST_ROUNDS, _ROUNDS_S = 5, 3.0  # timed runs of each side, and the time after which no more are begun
_REPEATS = 3  # further stock runs before a difference is laid to fusenorm


class FusedRunFailed(RuntimeError):
    """The model ran stock, and raised once it was fused."""


@dataclass(frozen=True)
class Verifier:
    """`verify(model, *args, **kwargs)` runs `model(*args, **kwargs)` stock and patched, and compares every bit.

    `model` is an `nn.Module`, a pipeline, or a method of one such as `vae.decode`. Every run starts from the same
    inputs, caches and random state, and needs no gradient. The model and the arguments are left as they were found.

    The result is true only if something was fused and nothing differs. Print it for the speed-up, the peak memory, the
    paths, and the first module that differs. `verify.using(fusenorm.compile)` verifies `compile` in place of `patch`.
    """

    _fuse: Callable[[Any], Report] | None = None
    _loss: Callable[[Any], Any] | None = None

    def using(self, fuse: Callable[..., Report], /, **options: Any) -> Verifier:
        """A `verify` that fuses by `fuse(model, **options)`, which is `fusenorm.patch` or `fusenorm.compile`."""
        if isinstance(fuse, nn.Module) or not callable(fuse):
            raise TypeError(f"verify.using takes fusenorm.patch or fusenorm.compile, not a {type(fuse).__name__}")
        inspect.signature(fuse).bind(None, **options)
        return Verifier(partial(fuse, **options), self._loss)

    def training(self, loss: Callable[[Any], Any] = usual_loss, /) -> Verifier:
        """A `verify` that compares the loss and every gradient of one step. It verifies `compile` unless told `using`.

        `loss` takes what the model returns. By default that is the loss, or has it as `.loss`.
        """
        if isinstance(loss, nn.Module) or not callable(loss):
            raise TypeError(f"verify.training takes a function from a result to its loss, not a {type(loss).__name__}")
        return Verifier(self._fuse, loss)

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Verification:
        if not callable(model) or inspect.isfunction(model) or inspect.isclass(model):
            kind = type(model).__name__
            raise TypeError(f"verify: model must be an nn.Module, a pipeline or a method of one, not a {kind}")
        owner = model.__self__ if inspect.ismethod(model) else model
        # A method is looked up on each run, since patching replaces `forward`.
        name = "__call__" if owner is model else _name_of(model)
        call = (lambda: getattr(owner, name)(*args, **kwargs)) if name else partial(model, *args, **kwargs)
        if self._loss is None:
            return compare(owner, call, self._fuse or patch, args, kwargs)
        return compare(owner, Step(owner, call, self._loss, (args, kwargs)), self._fuse or compile, args, kwargs)


verify = Verifier()


def _name_of(method: Any) -> str | None:
    name: str = method.__name__
    return name if getattr(method.__self__, name, None) == method else None


@contextlib.contextmanager
def _fusenorms_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise FusedRunFailed(f"verify: the model runs stock, but not fused: {type(error).__name__}: {error}") from error


class _Differences:
    """Between some runs and the first stock one."""

    def __init__(self, want: Sequence[Tensor], call: Callable[[], Any]) -> None:
        self._want, self._call, self.most = want, call, 0  # values, in one run
        self.first: str | None = None  # in a training step

    def note(self, run: Run) -> None:
        self.most = max(self.most, count := differing(run.results, self._want))
        if count and isinstance(self._call, Step):
            self.first = self.first or self._call.first_difference(run.results, self._want)


def compare(
    model: Any,
    call: Callable[[], Any],
    fuse: Callable[[Any], Report],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Verification:
    """`verify` for any call that runs the model. `args` and `kwargs` are what it may write to, besides the model."""
    modules, arguments = dict(modules_of(model)), (args, kwargs or {})
    for name, module in modules.items():
        if any(map(nn.parameter.is_lazy, (*module.parameters(recurse=False), *module.buffers(recurse=False)))):
            raise ValueError(f"verify: {name or 'the model'} has no weights until its first call. Call the model once")
    root, contents = (model, arguments), Contents(model, arguments)
    with left_as_found(root, contents), insisting():
        unpatch(model)
        stock = Side(call, arguments, Attributes(root), contents)
        want = stock.run().results
        if not any(t.numel() for t in want):
            raise ValueError("verify: the call returns nothing to compare, and writes to none of its arguments")

        stock.reset()
        with _fusenorms_errors():
            report = fuse(model)
        compiled = getattr(report, "compiled", ())
        by_torch = [name or "the model" for name, module in modules.items() if is_under_torch_compile(module)]
        if compiled and by_torch:
            raise ValueError(f"verify: {by_torch[0]} is under torch.compile, which would replace fusenorm.compile")
        fused = Side(call, arguments, Attributes(root), contents, compiles=bool(compiled))
        ours, stocks = _Differences(want, call), _Differences(want, call)
        with _fusenorms_errors(), trace() as earlier:
            calls = settled(lambda: ours.note(fused.run()))[1]
        if any_fused(earlier) and not any_fused(calls):
            calls = earlier  # kernels were compared, and the stock code then proved as quick

        times, peaks = list[tuple[float, float]](), None
        most = _MOST_ROUNDS if any_fused(calls) else 1
        while len(times) < most and sum(map(sum, times)) < _ROUNDS_S:
            again = stock.run()
            with _fusenorms_errors():
                got = fused.run()
            stocks.note(again)
            ours.note(got)
            times.append((again.seconds, got.seconds))
            if again.peak_bytes is not None and got.peak_bytes is not None:
                peaks = again.peak_bytes, got.peak_bytes
        for _ in range(_REPEATS):
            if ours.most and not stocks.most:
                stocks.note(stock.run())
        differ, repeatable, culprit = ours.most, not stocks.most, None
        if differ and repeatable:
            culprit = ours.first or first_difference(modules, report.patched, compiled, stock.run, fused.run)

    notes = []
    if stocks.first not in (None, "the loss"):
        notes.append(
            f"The stock loss repeats itself, but not {stocks.first}. torch.use_deterministic_algorithms(True) "
            "usually cures that."
        )
    if any(t.isnan().any() for t in want):
        notes.append("The stock results hold NaN, which can hide a difference. Try another dtype.")
    if by_torch:
        notes.append("torch.compile was switched off for these runs.")
    if lost := contents.lost():
        notes.append(f"The model wrote to {lost} of its tensors that were too large to save. They were not put back.")
    seconds = min(s for s, _ in times), min(s for _, s in times)
    return Verification(sum(t.numel() for t in want), differ, repeatable, culprit, seconds, peaks, calls, report, notes)
