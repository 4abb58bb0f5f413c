"""What `patch` or `compile` did, and what the modules have done since."""

from __future__ import annotations

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ..runtime.trace import FUSED, Tally
from .outcomes import Choice, GraphBreak, History, Outcome
from .pacing import Pacing

_MISTAKE = (
    "fusenorm.compile and fusenorm.patch change the model in place, and return a report. "
    "Write `fusenorm.compile(model)`, and not `model = fusenorm.compile(model)`"
)


@dataclass
class Report:
    """`str` gives a short table. The counts are live, so print it again once the model has run.

    Attributes:
        patched: The names of all modules that were patched, blocks and leaves alike.
        skipped: For each module that was recognised and could not be patched, the reason.
        leaves: The patched modules that are not rewritten blocks, each with the condition under which it fuses, if any.
        unrecognised: The repeated blocks and the norms that have no rewrite, each with the name of its class.
        compiled: The blocks that go through the compiler. They are among `patched`.
    """

    patched: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    leaves: dict[str, str] = field(default_factory=dict, compare=False, kw_only=True)
    unrecognised: dict[str, str] = field(default_factory=dict, compare=False, kw_only=True)
    compiled: list[str] = field(default_factory=list, kw_only=True)
    _choices: list[Choice] = field(default_factory=list, compare=False, repr=False, init=False)
    _pacing: Pacing | None = field(default=None, compare=False, repr=False, init=False)
    _histories: list[History] = field(default_factory=list, compare=False, repr=False, init=False)
    _tallies: dict[str, Tally] = field(default_factory=dict, compare=False, repr=False, init=False)

    @property
    def blocks(self) -> list[str]:
        """The patched modules that are neither leaves nor compiled."""
        return [name for name in self.patched if name not in self.leaves and name not in self.compiled]

    @property
    def graphs(self) -> list[Outcome]:
        """Each graph so far, with `.name`, `.state` and `.reason`."""
        return [outcome for history in self._histories for outcome in history.outcomes]

    @property
    def breaks(self) -> list[GraphBreak]:
        """Each graph break so far, with `.name`, `.where` and `.reason`."""
        return list(dict.fromkeys(each for history in self._histories for each in history.breaks))

    @property
    def choices(self) -> list[Choice]:
        """The way of each kind of call that has been timed, with `.name`, `.kind`, `.way`, `.gain` and `.reason`."""
        return [choice for choice in self._choices if choice.way]

    def wait(self, timeout: float | None = None) -> bool:
        """Block until what is being compiled is ready. False if that takes more than `timeout` seconds.

        The model's next calls then do at once what they would have spread over many, until it is at full speed.
        """
        return self._pacing is None or self._pacing.wait(timeout)

    @property
    def fused(self) -> int:
        """How many calls have run a fused kernel. Backward passes and compiled code are not counted."""
        return self._counts(self._tallies)[FUSED]

    @property
    def not_fused(self) -> dict[str, int]:
        """How many calls have run PyTorch's code instead, for each reason. The commonest comes first."""
        return {reason: count for reason, count in self._counts(self._tallies).most_common() if reason != FUSED}

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"a Report cannot be called. {_MISTAKE}")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a Report has no attribute {name!r}. {_MISTAKE}")

    def __str__(self) -> str:
        return "\n".join([self._headline(), *self._sections()])

    def _headline(self) -> str:
        if not self.patched and not self.skipped:
            return "fusenorm: found no module that it knows how to fuse"
        return f"fusenorm: {len(self.patched)} modules patched, {len(self.skipped)} skipped"

    def _sections(self) -> Iterator[str]:
        undone = [name for name, tally in self._tallies.items() if tally.undone]
        yield from self._section("Compiled blocks", dict.fromkeys(self.compiled, ""))
        yield from self._section("Rewritten blocks", dict.fromkeys(self.blocks, ""))
        yield from self._section("Patched leaves", self.leaves)
        yield from self._section("Left as they are", {name: f"skipped: {why}" for name, why in self.skipped.items()})
        yield from self._section("No longer patched", dict.fromkeys(undone, "its forward was removed or replaced"))
        yield from self._section("Not recognised. For these, use fusenorm.compile", self.unrecognised, counted=False)
        if self.fused or self.not_fused:
            yield f"Calls so far: {self.fused} fused, {sum(self.not_fused.values())} not"
            yield from (f"  {count:6}  {reason}" for reason, count in self.not_fused.items())
        if graphs := self.graphs:
            states = Counter[str](graph.state for graph in graphs)
            others = {"close": "only as close as eager is to itself", "unchecked": "not checked yet"}
            counts = "".join(f", {states[state]} {words}" for state, words in others.items() if states[state])
            yield f"Graphs so far: {states['equal']} equal to eager{counts}, {states['eager']} left eager"
            yield from dict.fromkeys(f"  {graph.name}: {graph.reason}" for graph in graphs if graph.reason)
        if choices := self.choices:
            yield "Fastest ways"
            rows: dict[tuple[str, str, str | None, str], list[float]] = {}
            for each in choices:
                rows.setdefault((each.name, each.kind, each.way, each.reason), []).extend(filter(None, [each.gain]))
            for (name, kind, way, reason), gains in rows.items():
                gain = f", {statistics.median(gains):.2f}x" if gains and way != "stock" else ""
                yield f"  {name}, {kind}: {way}{gain}{f' ({reason})' if reason else ''}"
        if breaks := self.breaks:
            yield "Graph breaks"
            yield from (f"  {each.name} at {each.where}: {each.reason}" for each in breaks)

    def _section(self, title: str, notes: dict[str, str], counted: bool = True) -> Iterator[str]:
        """One row for the modules whose names differ only in their numbers, and whose notes are the same."""
        groups: dict[tuple[str, str], list[str]] = {}
        for name, note in notes.items():
            groups.setdefault((re.sub(r"\b\d+\b", "*", name) or "(root)", note), []).append(name)
        if groups:
            yield title
            width = max(len(pattern) for pattern, _ in groups)
            for (pattern, note), names in groups.items():
                outcome = "; ".join(filter(None, [self._outcome(names) if counted else "", note]))
                yield f"  {pattern:{width}}  {len(names):4}  {outcome}".rstrip()

    def _outcome(self, names: Sequence[str]) -> str:
        counts = self._counts(names)
        return f"{counts[FUSED]} of {counts.total()} calls fused" if counts else ""

    def _counts(self, names: Iterable[str]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for name in names:
            counts.update(dict(self._tallies.get(name, {})))  # a copy, as another thread may be running the model
        return counts
