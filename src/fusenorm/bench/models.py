"""`fusenorm bench models`: stock, `compile_repeated_blocks()` and patched models of real width, in one run."""

from __future__ import annotations

import contextlib
import gc
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from ..runtime import waiting
from ..runtime.trace import Call
from .any_zoo import ANY_MODEL, HOST_BOUND
from .contenders import OWN, as_contender, each_of
from .example import Example
from .field import FIELD, WHOLE, InTheField
from .timing import FEWEST_ROUNDS, Work, differing_share, passes_ms, peak_bytes
from .zoo import DIFFUSION, LANGUAGE

E = TypeVar("E", bound=Example)
_ALSO_COMPILED = ("Z-Image,", "HunyuanVideo 1.5,")
CASES = [
    *HOST_BOUND,
    *(replace(example, exact="exact") if example.name.startswith(_ALSO_COMPILED) else example for example in DIFFUSION),
    *ANY_MODEL,
    *LANGUAGE,
    *FIELD,
    *WHOLE,
]
_NOT_GLUE = re.compile(
    r"gemm|gemv|nvjet|cutlass|xmma|splitk|fmha|flash|sdpa|attention|fprop|conv(?!ert)|winograd|fft\dd|(im|vol)2col",
    re.IGNORECASE,
)
# Inductor's kernels, fusenorm's but for its convolution, and cuDNN's changes of layout, whatever their names hold.
_GLUE = re.compile(r"^triton_|^(?!convolution)[a-z_]+_kernel$|nchwToNhwc|nhwcToNchw|tensorTransform|nhwcAddPadding")
_DEPTHS = ("num_layers", "num_single_layers", "num_hidden_layers", "n_layers")
_TOKEN_BYTES = 120e3  # about what the widest examples' activations take


def names_for(example: Example) -> list[str]:
    """A language model's blocks are not compiled: its cache changes shape on every step."""
    has_peer = example.compiled and (example.is_diffusers or isinstance(example, InTheField))
    own = [name for name in OWN if has_peer or name != "compile"]
    return [*own, example.exact] if example.exact else own


def warm_ups(example: Example) -> dict[str, float]:
    return {name: footprint(example) for name in names_for(example)[1:]}


def warm(example: Example, name: str, device: str) -> None:
    is_whole = name == "compile" and isinstance(example, InTheField)  # its graph may hold every block
    rehearse(prepare(example if is_whole else shortened(example), name, device))
    release()


def measure(example: Example, device: str) -> dict[str, Any]:
    measured = compare(example, partial(prepare, example, device=device))
    release()
    return measured | {"first_call_s": {}}


def compare(example: Example, ready: Callable[[str], Work], fewest_rounds: int = FEWEST_ROUNDS) -> dict[str, Any]:
    """Each contender's figures. `ready` gives a contender's pass.

    The first passes compile and check, so the peak and the paths are those of a later one. All are compared with
    eager's first, and so eager itself differs if it does not repeat its results.
    """
    runs: dict[str, Work] = {}
    want: list[Tensor] = []
    calls: list[Call] = []

    def first_passes(name: str) -> dict[str, float]:
        run = ready(name)
        outputs = [run()]
        if name == "eager":
            want.extend(outputs[0])
        if isinstance(example, InTheField) and name == "compile":  # it records its CUDA graphs on its second pass
            outputs += [run(), run()]
        peak, own = waiting.settled(lambda: peak_bytes(lambda: outputs.append(run())))
        calls.extend(own)
        runs[name] = run
        return {"differing": max(differing_share(got, want) for got in outputs), "peak_mb": peak / 1e6}

    measured = each_of(names_for(example), first_passes)
    measured["ms"] = passes_ms(runs, fewest_rounds)
    measured["glue_ms"] = {name: glue_ms(run) for name, run in runs.items()}
    unload_profiler()
    return {
        "case": example.name,
        "path": "+".join(sorted({call.path for call in calls})),
        "reasons": dict(Counter(f"{call.op}: {call.reason}" for call in calls if call.reason).most_common(4)),
        "output_mb": sum(t.nbytes for t in want) / 1e6,
    } | measured


def prepare(example: Example, name: str, device: str) -> Work:
    model = as_contender(example, example.build(example.dtype, device), name)
    return partial(example.run, model, example.inputs(example.dtype, device))


def shortened(example: E) -> E:
    """Two blocks of a kind need the same kernels as any greater number."""
    depths = {key: min(example.config[key], 2) for key in _DEPTHS if key in example.config}
    return replace(example, config=example.config | depths, new_tokens=min(example.new_tokens, 3))


@cache
def footprint(example: Example) -> float:
    """About how many bytes the shortened model takes. It is built in fp32."""
    sizes = example.sizes
    tokens = sizes.batch * (sizes.text + sizes.tokens * example.is_diffusers)
    weights = sum(parameter.nbytes for parameter in shortened(example).unprepared("meta").parameters())
    return float(max(weights, weights / 2 + tokens * _TOKEN_BYTES))


def rehearse(run: Work) -> None:
    torch.cuda.empty_cache()  # other processes can use what the fp32 weights took
    waiting.settled(run)


def release() -> None:
    """Free the models that are no longer used. A compiled or patched module refers to itself."""
    torch.compiler.reset()
    gc.collect()


def glue_ms(run: Work) -> float:
    """GPU time outside matrix products, convolutions and attention."""
    for _ in range(2):  # the first pass may be one that is checked against eager
        stalls = waiting.thread.stalls
        with _profiling(unloads=False) as profiler:
            run()
            torch.cuda.synchronize()
        if waiting.thread.stalls == stalls:
            break
    recorded: Any = profiler.profiler  # `key_averages` would take seconds over the launches of a `generate`
    kernels = [event for event in recorded.kineto_results.events() if event.device_type().name == "CUDA"]
    return float(sum(event.duration_ns() for event in kernels if is_glue(event.name()))) / 1e6


def unload_profiler() -> None:
    """Or it would slow every later launch. The session that unloads it loses its events, so it is one of its own."""
    with _profiling(unloads=True):
        torch.cuda.synchronize()


@contextlib.contextmanager
def _profiling(unloads: bool) -> Iterator[profile]:
    with (
        mock.patch.dict(os.environ, TEARDOWN_CUPTI=str(int(unloads))),
        profile(activities=[ProfilerActivity.CUDA]) as p,
    ):
        yield p


@cache
def is_glue(kernel: str) -> bool:
    return bool(_GLUE.search(kernel)) or not _NOT_GLUE.search(kernel)
