"""One file per model family."""

from . import wan

REWRITES = (*wan.REWRITES,)
