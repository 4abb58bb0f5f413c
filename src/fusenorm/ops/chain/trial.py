"""The self-check of `ENTRIES`: which of them have the bits of the installed PyTorch, on this device.

Triton brings its own libdevice, whose functions may be of another release than those that PyTorch was built with.
"""

from __future__ import annotations

import torch

from ...dispatch.selfcheck import Check, Random, verdict_of
from ...eager.elementwise import ENTRIES
from ...eager.equality import same_bits
from ...runtime.launch import launcher_of
from ...runtime.layout import Memory
from .launch import loop_launch
from .program import Loop, Step, Store

# Those that call libdevice, depend on what the CUDA compiler fused, or have several forms. Beside each are its
# operands: 0 is x, 1 and 2 are random tensors, and 3 and 4 are the numbers.
_DOUBTED = dict.fromkeys(("sigmoid", "tanh", "silu", "gelu", "gelu_tanh"), (0,)) | {
    "addcmul": (2, 1, 0),
    "silu_backward": (1, 0),
    "clamp": (0, 3, 4),
}
_NUMBERS = 0.0, 1.0
_WIDTH = 256


def proven_entries(device: torch.device) -> dict[str, int]:
    """For each entry that has PyTorch's bits here, the number of the form that has them."""
    return dict(verdict_of(PROVEN_ENTRIES, device))


def _try_entries(random: Random) -> tuple[tuple[str, int], ...]:
    """In fp32. x has every value of bf16 and of fp16, and as many others."""
    bits = torch.arange(2**16, device=random.device).to(torch.int16)
    x = torch.cat([bits.view(torch.bfloat16).float(), bits.view(torch.float16).float(), 3 * random(2**16)])
    tensors, frame = [x.view(-1, _WIDTH), *random(2, len(x) // _WIDTH, _WIDTH)], ((0,), (1,))
    given = [Step("load", (), "float32", (slot, frame)) for slot in range(len(tensors))]
    given += [Step("number", (), "float32", number.hex()) for number in _NUMBERS]
    tried = [
        Step(name, args, "float32", form) for name, args in _DOUBTED.items() for form in range(len(ENTRIES[name].forms))
    ]
    results = [torch.empty_like(tensors[0]) for _ in tried]
    loop = Loop(
        (None, _WIDTH), 1, None, (*given, *tried), tuple(Store(len(given) + i, i, frame) for i in range(len(tried)))
    )
    launch = loop_launch(loop, tensors[0].shape, [*map(Memory.of, tensors)], [*map(Memory.of, results)], random.device)
    launcher_of(launch, random.device, range(len(launch.views)))([t.data_ptr() for t in (*tensors, *results)])
    operands, proven = [*tensors, *_NUMBERS], {name: 0 for name in ENTRIES if name not in _DOUBTED}
    for step, result in zip(tried, results, strict=True):
        if same_bits(result, ENTRIES[step.op].eager(*[operands[i] for i in step.args])):
            proven[step.op] = step.detail
    return tuple(proven.items())


_ASSUMED = tuple((name, 0) for name in ENTRIES)
PROVEN_ENTRIES = Check("entries", "elementwise arithmetic", _try_entries, _ASSUMED, sums=False)
