"""The arguments of a denoiser's block. The keys of ComfyUI's `transformer_options` are used here alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch._dynamo import maybe_mark_dynamic

PATCHED = "another node patches the inside of its blocks"

# The patches that a model calls between its blocks, or around them.
_OUTER_PATCHES = {
    "dit", "double_block", "emb_patch", "forward_timestep_embed_patch", "input_block_patch",
    "input_block_patch_after_skip", "middle_block_after_patch", "noise_refiner", "output_block_patch", "post_input",
}  # fmt: skip
_PLACE = ("block", "block_index", "transformer_index", "activations_shape")  # in a UNet, which has the first


def is_patched_inside(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Such a patch is told the block's place, and often keeps state for it. Each place would take a trace of its own.

    An override of the attention counts only in a UNet, whose blocks read their place whenever they are told it.
    """
    for options in (*args, *kwargs.values()):
        if type(options) is dict:
            patches = (*options.get("patches", {}).items(), *options.get("patches_replace", {}).items())
            if any(own and name not in _OUTER_PATCHES for name, own in patches):
                return True
            if "block" in options and "optimized_attention_override" in options:
                return True
    return False


@contextlib.contextmanager
def generalised(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """The arguments of a call with no such patch, changed so that one graph serves every place, prompt and size."""
    copies: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def general(argument: Any) -> Any:
        if type(argument) is not dict or "block" not in argument:
            return _of_any_length(argument)
        copies.append((argument, copy := {key: value for key, value in argument.items() if key not in _PLACE}))
        return copy

    yield tuple(map(general, args)), {key: general(value) for key, value in kwargs.items()}
    for options, copy in copies:  # a block leaves notes there, which an outer patch may read
        options.update(copy)


def _of_any_length(t: Any) -> Any:
    """Tokens, or their RoPE matrices, marked as dynamic."""
    if type(t) is not Tensor or not (t.ndim == 3 or (t.ndim > 4 and t.shape[-2:] == (2, 2))):
        return t
    marked = t.detach()  # the mark is an attribute, and the caller's tensor must not keep it
    maybe_mark_dynamic(marked, [1] if t.ndim == 3 else list(range(1, t.ndim - 3)))
    return marked
