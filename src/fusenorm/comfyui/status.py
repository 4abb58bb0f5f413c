"""What a node tells its user: what is compiling, and then what was gained. ComfyUI's server is used here alone."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..sites.choosing import Group
from ..sites.outcomes import History

NOTHING = "it has nothing to fuse"
FIRST_CALL = "its first call ran the stock code, and compiling begins with the next"
COMPILING = "compiling, while the stock code runs"
TIMING = "being checked and timed"
UNTIMED = "fused"
NO_GAIN = "stock code, which is as quick"

_log = logging.getLogger("fusenorm")


@dataclass
class Progress:
    """Of one kind of block in one model. The last two fields are of that model's latest call."""

    history: History | None  # None if its work is deferred, and not compiled
    group: Group
    kinds_of_call: set[Any] = field(default_factory=set)
    refusal: str = ""


def text(blocks: Sequence[Progress]) -> str:
    """One line for each class of block."""
    by_name: dict[str, list[Progress]] = {}
    for each in blocks:
        if each.kinds_of_call or each.refusal:
            by_name.setdefault(each.group.name, []).append(each)
    lines = [f"{name}: {'; '.join(dict.fromkeys(_states(own)))}" for name, own in by_name.items()]
    return "\n".join(lines) or (FIRST_CALL if blocks else NOTHING)


def _states(blocks: Sequence[Progress]) -> Iterator[str]:
    gains = []
    for each in blocks:
        graphs = each.history.outcomes if each.history else []
        reasons = [each.refusal] if each.refusal else [graph.reason for graph in graphs if graph.cause]
        is_compiled = not each.history or any(graph.state in ("equal", "close") for graph in graphs)
        for trial in (each.group.trials.get(kind) for kind in each.kinds_of_call):
            if trial and trial.choice.way not in (None, "stock") and not trial.asleep:
                gains.append(trial.choice.gain)
            elif reasons:
                continue
            elif not is_compiled or (trial and trial.asleep):
                yield COMPILING
            elif trial is None:  # on a device that has no timing
                gains.append(None)
            else:
                yield NO_GAIN if trial.choice.way and not trial.choice.reason else TIMING
        yield from (f"stock code, since {reason}" for reason in reasons)
    if known := sorted(filter(None, gains)):
        yield f"{' to '.join(dict.fromkeys(f'{gain:.2f}' for gain in (known[0], known[-1])))}x as fast"
    elif gains:
        yield UNTIMED


class Display:
    """The text under one node. ComfyUI's log gets each line when it is new."""

    def __init__(self, node_id: str | None) -> None:
        self._node_id, self._shown = node_id, list[str]()

    def show(self, model: str, text: str) -> None:
        before, self._shown = self._shown, text.splitlines()
        for line in self._shown:
            if line not in before:
                _log.info("fusenorm: %s: %s", model, line)
        if self._node_id is not None:  # only the server gives one. A page that was opened since has no text yet
            sys.modules["server"].PromptServer.instance.send_progress_text(text, self._node_id)
