"""Running suites: warm the compilers' caches in many processes, then time one case at a time."""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import pkgutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..runtime import tuning
from . import ops, peers, turns
from .environment import environment
from .example import Example
from .feature_cases import group_norm_parts
from .first_call import FirstCalls
from .results import FORMAT, Results
from .runs import Run
from .suites import SUITES, packages_for
from .timing import Work
from .warming import Job, side_by_side
from .workers import Failed, Worker, close_all

_CONTEXT_BYTES = 0.8e9  # what a process takes on the GPU before its first tensor
_PROCESS_BYTES = 4e9  # and in the host's memory


def cache_folder() -> Path:
    return tuning.path().parent / "bench"


def run(chosen: Mapping[str, Sequence[Any]], first_calls: Sequence[Example], device: str) -> Iterator[Results]:
    """Yields a suite's results whenever they have grown. `first_calls` are the models whose first pass is timed."""
    started = time.perf_counter()

    def say(text: str) -> None:
        print(f"{time.perf_counter() - started:4.0f} s  {text}", file=sys.stderr, flush=True)

    inductor = cache_folder() / "inductor"
    variables = {
        "TORCHINDUCTOR_CACHE_DIR": str(inductor),
        "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR") or str(cache_folder() / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    total = torch.cuda.get_device_properties(device).total_memory
    count = _capacity(2 * sum(map(len, chosen.values())), total)
    with contextlib.ExitStack() as stack:
        # Each suite is timed in processes of its own, so that its figures do not depend on the others.
        models = {suite: sum(isinstance(case, Example) for case in cases) for suite, cases in chosen.items()}
        timers = {
            suite: [Worker(variables) for _ in range(turns.most(models[suite], count, total))] for suite in chosen
        }
        pool = [Worker(variables | {"OMP_NUM_THREADS": "1"}) for _ in range(count)]
        stack.callback(close_all, workers := [*itertools.chain(*timers.values()), *pool])
        memory = 0.9 * total - len(workers) * _CONTEXT_BYTES  # for the tensors of those that compile
        first = stack.enter_context(contextlib.closing(FirstCalls(first_calls, device, memory)))
        say(f"Compiling in {count} processes")
        classes = {case.cls for cases in chosen.values() for case in cases if isinstance(case, Example)}
        for worker in workers:
            worker.submit(partial(_import, [*packages_for(chosen), *classes]))
        efforts = {suite: {case.name: _effort(case) for case in cases} for suite, cases in chosen.items()}
        jobs = [*_jobs(chosen, efforts, device), *first.jobs()]  # which needs the same imports here
        for worker in workers:
            with contextlib.suppress(Failed):  # the cases that need the import will say so
                worker.result()
        side_by_side(jobs, pool, memory)
        close_all(pool)
        # Inductor chose these launch shapes on a busy GPU. Without the files, it chooses again.
        for choice in inductor.rglob("*.best_config"):
            choice.unlink()

        reports = {suite: _begun(suite, cases, timers[suite][0], device) for suite, cases in chosen.items()}
        teams = [turns.Team(timers[suite], _measures(suite, chosen[suite], efforts[suite], device)) for suite in chosen]
        ended: dict[str, dict[str, Any]] = {suite: {} for suite in chosen}
        for index, name, outcome in turns.in_turns(teams, total):
            suite = list(chosen)[index]
            cases, results, own = chosen[suite], reports[suite], ended[suite]
            own[name] = outcome
            say(f"{suite} [{len(own)}/{len(cases)}] {name}")
            if isinstance(outcome, Failed):
                results["failures"][name] = str(outcome)
            results["cases"] = [own[case.name] for case in cases if isinstance(own.get(case.name), dict)]
            if len(own) == len(cases):
                close_all(timers[suite])
            yield results
        for case in first_calls:
            say(f"models, first call: {case.name}")
            with _noting_failure(results := reports["models"], f"{case.name}, first call"):
                figures = first.measure(case)
                results["cases"] = [own | figures if own["case"] == case.name else own for own in results["cases"]]
            yield results
        say("Done")


def _begun(suite: str, cases: Sequence[Any], timer: Worker, device: str) -> Results:
    """A suite's results before its first case, with the figures that belong to none."""
    results: Results = {
        "format": FORMAT,
        "suite": suite,
        "environment": timer(_environment),
        "cases": [],
        "failures": {},
    }
    if suite == "ops":
        with _noting_failure(results, "Host time"):
            results["host_us"] = timer(partial(ops.host_cost, device))
        if any(case.op == "group_norm" for case in cases):
            with _noting_failure(results, "GroupNorm's parts"):
                results["group_norm_us"] = timer(partial(group_norm_parts, device))
    return results


def _capacity(wanted: int, total: float) -> int:
    """How many processes may compile at once, on a GPU of `total` bytes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 4 * _PROCESS_BYTES
    return max(1, int(min(wanted, cores, host / _PROCESS_BYTES, total / 4 / _CONTEXT_BYTES)))


def _effort(case: Any) -> int:
    """About how long a case takes to compile, in modules. A backward takes twice as long as its forward."""
    if isinstance(case, Example):
        with contextlib.suppress(Exception):  # measuring the case will report it
            return len(list(case.unprepared("meta").modules())) * (3 if isinstance(case, Run) else 1)
    return 0


def _jobs(chosen: Mapping[str, Sequence[Any]], efforts: Mapping[str, Mapping[str, int]], device: str) -> list[Job]:
    """The longest compiles come first, so that none is left to run alone at the end."""
    ranked = []
    for suite in chosen:
        for case in chosen[suite]:
            with contextlib.suppress(Exception):  # measuring the case will report it
                for name, memory in SUITES[suite].warm_ups(case).items():
                    job = Job(f"{case.name} ({name})", partial(_warm, suite, _packed(case), name, device), memory)
                    effort = efforts[suite][case.name]
                    ranked.append(((not effort, name == "fusenorm", -effort), job))
    return [job for _, job in sorted(ranked, key=lambda pair: pair[0])]


def _measures(suite: str, cases: Sequence[Any], efforts: Mapping[str, int], device: str) -> dict[str, Work]:
    """The longest compiles begin first, so that there are other cases to time meanwhile."""
    queue = sorted(cases, key=lambda case: -efforts[case.name])
    return {case.name: partial(_measure, suite, _packed(case), device) for case in queue}


@contextlib.contextmanager
def _noting_failure(results: Results, name: str) -> Iterator[None]:
    try:
        yield
    except Failed as error:
        results["failures"][name] = str(error)


def _packed(case: Any) -> Example | str:
    """The case as it travels to a worker. An operation's holds closures, so it goes by name."""
    return case if isinstance(case, Example) else str(case.name)


# What follows runs in the workers.


def _unpacked(suite: str, case: Example | str) -> Any:
    return SUITES[suite].named(case) if isinstance(case, str) else case


def _import(names: Sequence[str]) -> None:
    for name in ("torch._inductor.compile_fx", *names):
        pkgutil.resolve_name(name)
    peers.versions()
    gc.freeze()  # or each collection would walk through all of that


def _environment() -> dict[str, str]:
    return environment() | peers.versions()


def _warm(suite: str, case: Example | str, name: str, device: str) -> None:
    gc.set_threshold(*gc.get_threshold()[:2], 1000)  # full collections would take a fifteenth of a trace's time
    SUITES[suite].warm(_unpacked(suite, case), name, device)


def _measure(suite: str, case: Example | str, device: str) -> dict[str, Any]:
    return SUITES[suite].measure(_unpacked(suite, case), device)
