"""The suites of `fusenorm bench`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from . import models, ops, sweep, training, vae
from .cases import CASES
from .example import Example
from .reduction_cases import REDUCTION_CASES


class Suite(NamedTuple):
    cases: Sequence[Any]
    warm_ups: Callable[[Any], dict[str, float]]  # the contenders that compile, and about how many bytes each takes
    warm: Callable[[Any, str, str], None]  # takes a case, a contender and the device
    measure: Callable[[Any, str], dict[str, Any]]

    def named(self, name: str) -> Any:
        return next(case for case in self.cases if case.name == name)


# In the order of their claim on the GPU. Whole models come first, so that a run that is cut short has those.
# `models` and `training` trace for long, and each is followed by a suite that hardly does, and uses the GPU meanwhile.
SUITES = {
    "models": Suite(models.CASES, models.warm_ups, models.warm, models.measure),
    "vae": Suite(vae.CASES, vae.warm_ups, vae.warm, vae.measure),
    "training": Suite(training.CASES, training.warm_ups, training.warm, training.measure),
    "ops": Suite([*CASES, *REDUCTION_CASES], ops.warm_ups, ops.warm, ops.measure),
    "sweep": Suite(sweep.CASES, sweep.warm_ups, ops.warm, sweep.measure),
}


def matching(cases: Sequence[Any], texts: Sequence[str]) -> list[Any]:
    """The cases whose name contains any of the texts."""
    return [case for case in cases if any(text.lower() in case.name.lower() for text in texts)]


def packages_for(chosen: Mapping[str, Sequence[Any]]) -> list[str]:
    """What these cases of each suite need beyond PyTorch."""
    examples = [(suite, case) for suite, cases in chosen.items() for case in cases if isinstance(case, Example)]
    libraries = {example.cls.partition(".")[0] for _, example in examples}
    return sorted(libraries | {"peft" for suite, _ in examples if suite == "training"})
