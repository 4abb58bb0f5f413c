"""The command line: `fusenorm check`, `verify`, `bench`, `tune` and `export-solution`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import torch

from .. import __version__
from ..bench.check import check
from ..runtime import tuning
from ..runtime.device import facts
from ..runtime.private import interference
from ..solution import solution
from . import bench, common


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("fusenorm", description="Fused transformer glue with eager PyTorch's bits.")
    parser.add_argument("--version", action="version", version=f"fusenorm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="show versions, the device and the self-check's verdicts")
    verify = commands.add_parser("verify", help="run your own checkpoint stock and patched, and compare every bit")
    verify.add_argument(
        "checkpoint", metavar="NAME_OR_FOLDER", help="a diffusers pipeline or model, or a transformers model"
    )
    verify.add_argument("--subfolder", default="", help="load only the model in this folder of the checkpoint")
    verify.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16", help="(default: %(default)s)"
    )
    verify.add_argument("--steps", metavar="N", type=int, default=4, help="denoising steps, or new tokens (default: 4)")
    verify.add_argument("--offload", action="store_true", help="keep a pipeline's idle components on the CPU")
    timing = commands.add_parser("bench", help="time eager, torch.compile and fusenorm in one run")
    bench.add_options(timing)
    tune = commands.add_parser("tune", help="time launch shapes on this GPU, and save those that beat the rules")
    tune.add_argument("--only", metavar="TEXT", help="tune for the benchmark's cases whose name contains TEXT")
    tune.add_argument("--width", metavar="N", type=int, nargs="+", default=[], help="tune the norms at these widths")
    export = commands.add_parser("export-solution", help="write add + RMSNorm as a FlashInfer-Bench Solution")
    export.add_argument("file", nargs="?", default="-", help="the JSON file to write; without one, it is printed")
    export.add_argument("--name", default="fusenorm_add_rmsnorm", help="the Solution's name (default: %(default)s)")
    export.add_argument("--author", default="fusenorm", help="its author (default: %(default)s)")
    export.add_argument("--hardware", nargs="+", default=["NVIDIA_H100"], help="its targets (default: NVIDIA_H100)")
    args = parser.parse_args(argv)
    if args.command == "verify":
        return _verify(verify, args)
    if args.command == "bench":
        return bench.main(timing, args)
    if args.command == "tune":
        return _tune(tune, args.only, args.width)
    if args.command == "export-solution":
        return _export(export, args.file, args.name, args.author, args.hardware)
    return check()


def _verify(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    from ..bench.verify import Unusable, verify

    if args.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        return verify(args.checkpoint, args.subfolder, getattr(torch, args.dtype), args.steps, args.offload)
    except Unusable as error:
        parser.error(str(error))


def _tune(parser: argparse.ArgumentParser, only: str | None, widths: list[int]) -> int:
    from ..bench.tune import tune, width_cases

    if any(width < 1 for width in widths):
        parser.error("--width: a width must be at least 1")
    cases = [case for width in widths for case in width_cases(width)]
    if only is not None or not widths:
        cases += common.cases(parser, ["ops"], [only or ""])["ops"]
    if not common.has_gpu(parser):
        return 1
    device = torch.device("cuda", torch.cuda.current_device())
    if reason := facts(device).no_kernels or interference():
        print(f"{parser.prog}: no kernel can run, because {reason}", file=sys.stderr)
        return 1
    try:
        tune(cases, device)
    except (OSError, tuning.NewerFormat) as error:
        print(
            f"{parser.prog}: cannot write {tuning.path()}: {error}. FUSENORM_CACHE names another folder",
            file=sys.stderr,
        )
        return 1
    return 0


def _export(parser: argparse.ArgumentParser, destination: str, name: str, author: str, hardware: list[str]) -> int:
    for flag, values in (("--name", [name]), ("--author", [author]), ("--hardware", hardware)):
        if not all(map(str.strip, values)):
            parser.error(f"{flag} must not be empty")
    common.check_destination(parser, "file", destination)
    common.write(solution(name, author, hardware), destination)
    return 0
