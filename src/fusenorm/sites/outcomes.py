"""What has become of each graph, and which way each kind of call takes."""

from __future__ import annotations

import enum
import warnings
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Cause(enum.Enum):
    """Why a graph is left eager."""

    UNTRACEABLE = enum.auto()  # Dynamo could not trace the code
    REFUSED = enum.auto()  # it traced something that it does not follow faithfully
    LIMIT = enum.auto()  # the code has had as many graphs as it may
    COMPILE_FAILED = enum.auto()
    RUN_FAILED = enum.auto()  # the compiled code raised, and the stock code did not
    DIFFERS = enum.auto()


@dataclass
class Outcome:
    """One graph.

    Attributes:
        name: That of its block's class.
        state: "equal" if it had eager's bits at every check so far. "close" if eager does not repeat its own bits, and
            it is as near to eager as eager is to itself. "eager" if the stock code runs in its place.
        reason: For "close" and "eager", in words.
        cause: For "eager".
    """

    name: str
    state: Literal["unchecked", "equal", "close", "eager"] = "unchecked"
    reason: str = ""
    cause: Cause | None = None


class GraphBreak(NamedTuple):
    """Where Dynamo ended a graph, and left a step to Python."""

    name: str
    where: str
    reason: str


@dataclass
class Choice:
    """The way that one kind of call takes.

    Attributes:
        name: That of the module's class.
        kind: The dtype and shape of the first such call. Those of about the same size go with it.
        way: "stock", "rewrite", "compiled" or "replay". None while they are being timed.
        gain: How many times as fast as the stock code it was.
        reason: Why a way that might be faster is not taken, if there is one.
    """

    name: str
    kind: str
    way: str | None = None
    gain: float | None = None
    reason: str = ""


@dataclass
class History:
    """Of the graphs of one kind of block. A report holds it, so it holds no compiled code and no tensor."""

    strict: bool = False
    outcomes: list[Outcome] = field(default_factory=list)
    breaks: list[GraphBreak] = field(default_factory=list)

    def give_up(self, outcome: Outcome, cause: Cause, reason: str, error: BaseException | None = None) -> None:
        """It warns once for each reason, or under `strict` raises."""
        if self.strict:
            raise StrictError(f"strict: {outcome.name} would run eagerly, since {reason}") from error
        is_new = all(other.reason != reason for other in self.outcomes)
        outcome.state, outcome.cause, outcome.reason = "eager", cause, reason
        if is_new:
            warnings.warn(f"fusenorm: {outcome.name} runs eagerly, since {reason}", stacklevel=2)


class StrictError(RuntimeError):
    """Something would run eagerly under `strict=True`."""


def summary(error: BaseException) -> str:
    """For a reason."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
