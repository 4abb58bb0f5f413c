"""Running a suite, and the form of its results. docs/benchmarks.md describes it."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from . import models, ops
from .cases import CASES
from .check import environment

FORMAT = 1


def cases_of(suite: str, only: str = "") -> list[Any]:
    cases: Sequence[Any] = CASES if suite == "ops" else models.MODELS
    return [case for case in cases if only.lower() in case.name.lower()]


def measure(suite: str, cases: Sequence[Any]) -> dict[str, Any]:
    results: dict[str, Any] = {"format": FORMAT, "suite": suite, "environment": environment(), "cases": []}
    if suite == "ops":
        results["host_us"] = ops.host_cost()
    for number, case in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {case.name}", file=sys.stderr, flush=True)
        results["cases"].append(ops.measure(case) if suite == "ops" else models.measure(case))
        torch.cuda.empty_cache()
    return results
