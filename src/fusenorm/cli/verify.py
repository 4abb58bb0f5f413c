"""`fusenorm verify`: run a user's own checkpoint stock and then patched, and compare every bit."""

from __future__ import annotations

import argparse
import importlib
import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..bench.autoencoders import GEOMETRIES
from ..bench.case import tensors_in
from ..bench.example import Example
from ..bench.inputs import Sizes
from ..bench.outcome import show_outcome, timed
from ..eager.equality import differing
from ..patching import patch
from ..runtime.trace import trace

HELP = "run your own checkpoint stock and patched, and compare every bit"

Run = Callable[[], Sequence[Tensor]]
_OF_EXTRA = ("diffusers", "huggingface_hub", "transformers")
_PROMPT = "A lighthouse on a cliff at dawn, with waves breaking below"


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


def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        return verify(args.checkpoint, args.subfolder, getattr(torch, args.dtype), args.steps, args.offload)
    except Unusable as error:
        parser.error(str(error))


def verify(checkpoint: str, subfolder: str, dtype: torch.dtype, steps: int, offload: bool) -> int:
    """Print the report, equality and the speed-up. Returns 1 if a bit differs."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        model, run = _load(checkpoint, subfolder, dtype, device, steps, offload)
        first, (stock, stock_s) = run(), timed(run)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and (package := (error.name or "").partition(".")[0]) in _OF_EXTRA:
            raise Unusable(f"it needs {package}, which the bench extra installs") from error
        raise Unusable(f"cannot run {checkpoint}: {type(error).__name__}: {error}") from error
    print(f"{type(model).__name__} from {checkpoint}, in {dtype} on {device}")
    print(patch(model))
    with trace() as calls:
        compiling = run()
    patched, patched_s = timed(run)
    differ = max(differing(compiling, stock), differing(patched, stock))
    show_outcome(calls, stock_s, patched_s)
    print(f"equal: {not differ} ({differ} of {sum(t.numel() for t in stock)} output values differ)")
    if differing(first, stock):
        print("The stock model does not repeat its own results, so this comparison says nothing about the patch.")
    elif any(t.isnan().any() for t in stock):
        print("The stock results hold NaN, which can hide a difference. Try another --dtype.")
    return int(differ > 0)


def _load(
    checkpoint: str, subfolder: str, dtype: torch.dtype, device: str, steps: int, offload: bool
) -> tuple[Any, Run]:
    if not subfolder and _read(checkpoint, "", "model_index.json") is not None:
        pipeline = importlib.import_module("diffusers").DiffusionPipeline.from_pretrained(checkpoint, torch_dtype=dtype)
        pipeline.set_progress_bar_config(disable=True)
        if offload and device == "cuda":
            pipeline.enable_model_cpu_offload()
        else:
            pipeline.to(device)
        return pipeline, partial(_generate, pipeline, dtype, steps)
    if (config := _read(checkpoint, subfolder, "config.json")) is None:
        raise FileNotFoundError("it is not a folder or a Hub repository with a model_index.json or a config.json")
    package = "diffusers" if "_class_name" in config else "transformers"
    library, name = (
        importlib.import_module(package),
        config.get("_class_name") or (config.get("architectures") or [""])[0],
    )
    cls = getattr(library, name) if package == "diffusers" else getattr(library, name, library.AutoModel)
    model = cls.from_pretrained(checkpoint, subfolder=subfolder, torch_dtype=dtype).to(device).eval()
    if package == "diffusers":
        examples = _diffusers_passes(Example(name, f"diffusers.{name}", dict(model.config)))
    else:
        new_tokens = steps if model.can_generate() and model.main_input_name == "input_ids" else 0
        examples = [
            Example(name, f"transformers.{type(model).__name__}", model.config.to_dict(), Sizes(text=64), new_tokens)
        ]
    passes = [partial(example.run, model, example.inputs(dtype, device)) for example in examples]

    def run() -> Sequence[Tensor]:
        torch.manual_seed(0)
        return [result for one in passes for result in one()]

    return model, run


def _diffusers_passes(example: Example) -> list[Example]:
    """An autoencoder decodes and encodes. A UNet runs at the size that it was trained for."""
    if example.name in GEOMETRIES:
        frames = example.geometry.short_clip
        sizes = Sizes(grid=(1, 64, 64) if frames == 1 else (frames, 32, 32))
        return [replace(example, sizes=sizes, method="decode"), replace(example, sizes=sizes, method="encode")]
    if example.name.startswith("UNet2D"):
        size = example.config["sample_size"] or 32
        rows, columns = (size, size) if isinstance(size, int) else size
        return [replace(example, sizes=Sizes(grid=(1, rows, columns), text=77))]
    return [replace(example, sizes=Sizes(grid=(3, 16, 16) if "3D" in example.name else (1, 32, 32)))]


def _read(checkpoint: str, subfolder: str, name: str) -> Any:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    file = Path(checkpoint, subfolder, name)
    if not Path(checkpoint).is_dir():
        try:
            file = Path(hf_hub_download(checkpoint, name, subfolder=subfolder or None))
        except EntryNotFoundError:
            return None
    return json.loads(file.read_text(encoding="utf-8")) if file.is_file() else None


def _generate(pipeline: Any, dtype: torch.dtype, steps: int) -> list[Tensor]:
    """The pipeline's own defaults, with a fixed prompt and seed. One that needs an image gets a gradient of greys."""
    parameters = inspect.signature(pipeline.__call__).parameters
    torch.manual_seed(0)
    given = {"prompt": _PROMPT, "num_inference_steps": steps, "generator": torch.Generator().manual_seed(0)}
    given["output_type"] = "pt" if dtype == torch.bfloat16 else "np"  # NumPy has no bf16
    if "prompt" not in parameters and torch.cuda.is_available():  # one of its small pictures would not fill a GPU
        given["batch_size"] = 256
    if "image" in parameters and parameters["image"].default is inspect.Parameter.empty:
        given["image"] = importlib.import_module("PIL.Image").linear_gradient("L").convert("RGB")
    output = pipeline(**{name: value for name, value in given.items() if name in parameters})
    results = [torch.as_tensor(value) for value in output.values() if hasattr(value, "shape")] or [*tensors_in(output)]
    if not results:
        raise ValueError("the pipeline returned no array to compare")
    return results
