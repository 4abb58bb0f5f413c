"""The self-check of the table: which entries have the bits of the installed PyTorch, on this device.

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

# Those that call libdevice or depend on what the CUDA compiler fused, with their numbers of operands.
_DOUBTED = {"addcmul": 3, "sigmoid": 1, "tanh": 1, "silu": 1, "silu_backward": 2, "gelu": 1, "gelu_tanh": 1}
_WIDTH = 256


def proven_entries(device: torch.device) -> frozenset[str]:
    check = Check("table", "elementwise arithmetic", _try_entries, assumed=frozenset(ENTRIES), sums=False)
    return verdict_of(check, device)  # type: ignore[no-any-return]


def _try_entries(random: Random) -> frozenset[str]:
    """In fp32, on every value of bf16 and of fp16, and on as many others. Those are each entry's last operand."""
    bits = torch.arange(2**16, device=random.device).to(torch.int16)
    x = torch.cat([bits.view(torch.bfloat16).float(), bits.view(torch.float16).float(), 3 * random(2**16)])
    operands = [x.view(-1, _WIDTH), *random(2, len(x) // _WIDTH, _WIDTH)]
    results, frame = [torch.empty_like(operands[0]) for _ in _DOUBTED], ((0,), (1,))
    steps = [Step("load", (), "float32", (slot, frame)) for slot in range(3)]
    steps += [Step(name, (2, 1, 0)[-count:], "float32") for name, count in _DOUBTED.items()]
    loop = Loop((None, _WIDTH), 1, None, tuple(steps), tuple(Store(3 + i, i, frame) for i in range(len(results))))
    launch = loop_launch(loop, operands[0].shape, [*map(Memory.of, operands)], [*map(Memory.of, results)])
    launcher_of(launch, random.device, range(len(launch.views)))([t.data_ptr() for t in (*operands, *results)])
    wanted = [ENTRIES[step.op].eager(*[operands[i] for i in step.args]) for step in steps[3:]]
    return frozenset(ENTRIES) - {
        name for name, *pair in zip(_DOUBTED, results, wanted, strict=True) if not same_bits(*pair)
    }
