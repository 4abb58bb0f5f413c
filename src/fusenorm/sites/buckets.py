"""DDP lays out its buckets once, in the order in which its first synchronised backward gives it the gradients.

That layout decides the order of an all-reduce's sums for the rest of the run, so that backward needs eager's nodes.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

_recording = weakref.WeakSet[Any]()  # kept, since a reentrant checkpoint runs its block after DDP's forward has ended


def note_ddp() -> None:
    """Call it inside the model's forward."""
    if (ddp := DistributedDataParallel._get_active_ddp_module()) is None:
        return
    if _will_lay_out(ddp) and ddp.require_backward_grad_sync and (ddp.training or torch.is_grad_enabled()):
        _recording.add(ddp)


def ddp_records_an_order() -> bool:
    note_ddp()
    return bool(_recording) and any(map(_will_lay_out, _recording))


def _will_lay_out(ddp: Any) -> bool:
    return not ddp._has_rebuilt_buckets and (ddp.static_graph or not ddp.find_unused_parameters)
