"""What `verify` found, and how it reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..runtime.trace import Call
from ..sites.report import Report


@dataclass(frozen=True, repr=False)
class Verification:
    """True only if something was fused, the stock model repeats itself, and no bit differs. `str` gives a summary.

    Attributes:
        values: How many values were compared: the results, and what the call wrote to its arguments.
        differing: How many of them differ, in the worst fused run.
        repeatable: Whether every stock run gave the same bits. If not, `equal` says nothing about fusenorm.
        first_difference: The name of the first module that differs. "" is the model itself. None if none was found.
            For a training step it is "the loss", or "the gradient of" a weight.
        seconds: The best time of the stock runs, and that of the fused ones.
        peak_bytes: The GPU memory that a stock run takes beyond what was in use, and a fused one's. None with no GPU.
        calls: What `trace` recorded in the first fused run in which no compiled graph was being checked.
        report: That of `patch` or `compile`. Its counts cover all the fused runs.
        notes: What else weakens the comparison.
    """

    values: int
    differing: int
    repeatable: bool
    first_difference: str | None
    seconds: tuple[float, float]
    peak_bytes: tuple[int, int] | None
    calls: Sequence[Call]
    report: Report
    notes: Sequence[str]

    @property
    def equal(self) -> bool:
        return not self.differing

    @property
    def paths(self) -> dict[str, int]:
        """How many operations of one run took each path."""
        return dict(Counter(call.path for call in self.calls))

    @property
    def fused(self) -> bool:
        """Whether any kernel ran."""
        return any_fused(self.calls)

    @property
    def speedup(self) -> float | None:
        """None if nothing was fused."""
        return self.seconds[0] / self.seconds[1] if self.fused else None

    def __bool__(self) -> bool:
        return self.equal and self.repeatable and self.fused

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield from outcome_lines(self.calls, *self.seconds)
        if self.peak_bytes is not None and self.fused:
            stock, fused = (n / 1e6 for n in self.peak_bytes)
            yield f"peak memory: {fused:.0f} MB ({stock:.0f} MB stock), beyond the weights and inputs"
        yield f"equal: {self.equal} ({self.differing} of {self.values} output values differ)"
        yield from self.notes
        if not self.repeatable:
            yield "NOT VERIFIED. The stock model does not repeat its own results, so this says nothing about fusenorm."
        elif self.differing and self.first_difference is None:
            yield "FAILED. The difference goes away when the modules are watched, so none can be named."
        elif self.differing:
            yield f"FAILED. The first difference is in {self.first_difference or 'the code of the model itself'}."
        elif not self.fused:
            yield "NOT VERIFIED. Nothing was fused, so PyTorch was only compared with itself."
        else:
            yield "Verified. The fused model has the stock model's bits."


def any_fused(calls: Sequence[Call]) -> bool:
    return any(call.path != "torch" for call in calls)


def outcome_lines(calls: Sequence[Call], stock_s: float, fused_s: float) -> Iterator[str]:
    """The paths, the commonest reasons for them, and the speed-up."""
    paths = Counter(call.path for call in calls)
    yield "paths: " + (", ".join(f"{count} {path}" for path, count in paths.items()) or "none")
    for (op, reason), count in Counter((call.op, call.reason) for call in calls if call.reason).most_common(8):
        yield f"  {count} {op}: {reason}"
    if any_fused(calls):
        yield f"speed-up: {stock_s / fused_s:.2f}x ({stock_s:.3g} s stock, {fused_s:.3g} s patched)"
    else:
        yield "No kernel ran, so there is no speed-up."
