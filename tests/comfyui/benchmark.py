"""ComfyUI's own models at real width, cut to a few blocks: stock, under its compile wrapper, and through the nodes.

    PYTHONPATH=path/to/ComfyUI python tests/comfyui/benchmark.py --output comfyui.json

Each case compiles in a process of its own, and they are then timed one after another. The exit status is 1 unless, in
every case, the node ran kernels and equalled stock.
"""

import argparse
import copy
import json
import sys
import time
from collections import Counter
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import real_comfy as real
import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper
from torch._dynamo.utils import counters

import fusenorm
from fusenorm.bench import timing, workers
from fusenorm.bench.contenders import each_of
from fusenorm.bench.environment import environment
from fusenorm.bench.models import is_glue
from fusenorm.comfyui import blocks
from fusenorm.comfyui.nodes import CompileModel, CompileVAE

CONTENDERS = ("eager", "fusenorm", "compile")
DEVICE = real.management.get_torch_device()
THREADS = {"vae": {"TORCHINDUCTOR_COMPILE_THREADS": "4"}}  # a whole decoder has many more kernels than a block


class Size(NamedTuple):
    config: dict  # what differs from the tiny one
    latent: tuple
    prompt: dict


SIZES = {
    "wan": Size(  # 1.3B, 832 x 480 with 81 frames
        dict(dim=1536, ffn_dim=8960, num_heads=12, num_layers=4, text_dim=4096),
        (1, 16, 21, 60, 104), dict(tokens=512, text=4096),
    ),
    "flux": Size(  # this and the next two are 1024 x 1024
        dict(
            hidden_size=3072, mlp_ratio=4.0, num_heads=24, depth=5, depth_single_blocks=9, axes_dim=[16, 56, 56],
            vec_in_dim=768, context_in_dim=4096,
        ),
        (1, 16, 128, 128), dict(tokens=512, text=4096, pooled=768),
    ),
    "qwen": Size(
        dict(
            num_layers=12, attention_head_dim=128, num_attention_heads=24, joint_attention_dim=3584,
            axes_dims_rope=(16, 56, 56),
        ),
        (1, 16, 1, 128, 128), dict(tokens=128, text=3584),
    ),
    "vae": Size(dict(width=128, levels=(1, 2, 4, 4), blocks=2), (1, 16, 128, 128), {}),  # Flux's
}  # fmt: skip


class Denoiser:
    """Results are those of two steps of the sampler. The timed pass repeats the sampler's last call of the model."""

    def __init__(self, name, tiny):
        family = real.FAMILIES[name]
        self.size = Size({}, family.latent, {}) if tiny else SIZES[name]
        self.stock = real.model(family._replace(config=family.config | self.size.config), offload=DEVICE)

    def contender(self, name, stock=None):
        """Its result, and its passes by the name of their figure."""
        patcher, calls = (stock or self.stock).clone(), []
        if name == "fusenorm":
            (patcher,) = CompileModel().compile(patcher)
        elif name == "compile":
            keys = [f"diffusion_model.{key}" for key in blocks.of_denoiser(patcher.model.diffusion_model)]
            set_torch_compile_wrapper(patcher, "inductor", keys=keys, dynamic=False)

        def noting(apply_model, call):
            calls.append(partial(apply_model, call["input"], call["timestep"], **call["c"]))
            return calls[-1]()

        patcher.set_model_unet_function_wrapper(noting)
        return real.sample(patcher, self.size.latent, **self.size.prompt), {"ms": calls[-1]}

    def with_lora(self, without):
        tuned, graphs = real.with_lora(self.stock, rank=16), len(blocks.graphs())
        want, _ = self.contender("eager", tuned)
        with fusenorm.trace() as calls:
            got, _ = self.contender("fusenorm", tuned)
        return {
            "differing": differing(got, want),
            "changed_by_the_lora": differing(want, without),
            "new_graphs": len(blocks.graphs()) - graphs,
            "paths": paths(calls),
        }


class Decoder:
    """`VAE.decode` ends with a copy to the host and some work there, unless ComfyUI runs with --gpu-only."""

    def __init__(self, tiny):
        size = Size({}, (1, 16, 4, 6), {}) if tiny else SIZES["vae"]
        with DEVICE:
            self.stock, self.latent = real.image_vae(**size.config), torch.randn(size.latent)

    def contender(self, name):
        vae = CompileVAE().compile(self.stock)[0] if name == "fusenorm" else self.stock
        gpu_only = copy.copy(vae)
        gpu_only.output_device = DEVICE
        passes = {"ms": partial(vae.decode, self.latent), "gpu_only_ms": partial(gpu_only.decode, self.latent)}
        if name == "compile":
            decoder = vae.first_stage_model.decoder
            compiled = mock.patch.object(decoder, "forward", torch.compile(decoder.forward, dynamic=False))
            passes = {figure: compiled(run) for figure, run in passes.items()}
        return passes["ms"](), passes


def differing(got, want):
    if not want.isfinite().all():
        raise RuntimeError("stock's result is not finite, so a comparison would prove nothing")
    return timing.differing_share(got, want)


def paths(calls):
    return dict(Counter(f"{call.op}: {call.reason or call.path}" for call in calls))


@cache
def built(name, tiny):
    torch.manual_seed(0)
    return Decoder(tiny) if name == "vae" else Denoiser(name, tiny)


@cache
@torch.inference_mode()  # as ComfyUI runs every node
def prepared(name, tiny, contenders):
    def first_call(contender):
        started, graphs = time.perf_counter(), counters["stats"]["unique_graphs"]
        result, passes = built(name, tiny).contender(contender)
        traced = counters["stats"]["unique_graphs"] - graphs
        return {"result": result, "first_call_s": time.perf_counter() - started, "traced": traced} | passes

    return each_of(contenders, first_call)


def prepare(name, tiny, contenders):
    """The passes stay in the worker."""
    seconds = prepared(name, tiny, contenders)["first_call_s"]
    print(f"{name}, first calls:", ", ".join(f"{own} {s:.0f} s" for own, s in seconds.items()), flush=True)


@torch.inference_mode()
def measure(name, tiny):
    case, found = built(name, tiny), dict(prepared(name, tiny, CONTENDERS))
    results, passes = found.pop("result"), found["ms"]
    want = results["eager"]
    results["eager"], _ = case.contender("eager")  # it differs if stock does not repeat itself
    found["differing"] = {contender: differing(got, want) for contender, got in results.items()}
    with fusenorm.trace() as calls:
        passes["fusenorm"]()
    found["paths"] = paths(calls)
    for figure in [figure for figure in found if figure.endswith("ms")]:
        found[figure] = timing.passes_ms(found[figure]) if DEVICE.type == "cuda" else once_ms(found[figure])
        print(f"{name}, {figure}:", ", ".join(f"{own} {ms:.2f}" for own, ms in found[figure].items()), flush=True)
    if DEVICE.type == "cuda":  # after the timing, since the profiler slows later launches
        found["glue_kernels"] = {contender: glue_kernels(run) for contender, run in passes.items()}
    if isinstance(case, Denoiser):
        found["lora"] = case.with_lora(want)
    found["graphs"] = [vars(graph) for graph in blocks.graphs()]
    return {"case": name, "exact": is_exact(found)} | found


def glue_kernels(run):
    """The milliseconds of each kernel that is no matrix product, convolution or attention, and of the rest together."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    times = Counter()
    for event in profiler.key_averages():
        times[event.key[:120] if is_glue(event.key) else "not glue"] += event.self_device_time_total / 1e3
    return {kernel: round(ms, 3) for kernel, ms in times.most_common() if ms}


def once_ms(runs):
    times = {}
    for name, run in runs.items():
        started = time.perf_counter()
        run()
        times[name] = (time.perf_counter() - started) * 1e3
    return times


def is_exact(found):
    lora = found.get("lora")
    return (
        found["differing"]["fusenorm"] == 0
        and {graph["state"] for graph in found["graphs"]} == {"equal"}
        and ran_kernels(found["paths"])
        and (not lora or lora["differing"] == lora["new_graphs"] == 0 < lora["changed_by_the_lora"])
        and (not lora or ran_kernels(lora["paths"]))
    )


def ran_kernels(taken):
    """An eager block would equal stock too. A convolution may keep eager's layout, and a CPU has only graphs."""
    norms = DEVICE.type != "cuda" or "chain: kernel" in taken or "group_norm: kernel" in taken
    others = all(path.endswith(": kernel") or path.startswith("convolution:") for path in taken)
    return "graph: kernel" in taken and norms and others


def warm(names, tiny):
    """In workers, as the timing is: Inductor's cache keys differ in a main process."""
    pairs = [(name, contender) for name in names for contender in CONTENDERS[1:]]
    pool = [workers.Worker(THREADS.get(name, {})) for name, _ in pairs]
    jobs = [
        workers.Job(f"{name} ({contender})", partial(prepare, name, tiny, ("eager", contender)), worker=worker)
        for (name, contender), worker in zip(pairs, pool, strict=True)
    ]
    try:
        workers.side_by_side(jobs, pool, memory=0)
    finally:
        workers.close_all(pool)


def compare(names, tiny, output):
    results = {"environment": environment(), "tiny": tiny, "cases": [], "failures": {}}
    pool = {name: workers.Worker({}) for name in names}
    try:
        for name, worker in pool.items():
            worker.submit(partial(prepare, name, tiny, CONTENDERS))
        for name, worker in pool.items():
            try:
                worker.result()
            except workers.Failed as error:
                results["failures"][name] = str(error)
        for name, worker in pool.items():
            try:
                if name not in results["failures"]:
                    results["cases"].append(found := worker(partial(measure, name, tiny)))
                    print({key: value for key, value in found.items() if key != "glue_kernels"}, flush=True)
            except workers.Failed as error:
                results["failures"][name] = str(error)
            if output:
                output.write_text(json.dumps(results, indent=1))
    finally:
        workers.close_all(list(pool.values()))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--output", type=Path, help="a JSON file, written after each case")
    parser.add_argument("--tiny", action="store_true", help="the tests' sizes, which need no GPU")
    parser.add_argument("--warm", action="store_true", help="only fill the compilers' caches, two processes a case")
    options = parser.parse_args()
    if DEVICE.type != "cuda" and not options.tiny:
        parser.error("without a CUDA GPU, use --tiny")
    if options.warm:
        warm(options.cases, options.tiny)
        return 0
    results = compare(options.cases, options.tiny, options.output)
    return int(bool(results["failures"]) or not all(case["exact"] for case in results["cases"]))


if __name__ == "__main__":
    sys.exit(main())
