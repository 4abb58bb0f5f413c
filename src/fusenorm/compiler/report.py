"""What `compile` did, and what has become of its graphs since."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..patching import Report
from .backend import Backend, Outcome


@dataclass
class CompileReport(Report):
    """`compiled` names the blocks that go through the compiler. They are among `patched`."""

    compiled: list[str] = field(default_factory=list, kw_only=True)
    _backends: list[Backend] = field(default_factory=list, compare=False, repr=False, init=False)

    @property
    def blocks(self) -> list[str]:
        return [name for name in super().blocks if name not in self.compiled]

    @property
    def graphs(self) -> list[Outcome]:
        """Each graph so far, with `.name`, `.state` ("equal", "eager" or "unchecked") and `.reason`."""
        return [outcome for backend in self._backends for outcome in backend.outcomes]

    def _sections(self) -> Iterator[str]:
        yield from self._section("Compiled blocks", dict.fromkeys(self.compiled, ""))
        yield from super()._sections()
        if graphs := self.graphs:
            states = Counter(graph.state for graph in graphs)
            yield f"Graphs so far: {states['equal']} equal to eager, {states['eager']} left eager"
            yield from dict.fromkeys(f"  {graph.name}: {graph.reason}" for graph in graphs if graph.reason)
