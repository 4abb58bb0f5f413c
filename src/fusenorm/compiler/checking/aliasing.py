"""Noticing that a graph would mutate an input that aliases another.

Compiled code reads all inputs as they were before the call, and Dynamo does not guard on which of them share memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ...dispatch.overlap import Footprint

SHARED = "it mutates an input that aliases another"


class Aliasing:
    """For the calls of one graph, which writes to the inputs at the positions `written`."""

    def __init__(self, inputs: Sequence[Any], written: Sequence[int], has_backward: bool) -> None:
        self._has_backward = has_backward
        self._watched = [
            i
            for i, t in enumerate(inputs)
            if (type(t) in (Tensor, Parameter) or i in written) and t.layout == torch.strided
        ]
        self._written = [i for i in self._watched if i in written]

    def found_in(self, inputs: Sequence[Any]) -> bool:
        storages = [inputs[i].untyped_storage() for i in self._watched]
        if len(set(storages)) == len(storages):
            return False
        storage_of = dict(zip(self._watched, storages, strict=True))
        # Autograd counts a write against every view of a tensor, even one that lies elsewhere in it.
        return any(
            storage_of[i] is storage_of[j] and i != j and (self._has_backward or overlaps(inputs[i], inputs[j]))
            for i, j in itertools.product(self._written, self._watched)
        )


def overlaps(a: Tensor, b: Tensor) -> bool:
    """From first byte to last. Interleaved views count too, since PyTorch's tracing may take them for aliases."""
    first, second = sorted((a, b), key=Tensor.data_ptr)
    return second.data_ptr() - first.data_ptr() < Footprint.of(first).extent
