"""What several commands check and write."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch


def cases(parser: argparse.ArgumentParser, suites: list[str], texts: list[str]) -> dict[str, list[Any]]:
    from ..bench.suites import SUITES, matching

    every = [case for suite in suites for case in SUITES[suite].cases]
    for text in texts:
        if not matching(every, [text]):
            parser.error(f"--only: no case contains {text!r}. They are:\n" + "\n".join(case.name for case in every))
    return {suite: cases for suite in suites if (cases := matching(SUITES[suite].cases, texts))}


def check_installed(parser: argparse.ArgumentParser, packages: list[str]) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        parser.error(f"it needs {' and '.join(missing)}, which the bench extra installs")


def make_folder(parser: argparse.ArgumentParser, flag: str, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"{flag}: cannot make the folder {folder}: {error.strerror}")
    if not os.access(folder, os.W_OK):
        parser.error(f"{flag}: {folder} cannot be written")


def has_gpu(parser: argparse.ArgumentParser) -> bool:
    if not torch.cuda.is_available():
        print(f"{parser.prog}: it needs a CUDA GPU, and PyTorch sees none", file=sys.stderr)
    return torch.cuda.is_available()


def check_destination(parser: argparse.ArgumentParser, flag: str, destination: str) -> None:
    file = Path(destination)
    if destination != "-" and (file.is_dir() or not file.parent.is_dir()):
        parser.error(f"{flag}: {destination} is not a file in a folder that exists")
    if destination != "-" and not os.access(file if file.exists() else file.parent, os.W_OK):
        parser.error(f"{flag}: {destination} cannot be written")


def write(content: Any, destination: str) -> None:
    if destination == "-":
        print(json.dumps(content, indent=1))
    else:
        Path(destination).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
