"""`fusenorm verify`: run a user's own checkpoint stock and then fused, and compare every bit."""

from __future__ import annotations

import argparse

import torch

from ..bench.checkpoints import NoCheckpoint, load
from ..entry import compile, patch
from ..verification import FusedRunFailed, compare

HELP = "run your own checkpoint stock and fused, and compare every bit"

_OF_EXTRA = ("diffusers", "huggingface_hub", "transformers")
_VERIFIED, _DIFFERS, _NOT_VERIFIED = 0, 1, 3  # argparse exits with 2


class Unusable(Exception):
    """The checkpoint cannot be loaded, or does not run as it is."""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", metavar="NAME_OR_FOLDER", help="a diffusers pipeline or model, or a transformers model"
    )
    parser.add_argument("--subfolder", default="", help="load only the model in this folder of the checkpoint")
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16", help="(default: %(default)s)"
    )
    parser.add_argument("--steps", metavar="N", type=int, default=4, help="denoising steps, or new tokens (default: 4)")
    parser.add_argument("--offload", action="store_true", help="keep a pipeline's idle components on the CPU")
    parser.add_argument("--compile", action="store_true", help="verify fusenorm.compile in place of fusenorm.patch")


def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        dtype = getattr(torch, args.dtype)
        return verify(args.checkpoint, args.subfolder, dtype, args.steps, args.offload, args.compile)
    except Unusable as error:
        parser.error(str(error))


def verify(
    checkpoint: str, subfolder: str, dtype: torch.dtype, steps: int, offload: bool, compiled: bool = False
) -> int:
    """Print the report and the verdict. Returns 1 if a bit differs, and 3 if the comparison shows nothing."""
    device, model = "cuda" if torch.cuda.is_available() else "cpu", None
    try:
        model, run = load(checkpoint, subfolder, dtype, device, steps, offload)
        print(f"{type(model).__name__} from {checkpoint}, in {dtype} on {device}", flush=True)
        result = compare(model, run, compile if compiled else patch)
    except FusedRunFailed:
        raise
    except NoCheckpoint as error:
        raise Unusable(f"cannot run {checkpoint}: {error}") from error
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and (package := (error.name or "").partition(".")[0]) in _OF_EXTRA:
            raise Unusable(f"it needs {package}, which the bench extra installs") from error
        advice = "\n--subfolder runs one of its models, on random input" if hasattr(model, "components") else ""
        raise Unusable(f"cannot run {checkpoint}: {type(error).__name__}: {error}{advice}") from error
    print(result.report, result, sep="\n")
    if not result.fused and not compiled and device == "cuda":
        print("--compile reaches models that patch does not know.")
    return _VERIFIED if result else _DIFFERS if result.repeatable and not result.equal else _NOT_VERIFIED
