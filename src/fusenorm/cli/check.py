"""`fusenorm check`: what is installed, and whether everything has PyTorch's bits on this GPU."""

from __future__ import annotations

import argparse
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from ..bench import survey
from ..bench.case import Maker
from ..bench.environment import environment
from ..dispatch import twin
from ..eager.equality import same_bits
from ..runtime.device import facts
from ..runtime.installation import why_gpu_unused
from ..runtime.trace import trace

HELP = "try each operation, a compiled block and a small VAE against PyTorch, and print a table"
_TOKENS = 512


class _Row(NamedTuple):
    paths: str
    result: str
    reason: str


def add_options(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    """Print the report. Returns 1 if any result differs from PyTorch's."""
    for name, value in environment().items():
        print(f"{name:10} {value}")
    if advice := why_gpu_unused():
        print(f"\n{advice}")
    if not torch.cuda.is_available():
        print('\nWith no GPU there is no self-check: every operation takes the "torch" path.')
        return 0
    return 0 if report(torch.device("cuda", torch.cuda.current_device()), _TOKENS) else 1


def report(device: torch.device, tokens: int) -> bool:
    """Print a row for each part of the survey, and then PyTorch's forms. Returns whether all rows hold."""
    new, rows = Maker(str(device)), list[_Row]()
    operations, models = survey.operations(new, tokens), survey.models(new, tokens)

    def show(name: str, row: _Row) -> None:
        print(f"{name:26} {row.paths:18} {row.result:7} {row.reason}".rstrip(), flush=True)
        rows.append(row)

    print()
    with warnings.catch_warnings(), twin.on_every_gpu():
        warnings.filterwarnings("ignore", "fusenorm")  # the table gives each reason
        with ThreadPoolExecutor(8) as pool:  # most of the time is compiling
            for name, row in zip(operations, pool.map(_row, operations.values()), strict=True):
                show(name, row)
        for name, pair in models.items():
            show(name, _row(pair))
        if not (facts(device).no_kernels or facts(device).unknown_order):
            print("", *(f"{name:10} {form}" for name, form in survey.forms(device).items()), sep="\n")
    return all(row.result in ("equal", "close") for row in rows)


@torch.no_grad()
def _row(pair: survey.Pair) -> _Row:
    try:
        with trace() as calls:
            got = pair.fused()
        want = pair.stock()
    except Exception as error:
        return _Row("", "FAILS", f"{type(error).__name__}: {error}".splitlines()[0])
    counts = Counter(call.path for call in calls)
    paths = ", ".join(path if len(calls) == 1 else f"{count} {path}" for path, count in counts.items())
    holds = same_bits(got, want) if pair.exact else all(map(twin.is_close, got, want))
    result = "DIFFERS" if not holds else "equal" if pair.exact else "close"
    return _Row(paths, result, next((call.reason for call in calls if call.reason), ""))
