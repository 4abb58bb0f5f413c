"""The command line: `fusenorm check`, `verify`, `bench`, `tune` and `export-solution`."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from . import __version__
from .bench.check import check
from .runtime import tuning
from .runtime.device import facts
from .runtime.private import interference
from .solution import solution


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
    bench = commands.add_parser("bench", help="time eager, torch.compile and fusenorm in one run")
    bench.add_argument(
        "suite",
        nargs="+",
        choices=["ops", "sweep", "training", "models", "all"],
        help="single operations; many widths and row counts; backward and LoRA steps; a few blocks of real models",
    )
    bench.add_argument(
        "--only", metavar="TEXT", action="append", help="run only the cases whose name contains TEXT; can be repeated"
    )
    bench.add_argument(
        "--json",
        metavar="FILE",
        nargs="?",
        const="-",
        help="write the results to FILE, a folder for several suites; without one, print them and no table",
    )
    bench.add_argument("--plot", metavar="FOLDER", help="draw the results as SVG files in FOLDER")
    bench.add_argument(
        "--from", metavar="PATH", dest="stored", action="append", help="read stored results in place of measuring"
    )
    first = bench.add_mutually_exclusive_group()
    first.add_argument(
        "--first-call", metavar="TEXT", default="", help="time the first call only of models whose name contains TEXT"
    )
    first.add_argument("--no-first-call", action="store_true", help="time no model's first call")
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
        return _bench(bench, args)
    if args.command == "tune":
        return _tune(tune, args.only, args.width)
    if args.command == "export-solution":
        return _export(export, args.file, args.name, args.author, args.hardware)
    return check()


def _verify(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    from .bench.verify import Unusable, verify

    if args.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        return verify(args.checkpoint, args.subfolder, getattr(torch, args.dtype), args.steps, args.offload)
    except Unusable as error:
        parser.error(str(error))


def _bench(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    from .bench.suites import SUITES
    from .bench.tables import show

    suites = [name for name in SUITES if name in args.suite or "all" in args.suite]
    if args.plot is not None:
        _check_installed(parser, ["matplotlib"])
        _make_folder(parser, "--plot", Path(args.plot))
    if (measured := _stored(parser, args, suites) if args.stored else _measured(parser, args, suites)) is None:
        return 1
    if args.json == "-":
        _write(measured if len(suites) > 1 else measured[0], "-")
    else:
        for results in measured:
            show(results)
    if args.plot is not None:
        from .bench.plots import draw

        for path in [path for results in measured for path in draw(results, Path(args.plot))]:
            print(f"Drew {path}", file=sys.stderr)
    failures = sum(len(results.get("failures", ())) for results in measured)
    if failures and not args.stored:
        print(f"{parser.prog}: {failures} of the cases failed", file=sys.stderr)
        return 1
    return 0


def _measured(parser: argparse.ArgumentParser, args: argparse.Namespace, suites: list[str]) -> list[Any] | None:
    from .bench import run
    from .bench.suites import matching, packages_for

    chosen = _cases(parser, suites, args.only or [""])
    first_calls = [] if args.no_first_call else matching(chosen.get("models", []), [args.first_call])
    if args.first_call and not first_calls:
        parser.error(f"--first-call: no model that is run contains {args.first_call!r}")
    _check_installed(parser, packages_for(chosen))
    files = {} if args.json in (None, "-") else dict.fromkeys(suites, args.json)
    if len(files) > 1:
        _make_folder(parser, "--json", Path(args.json))
        files = {suite: str(Path(args.json, f"{suite}.json")) for suite in suites}
    for file in files.values():
        _check_destination(parser, "--json", file)
    if not _has_gpu(parser):
        return None
    _make_folder(parser, "the cache, which FUSENORM_CACHE can move", run.cache_folder())
    measured = {}
    for results in run.run(chosen, first_calls, "cuda"):
        measured[results["suite"]] = results
        if files:
            _write(results, files[results["suite"]])
    return list(measured.values())


def _stored(parser: argparse.ArgumentParser, args: argparse.Namespace, suites: list[str]) -> list[Any]:
    from .bench.results import load

    if args.only or args.json is not None or args.first_call or args.no_first_call:
        parser.error("--from measures nothing, so it goes only with --plot")
    try:
        found = [results for path in args.stored for results in load(Path(path))]
    except (OSError, ValueError) as error:
        parser.error(f"--from: {error}")
    if not (stored := [results for suite in suites for results in found if results["suite"] == suite]):
        parser.error(f"--from: there are no results of {' or '.join(suites)} in {' or '.join(args.stored)}")
    return stored


def _tune(parser: argparse.ArgumentParser, only: str | None, widths: list[int]) -> int:
    from .bench.tune import tune, width_cases

    if any(width < 1 for width in widths):
        parser.error("--width: a width must be at least 1")
    cases = [case for width in widths for case in width_cases(width)]
    if only is not None or not widths:
        cases += _cases(parser, ["ops"], [only or ""])["ops"]
    if not _has_gpu(parser):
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
    _check_destination(parser, "file", destination)
    _write(solution(name, author, hardware), destination)
    return 0


def _cases(parser: argparse.ArgumentParser, suites: list[str], texts: list[str]) -> dict[str, list[Any]]:
    from .bench.suites import SUITES, matching

    every = [case for suite in suites for case in SUITES[suite].cases]
    for text in texts:
        if not matching(every, [text]):
            parser.error(f"--only: no case contains {text!r}. They are:\n" + "\n".join(case.name for case in every))
    return {suite: cases for suite in suites if (cases := matching(SUITES[suite].cases, texts))}


def _check_installed(parser: argparse.ArgumentParser, packages: list[str]) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        parser.error(f"it needs {' and '.join(missing)}, which the bench extra installs")


def _make_folder(parser: argparse.ArgumentParser, flag: str, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"{flag}: cannot make the folder {folder}: {error.strerror}")
    if not os.access(folder, os.W_OK):
        parser.error(f"{flag}: {folder} cannot be written")


def _has_gpu(parser: argparse.ArgumentParser) -> bool:
    if not torch.cuda.is_available():
        print(f"{parser.prog}: it needs a CUDA GPU, and PyTorch sees none", file=sys.stderr)
    return torch.cuda.is_available()


def _check_destination(parser: argparse.ArgumentParser, flag: str, destination: str) -> None:
    file = Path(destination)
    if destination != "-" and (file.is_dir() or not file.parent.is_dir()):
        parser.error(f"{flag}: {destination} is not a file in a folder that exists")
    if destination != "-" and not os.access(file if file.exists() else file.parent, os.W_OK):
        parser.error(f"{flag}: {destination} cannot be written")


def _write(content: Any, destination: str) -> None:
    if destination == "-":
        print(json.dumps(content, indent=1))
    else:
        Path(destination).write_text(json.dumps(content, indent=1) + "\n")
