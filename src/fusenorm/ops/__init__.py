"""The public operations: choose a path, allocate, launch."""

from . import library  # noqa: F401 - it registers the operators
from .rope import norm_rope
from .row import add_norm_modulate, gated_add, norm_modulate
from .verdict import configure
from .weight import weight_norm

__all__ = ["add_norm_modulate", "configure", "gated_add", "norm_modulate", "norm_rope", "weight_norm"]
