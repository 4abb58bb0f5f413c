"""`fusenorm install-comfyui`: a file in `custom_nodes` that imports the nodes, so an upgrade needs no second step."""

from __future__ import annotations

import argparse
from pathlib import Path

HELP = "add fusenorm's nodes to a ComfyUI"

_FILE = "fusenorm_nodes.py"
_TEXT = '''"""Written by `fusenorm install-comfyui`. Delete this file to remove the nodes."""

from fusenorm.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
'''


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="ComfyUI's folder, or its custom_nodes")


def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    folder = args.folder if args.folder.absolute().name == "custom_nodes" else args.folder / "custom_nodes"
    if not folder.is_dir():
        parser.error(f"{folder} is not a folder. Give ComfyUI's own, which has custom_nodes in it")
    file = folder / _FILE
    try:
        if file.exists() and b"fusenorm.comfyui" not in file.read_bytes():
            parser.error(f"{file} exists, and is not fusenorm's")
        file.write_text(_TEXT, encoding="utf-8")
    except OSError as error:
        parser.error(f"{file} cannot be written: {error.strerror}")
    print(f"Wrote {file}. Restart ComfyUI, and look for its nodes under fusenorm.")
    return 0
