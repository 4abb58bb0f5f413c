"""`python -m fusenorm.patching.refresh`: record the fingerprints of the installed diffusers and PyTorch."""

from __future__ import annotations

import argparse
import importlib
import json
import pkgutil
from collections.abc import Sequence

from .fingerprints import FILE, fingerprint, known
from .registry import FUNCTIONS


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a function has new source that was not accepted."""
    parser = argparse.ArgumentParser("python -m fusenorm.patching.refresh", description=__doc__)
    parser.add_argument(
        "--accept", metavar="TEXT", nargs="+", default=[],
        help="also record new source, for functions whose name contains TEXT. Check their rewrites against it first",
    )  # fmt: skip
    accepted, table, waiting = parser.parse_args(argv).accept, json.loads(FILE.read_text()), 0
    for name in FUNCTIONS:
        try:
            package = importlib.import_module(name.partition(".")[0])
            found = fingerprint(pkgutil.resolve_name(name))
        except (AttributeError, ImportError):
            print("absent", name)
            continue
        if found not in table.get(name, ()):
            taken = any(text in name for text in accepted)
            print("added " if taken else "NEW   ", name)
            if not taken:
                waiting += 1
                continue
        releases = table.setdefault(name, {}).setdefault(found, [])
        releases[:] = sorted({*releases, f"{package.__name__} {package.__version__.partition('+')[0]}"})
    FILE.write_text(json.dumps({name: table[name] for name in FUNCTIONS if name in table}, indent=1) + "\n")
    known.cache_clear()
    return int(waiting > 0)


if __name__ == "__main__":
    raise SystemExit(main())
