"""ComfyUI's own models at real width, cut to a few blocks, and whole VAEs: stock, and through the nodes.

    PYTHONPATH=path/to/ComfyUI python tests/comfyui/benchmark.py --output comfyui.json

Each case has a process. Side by side, they run as for users until their blocks are fused, and every result is
compared with stock's. Then they are timed one after another. The exit status is 1 unless the nodes ran no block stock,
and equalled stock, in every case.
"""

import as_the_server

# isort: split
import argparse
import copy
import json
import logging
import operator
import statistics
import sys
import time
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import real_comfy as real
import torch
from comfy.quant_ops import ck
from real_comfy import DEVICE

import fusenorm
from fusenorm.bench import timing, workers
from fusenorm.bench.environment import environment
from fusenorm.comfyui import blocks, status
from fusenorm.comfyui.nodes import CompileModel, CompileVAE
from fusenorm.ops.convolution import plan as convolutions
from fusenorm.runtime import waiting
from fusenorm.runtime import workers as compilers

MOST_RUNS = 40
FEWEST_PAIRS, MOST_S, STEADY = 4, 8, 0.003  # the last is a speed-up's standard error, as a share of it
FLUX = dict(hidden_size=3072, num_heads=24, depth=2, depth_single_blocks=4)

# What differs from the tiny configuration, the latent, and a prompt's length and width. Pictures are 1024 x 1024.
MODELS = {
    "wan": (  # 1.3B, 832 x 480 with 81 frames
        dict(dim=1536, ffn_dim=8960, num_heads=12, num_layers=4, text_dim=4096), (1, 16, 21, 60, 104), 512, 4096,
    ),
    "flux": (FLUX | dict(vec_in_dim=768, context_in_dim=4096), (1, 16, 128, 128), 512, 4096),
    "flux2": (FLUX | dict(context_in_dim=7680), (1, 128, 64, 64), 512, 7680),  # klein 4B
    "qwen": (
        dict(
            num_layers=4, attention_head_dim=128, num_attention_heads=24, joint_attention_dim=3584,
            axes_dims_rope=(16, 56, 56),
        ),
        (1, 16, 1, 128, 128), 128, 3584,
    ),
    "z_image": (dict(dim=3840, n_layers=4, n_heads=30, n_kv_heads=30, cap_feat_dim=2560), (1, 16, 128, 128), 128, 2560),
    "ltx2": (  # 768 x 512 with 121 frames
        dict(
            num_layers=3, num_attention_heads=32, attention_head_dim=128, cross_attention_dim=4096,
            audio_num_attention_heads=32, audio_attention_head_dim=64, audio_cross_attention_dim=2048,
            caption_channels=3840,
        ),
        ((1, 128, 16, 16, 24), (1, 8, 126, 16)), 1024, 7680,
    ),
    "minimax": (
        dict(
            hidden_size=5376, num_attention_heads=56, ffn_hidden_size=14336, text_dim=5120,
            time_embed_hidden_size=5376, time_embed_dim=2688,
        ),
        ((1, 24, 17, 30, 52), (1, 32, 2, 100)), 128, 5120,
    ),
}  # fmt: skip
WAN = dict(levels=(1, 2, 4, 4), blocks=2, temporal=(False, True, True))
# The published size, and the latent. The videos are 832 x 480 with 17 frames, but for the last two.
VAES = {
    "flux_vae": ("image", dict(width=128, levels=(1, 2, 4, 4), blocks=2), (1, 16, 128, 128)),
    "wan_2_1_vae": ("wan_2_1", WAN | dict(width=96), (1, 16, 5, 60, 104)),
    "wan_2_2_vae": ("wan_2_2", WAN | dict(width=256), (1, 48, 5, 30, 52)),
    "ltx2_vae": ("ltx2", dict(width=128, levels=4, blocks=5), (1, 128, 7, 16, 24)),  # 768 x 512 with 49 frames
    "hunyuan_vae": ("hunyuan", dict(width=128, levels=(1, 2, 4, 4), blocks=2), (1, 16, 2, 32, 56)),  # 448 x 256 with 5
}


def milliseconds(run):
    synchronise = torch.get_device_module(DEVICE).synchronize
    synchronise()
    began, result = time.perf_counter(), run()
    synchronise()
    return (time.perf_counter() - began) * 1e3, result


def peak_mb(run):
    """Of PyTorch's tensors, which dynamic VRAM's weights are not among."""
    if DEVICE.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() >> 20


class Sampling:
    """A run is four steps of the sampler. Its times are those of the model's calls, but for the first, which loads."""

    def __init__(self, patcher, family, tokens):
        self.stock, self.fused = patcher, CompileModel().compile(patcher)[0]
        self.sample = partial(real.sample, family=family, tokens=tokens, steps=4)

    def run(self, patcher):
        def timed(apply_model, call):
            ms, result = milliseconds(partial(apply_model, call["input"], call["timestep"], **call["c"]))
            times.append(ms)
            return result

        times = []
        patcher.set_model_unet_function_wrapper(timed)
        result = self.sample(patcher)
        as_the_server.after_a_node()
        return result, times[1:]


class Decoding:
    """`VAE.decode` ends with a copy to the host and some work there, unless ComfyUI runs with --gpu-only."""

    def __init__(self, vae, latent):
        self.stock, self.fused, self.latent = vae, CompileVAE().compile(vae)[0], latent

    def run(self, vae):
        ms, result = milliseconds(partial(vae.decode, self.latent))
        as_the_server.after_a_node()
        return result, [ms]


def variants_of(name, options):
    if name in VAES:
        kind, size, shape = VAES[name]
        build, tiny_shape = real.VAES[kind]
        vae, latent = build(**{} if options.tiny else size), torch.randn(tiny_shape if options.tiny else shape)
        gpu_only = copy.copy(vae)
        gpu_only.output_device = DEVICE
        return {"to the host": Decoding(vae, latent), "left on the GPU": Decoding(gpu_only, latent)}
    family, (config, latent, tokens, text), found = real.FAMILIES[name], MODELS[name], {}
    if not options.tiny:
        family = real.Family(family.kind, family.config | config, latent, text)
    state, tokens = real.checkpoint(family), 5 if options.tiny else tokens
    for weights in filter(partial(real.can_run, name), options.weights):
        found[weights] = Sampling(patcher := real.model(family, weights, state), family, tokens)
        found[f"{weights} + LoRA"] = Sampling(real.with_lora(patcher, rank=16), family, tokens)
    return found


def stock_result(variant):
    """A model's first run differs from its later ones."""
    _, want = [variant.run(variant.stock)[0] for _ in range(2)]
    if not want.isfinite().all():
        raise RuntimeError("stock's result is not finite, so a comparison would prove nothing")
    return want


def until_settled(variant, want):
    """Run through the node until a run leaves nothing undone, or ends as the one before it did with nothing to come."""
    differing, longest, before = 0.0, 0.0, None
    for runs in range(1, MOST_RUNS + 1):  # noqa: B007
        stalls = waiting.thread.stalls
        with fusenorm.trace() as calls, waiting.noted() as notes:
            got, times = variant.run(variant.fused)
        differing, longest = max(differing, timing.differing_share(got, want)), max(longest, *times)
        paths = dict(Counter(f"{call.op}: {call.reason if call.path == 'torch' else call.path}" for call in calls))
        is_still = paths == before and stalls == waiting.thread.stalls and not notes[0] & ~waiting.AGAIN
        if not notes[0] or is_still:
            break
        before = paths
        compilers.wait()
    return {"differing": differing, "paths": paths, "runs": runs, "longest_call_ms": round(longest)}


def is_fused(paths):
    """A block that ran stock would equal stock too. A convolution may keep eager's layout."""
    own = [path for path in paths if not path.startswith("convolution:")]
    return bool(own) and all(path.endswith((": kernel", ": split")) for path in own)


def in_pairs(variant):
    """Each way goes first in every other pair. Pairs go on until the speed-up is steady, or for a few seconds."""
    times, began = {"stock": [], "fused": []}, time.perf_counter()
    while True:
        for way in (*times, *reversed(times)):
            times[way].append(statistics.median(variant.run(getattr(variant, way))[1]))
        ratios = list(map(operator.truediv, *times.values()))
        low, speed_up, high = statistics.quantiles(ratios, method="inclusive")
        error = (high - low) / len(ratios) ** 0.5  # about a median's standard error
        if len(ratios) >= FEWEST_PAIRS and (error < STEADY * speed_up or time.perf_counter() - began > MOST_S):
            medians = {f"{way}_ms": statistics.median(own) for way, own in times.items()}
            return medians | {"speed_up": speed_up, "error": error, "pairs": len(ratios)}


_variants = {}  # of this process's case


@torch.inference_mode()  # as ComfyUI runs every node
def compare(name, options):
    """Other processes use the GPU meanwhile, so nothing is timed, and no block keeps its stock code."""
    began, found = time.perf_counter(), {}
    logging.disable(logging.INFO)
    torch.manual_seed(0)
    dynamic = "turned off" if options.no_dynamic_vram else as_the_server.start_dynamic_vram(DEVICE)
    waiting.thread.insists = options.wait
    _variants.update(variants_of(name, options))
    with mock.patch("fusenorm.sites.timing.can_time", return_value=False), warnings.catch_warnings(record=True) as seen:
        for label, variant in _variants.items():
            found[label] = until_settled(variant, want := stock_result(variant))
            found[label]["stock_differing"] = timing.differing_share(variant.run(variant.stock)[0], want)
            print(f"{name}, {label}, after {time.perf_counter() - began:.0f} s: {found[label]}", flush=True)
    real.management.unload_all_models()
    real.management.soft_empty_cache()
    has_kernels = name in MODELS or DEVICE.type == "cuda"  # on a CPU, a VAE's work is not deferred
    return {
        "case": name,
        "exact": all(each["differing"] == 0 and is_fused(each["paths"]) == has_kernels for each in found.values()),
        "dynamic_vram": dynamic,
        "graphs": [f"{graph.name}: {graph.reason or graph.state}" for graph in blocks.graphs()],
        "breaks": sorted({" ".join(each) for history in blocks.histories() for each in history.breaks}),
        "warnings": sorted({str(each.message) for each in seen if "fusenorm" in str(each.message)}),
        "variants": found,
    }


@torch.inference_mode()
def measure(name):
    """The node chooses its ways anew for each variant, as it would for a user who has only that."""
    found = {}
    convolutions._choices.clear()  # they were timed while other processes used the GPU
    for label, variant in _variants.items():
        for kind in blocks._kinds.values():
            kind.group.trials.clear()
        blocks._models.clear()  # a site keeps its latest choice
        want = stock_result(variant)
        with mock.patch.object(status.Display, "show") as show:
            differing = until_settled(variant, want)["differing"]
        peaks = {way: peak_mb(partial(variant.run, getattr(variant, way))) for way in ("stock", "fused")}
        says = show.call_args.args[1].splitlines()
        found[label] = own = in_pairs(variant) | {"timed_differing": differing, "node_says": says, "peak_mb": peaks}
        speed = "{stock_ms:.1f} | {speed_up:.3f}x +- {error:.3f} in {pairs} pairs".format_map(own)
        print(f"| {name}, {label} | {speed} | {differing:g} differ | {peaks} MB | {says}", flush=True)
    real.management.unload_all_models()
    real.management.soft_empty_cache()
    return found


def run(options):
    results = {"environment": environment(), "comfy_kitchen": ck.list_backends(), "cases": [], "failures": {}}

    def saved(name, step):
        try:
            step()
        except workers.Failed as error:
            results["failures"][name] = str(error)
            print(f"{name} failed: {error}", flush=True)
        if options.output:
            options.output.write_text(json.dumps(results, indent=1, default=str))

    def compared(name):
        results["cases"].append(case := pool[name].result())
        print({key: value for key, value in case.items() if key != "variants"}, flush=True)

    def timed(case):
        for label, figures in pool[case["case"]](partial(measure, case["case"])).items():
            case["variants"][label] |= figures
            case["exact"] &= figures["timed_differing"] == 0

    pool = {name: workers.Worker({}) for name in options.cases}
    try:
        for name, worker in pool.items():
            worker.submit(partial(compare, name, options))
        for name in pool:
            saved(name, partial(compared, name))
        for case in () if options.warm else results["cases"]:
            saved(case["case"], partial(timed, case))
    finally:
        workers.close_all(list(pool.values()))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=[*MODELS, *VAES], default=[*MODELS, *VAES])
    parser.add_argument("--weights", nargs="+", choices=real.WEIGHTS, default=["bf16", "fp8_scaled", "int8"])
    parser.add_argument("--output", type=Path, help="a JSON file, written after each case")
    parser.add_argument("--tiny", action="store_true", help="the tests' sizes, which need no GPU")
    parser.add_argument("--warm", action="store_true", help="compile and compare, and time nothing")
    parser.add_argument("--wait", action="store_true", help="compile in each case's own process, and not in workers")
    parser.add_argument("--no-dynamic-vram", action="store_true", help="as ComfyUI's --disable-dynamic-vram")
    options = parser.parse_args()
    if DEVICE.type != "cuda" and not options.tiny:
        parser.error("without a CUDA GPU, use --tiny")
    results = run(options)
    return int(bool(results["failures"]) or not all(case["exact"] for case in results["cases"]))


if __name__ == "__main__":
    sys.exit(main())
