"""DDP lays out its buckets once, in the order in which its first synchronised backward gives it the gradients.

That layout decides the order of an all-reduce's sums for the rest of the run, so that backward needs eager's nodes.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

# With the ids of their weights. Kept, since a reentrant checkpoint runs its block after DDP's forward has ended.
_recording = weakref.WeakKeyDictionary[Any, set[int]]()


def note_ddp() -> None:
    """Call it inside the model's forward."""
    if (ddp := DistributedDataParallel._get_active_ddp_module()) is None or ddp in _recording:
        return
    if _will_lay_out(ddp) and ddp.require_backward_grad_sync and (ddp.training or torch.is_grad_enabled()):
        _recording[ddp] = {*map(id, ddp.parameters())}


def ddp_records_an_order(inputs: Sequence[Any]) -> bool:
    """Of any of these. Another model's DDP may never have a backward, as a teacher's does not."""
    note_ddp()
    return bool(_recording) and any(
        _will_lay_out(ddp) and not weights.isdisjoint(map(id, inputs)) for ddp, weights in _recording.items()
    )


def _will_lay_out(ddp: Any) -> bool:
    return not ddp._has_rebuilt_buckets and (ddp.static_graph or not ddp.find_unused_parameters)
