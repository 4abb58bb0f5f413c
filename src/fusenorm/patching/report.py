"""What `patch` did."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Report:
    """`patched` lists module names, and `skipped` maps names to reasons. `str` gives a short table."""

    patched: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        if not self.patched and not self.skipped:
            return "fusenorm: found no module that it knows how to fuse"
        outcomes = dict.fromkeys(self.patched, "fused") | {n: f"skipped: {why}" for n, why in self.skipped.items()}
        groups = Counter((re.sub(r"\b\d+\b", "*", name) or "(root)", outcome) for name, outcome in outcomes.items())
        width = max(len(pattern) for pattern, _ in groups)
        lines = [f"  {pattern:{width}}  {count:4}  {outcome}" for (pattern, outcome), count in groups.items()]
        return "\n".join([f"fusenorm: {len(self.patched)} modules patched, {len(self.skipped)} skipped", *lines])
