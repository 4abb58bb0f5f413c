"""`python -m fusenorm.patching.refresh`: record the installed release's fingerprints.

Run it only after checking the rewrites against each function that it reports as new.
"""

from __future__ import annotations

import importlib.metadata
import json
import pkgutil

from .families import REWRITES
from .fingerprints import FILE, fingerprint, known


def main() -> None:
    table = known()
    for name in sorted({name for rewrite in REWRITES for name in rewrite.functions}):
        package = name.partition(".")[0]
        release = f"{package} {importlib.metadata.version(package)}"
        releases = table.setdefault(name, {}).setdefault(fingerprint(pkgutil.resolve_name(name)), [])
        print("same" if releases else "NEW ", name)
        releases[:] = sorted({*releases, release})
    FILE.write_text(json.dumps(table, indent=2, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
