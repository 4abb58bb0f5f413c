"""Loading a user's checkpoint for `fusenorm verify`, with example inputs or a fixed prompt."""

from __future__ import annotations

import importlib
import inspect
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .autoencoders import GEOMETRIES
from .case import tensors_in
from .example import Example
from .inputs import Sizes

Run = Callable[[], Sequence[Tensor]]
_PROMPT = "A lighthouse on a cliff at dawn, with waves breaking below"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WEIGHTS = (".safetensors", ".ckpt", ".gguf", ".pt", ".pth", ".bin", ".sft")
_OWN_CODE = "Load the model in Python, as with diffusers' from_single_file, and call fusenorm.verify(model, *inputs)"


class NoCheckpoint(Exception):
    """The message says in plain words what is there instead."""


def load(
    checkpoint: str, subfolder: str, dtype: torch.dtype, device: str, steps: int, offload: bool
) -> tuple[Any, Run]:
    """The model or pipeline, and a call that runs it. Raises `NoCheckpoint` if the name does not lead to one."""
    _check_path(checkpoint, subfolder)
    if not subfolder and _read(checkpoint, "", "model_index.json") is not None:
        pipeline = importlib.import_module("diffusers").DiffusionPipeline.from_pretrained(checkpoint, torch_dtype=dtype)
        pipeline.set_progress_bar_config(disable=True)
        if offload and device == "cuda":
            pipeline.enable_model_cpu_offload()
        else:
            pipeline.to(device)
        return pipeline, partial(_generate, pipeline, dtype, steps)
    if (config := _read(checkpoint, subfolder, "config.json")) is None:
        raise NoCheckpoint(_without_config(checkpoint, subfolder))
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
    if example.name.startswith(("UNet2D", "ControlNet")):
        size = example.config.get("sample_size") or 32
        rows, columns = (size, size) if isinstance(size, int) else size
        return [replace(example, sizes=Sizes(grid=(1, rows, columns), text=77))]
    return [replace(example, sizes=Sizes(grid=(3, 16, 16) if "3D" in example.name else (1, 32, 32)))]


def _check_path(checkpoint: str, subfolder: str) -> None:
    path = Path(checkpoint, subfolder)
    if path.is_file() and path.name in ("config.json", "model_index.json"):
        raise NoCheckpoint(f"it is a file. Give its folder, {path.parent}")
    if path.is_file() or Path(checkpoint).is_file():
        folder = f"Give its folder, {path.parent}" if path.with_name("config.json").is_file() else _OWN_CODE
        raise NoCheckpoint(f"it is a single weights file, and this command needs the model's config.json. {folder}")
    is_name = _HUB_NAME.fullmatch(checkpoint) and Path(checkpoint).suffix not in _WEIGHTS
    if not path.is_dir() and (Path(checkpoint).is_dir() or not is_name):
        raise NoCheckpoint(f"there is no file or folder {path}{_likely(path)}")


def _likely(missing: Path) -> str:
    """A suggestion for the first part of the path that does not exist."""
    while not missing.parent.exists() and missing.parent != missing:
        missing = missing.parent
    names = [each.name for each in missing.parent.glob("*")]
    return "".join(f". Did you mean {missing.parent / name}?" for name in get_close_matches(missing.name, names, 1))


def _without_config(checkpoint: str, subfolder: str) -> str:
    folder = Path(checkpoint, subfolder)
    said = f"its folder {subfolder} has no config.json" if subfolder else "it has no model_index.json or config.json"
    if parts := sorted(Path(subfolder, file.parent.name).as_posix() for file in folder.glob("*/config.json")):
        return f"{said}. Choose one of its models with --subfolder: {', '.join(parts)}"
    if any(file.suffix in _WEIGHTS for file in folder.glob("*")):
        return f"{said}, only single weights files. {_OWN_CODE}"
    return said if folder.is_dir() else f"{said}. If it holds several models, choose one with --subfolder"


def _read(checkpoint: str, subfolder: str, name: str) -> Any:
    from huggingface_hub import errors, hf_hub_download

    file = Path(checkpoint, subfolder, name)
    if not Path(checkpoint).is_dir():
        likely = _likely(Path(checkpoint))
        try:
            file = Path(hf_hub_download(checkpoint, name, subfolder=subfolder or None))
        except errors.GatedRepoError as error:
            raise NoCheckpoint("it is gated. Accept its terms on the Hugging Face Hub, and log in") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise NoCheckpoint(f"it is neither a folder nor a Hub repository that you can read{likely}") from error
        except errors.LocalEntryNotFoundError as error:
            if name == "config.json":  # the last to be asked for. A model that is cached has no model_index.json
                raise NoCheckpoint(f"it is not a folder, and the Hub cannot be reached{likely}") from error
            return None
        except errors.EntryNotFoundError:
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
