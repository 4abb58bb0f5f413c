"""`fusenorm install-comfyui`: a folder in `custom_nodes` that imports the nodes, so an upgrade needs no second step."""

from __future__ import annotations

import argparse
from importlib import resources
from pathlib import Path

from .. import __version__

HELP = "add fusenorm's nodes to a ComfyUI"

_NAME = "fusenorm_nodes"
_MARK = b"fusenorm.comfyui"  # in whatever this command has written
_INIT = '''"""Written by `fusenorm install-comfyui`. Delete this folder to remove the nodes."""

from fusenorm.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
'''
_METADATA = f"""[project]
name = "fusenorm-nodes"
version = "{__version__}"
description = "Faster models and VAEs, with the same result to the bit"
license = {{ text = "MIT License" }}
requires-python = ">=3.10"
dependencies = ["fusenorm>={__version__}"]
classifiers = ["Environment :: GPU :: NVIDIA CUDA"]

[tool.comfy]
PublisherId = "fusenorm"
DisplayName = "fusenorm"
requires-comfyui = ">=0.33.0"
"""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="ComfyUI's folder, or its custom_nodes")


def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    parent = args.folder if args.folder.absolute().name == "custom_nodes" else args.folder / "custom_nodes"
    if not parent.is_dir():
        parser.error(f"{parent} is not a folder. Give ComfyUI's own, which has custom_nodes in it")
    folder, single_file = parent / _NAME, parent / f"{_NAME}.py"  # release 0.1.0 wrote the second
    files = {
        "__init__.py": _INIT.encode(),
        "pyproject.toml": _METADATA.encode(),
        "example_workflows/text_to_image.json": resources.files("fusenorm.comfyui")
        .joinpath("example.json")
        .read_bytes(),
    }
    try:
        if folder.exists() and not (
            _is_ours(folder / "__init__.py") or (folder.is_dir() and not any(folder.iterdir()))
        ):
            parser.error(f"{folder} exists, and is not fusenorm's")
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        if _is_ours(single_file):
            single_file.unlink()
    except OSError as error:
        parser.error(f"{error.filename or folder} cannot be written: {error.strerror}")
    print(f"Wrote {folder}. Restart ComfyUI, and look for its nodes under fusenorm.")
    return 0


def _is_ours(file: Path) -> bool:
    return file.is_file() and _MARK in file.read_bytes()
