"""`fusenorm bench models`: stock, `compile_repeated_blocks()` and patched models of real width, in one run."""

from __future__ import annotations

import multiprocessing
import os
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from ..patching import patch
from ..runtime.trace import trace
from .example import Example
from .timing import Work, differing, event_ms
from .zoo import DIFFUSION, LANGUAGE

MODELS = [*DIFFUSION, *LANGUAGE]
CONTENDERS = ("eager", "compile", "fusenorm")
_NOT_GLUE = re.compile(r"gemm|gemv|nvjet|cutlass|xmma|splitk|fmha|flash|sdpa|attention|convol", re.IGNORECASE)


def measure(example: Example, rounds: int = 9) -> dict[str, Any]:
    """A language model is not compiled: its cache changes shape on every step."""
    torch.compiler.reset()
    contenders = [name for name in CONTENDERS if example.is_diffusers or name != "compile"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:
        # Each contender's first pass is timed in a process of its own, whose compiler caches are empty.
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in contenders[:0:-1]}
        starting = [worker.submit(_start, example, f"{folder}/{name}") for name, worker in workers.items()]
        runs = {name: _prepare(example, name) for name in contenders}
        want = runs["eager"]()
        differ = {name: differing(run(), want) for name, run in runs.items()}
        for started in starting:
            started.result()
        first_call = {name: worker.submit(_first_call_s, example, name).result() for name, worker in workers.items()}
    with trace() as calls:
        runs["fusenorm"]()
    # A GPU's clock follows its load. So each timed pass follows one of its own kind, and the contenders take turns.
    times: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(rounds):
        for name in contenders[turn % len(runs) :] + contenders[: turn % len(runs)]:
            runs[name]()
            times[name].append(event_ms(runs[name]))
    return {
        "case": example.name,
        "path": "+".join(sorted({call.path for call in calls})),
        "ms": {name: statistics.median(own) for name, own in times.items()},
        "glue_ms": {name: _glue_ms(run) for name, run in runs.items()},
        "peak_mb": {name: _peak_mb(run) for name, run in runs.items()},
        "first_call_s": first_call,
        "differing": differ,
    }


def _start(example: Example, caches: str) -> None:
    os.environ.update(TRITON_CACHE_DIR=f"{caches}/triton", TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor")
    _prepare(example, "eager")()  # importing, and starting cuBLAS and cuDNN, is no contender's cost
    torch.cuda.synchronize()


def _first_call_s(example: Example, contender: str) -> float:
    run = _prepare(example, contender)
    torch.cuda.synchronize()
    started = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def _prepare(example: Example, contender: str) -> Work:
    model = example.build(torch.bfloat16, "cuda")
    if contender == "compile":
        model.compile_repeated_blocks(dynamic=False)
    elif contender == "fusenorm":
        patch(model, strict=True)
    return partial(example.run, model, example.inputs(torch.bfloat16, "cuda"))


def _glue_ms(run: Work) -> float:
    """GPU time outside matrix products, convolutions and attention."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        run()
        torch.cuda.synchronize()
    kernels = [e for e in profiler.key_averages() if e.key.startswith("triton_") or not _NOT_GLUE.search(e.key)]
    return float(sum(kernel.self_device_time_total for kernel in kernels)) / 1e3


def _peak_mb(run: Work) -> float:
    """The most memory that a pass takes beyond weights and inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 1e6
