"""One LoRA training step of a few blocks of a real model: forward, loss, backward and optimizer."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..runtime.waiting import settled
from . import models
from .case import Maker
from .contenders import as_contender, each_of
from .example import Example
from .inputs import Sizes
from .timing import Work, differing_share, passes_ms, peak_bytes
from .zoo import FLUX, WAN_1_3B

_SHORT_WAN = replace(WAN_1_3B, sizes=Sizes(grid=(5, 30, 52)))  # 17 frames
CASES = [
    *(replace(example, name=f"LoRA step: {example.name}") for example in (WAN_1_3B, FLUX)),
    # As people train: fp32 adapters, autocast and gradient checkpointing. These are compared after `_STEPS` steps.
    *(replace(example, name=f"LoRA run: {example.name}", exact="exact") for example in (_SHORT_WAN, FLUX)),
]
_STEPS = 20
_RANK, _TARGETS = 16, ["to_q", "to_k", "to_v", "to_out.0"]


def warm_ups(example: Example) -> dict[str, float]:
    return {name: models.footprint(example, activations=2.5) for name in models.names_for(example)[1:]}


def warm(example: Example, name: str, device: str) -> None:
    models.rehearse(prepare(models.shortened(example), name, device)[0])
    models.release()


def measure(example: Example, device: str) -> dict[str, Any]:
    steps: dict[str, Work] = {}
    paths, outcomes = set[str](), dict[str, list[Tensor]]()

    def first_steps(name: str) -> dict[str, float]:
        step, trained = prepare(example, name, device)
        losses = [step()]
        peak, calls = settled(lambda: peak_bytes(lambda: losses.append(step())))
        paths.update(call.path for call in calls if not example.exact or call.op in ("graph", "chain"))
        figures = {"loss": float(losses[0]), "peak_mb": peak / 1e6}
        if example.exact:
            outcomes[name] = [*losses, *(step() for _ in range(_STEPS - len(losses)))]
            outcomes[name] += [p.detach().clone() for p in trained]
            figures["differing"] = differing_share(outcomes[name], outcomes["eager"])
        steps[name] = step
        return figures

    measured = each_of(models.names_for(example), first_steps)
    measured["ms"] = passes_ms(steps)
    steps.clear()
    models.release()
    return {"case": example.name, "path": "+".join(sorted(paths))} | measured


def prepare(example: Example, name: str, device: str) -> tuple[Work, list[Tensor]]:
    """A function that takes one step and returns its loss, and the adapters. Each contender starts from the same."""
    model, inputs = example.build(torch.bfloat16, device), example.inputs(torch.bfloat16, device)
    config = importlib.import_module("peft").LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules=_TARGETS)
    model.add_adapter(config)
    trained, new = [p for p in model.parameters() if p.requires_grad], Maker(device)
    for parameter in trained:  # half of them start as zeros, which would keep the adapters out of the first loss
        parameter.data = (0.01 * new(*parameter.shape)).to(torch.float32 if example.exact else parameter.dtype)
    if example.exact:
        model.enable_gradient_checkpointing()
    model, optimizer = as_contender(example, model.train(), name), torch.optim.AdamW(trained, lr=1e-4)
    target = new(*inputs["hidden_states"].shape).float()

    def step() -> Tensor:
        with _attention(example):
            with torch.autocast(device, torch.bfloat16, enabled=bool(example.exact)):
                loss = F.mse_loss(model(**inputs).sample.float(), target)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, trained


@contextlib.contextmanager
def repeatable_attention() -> Iterator[None]:
    """Flash attention, with a backward that gives the same bits each time."""
    settings: Any = torch.utils.deterministic
    before = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    settings.fill_uninitialized_memory = False
    try:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        settings.fill_uninitialized_memory = before[1]


def _attention(example: Example) -> contextlib.AbstractContextManager[None]:
    """In torch 2.11, cuDNN's attention gives the stock Flux wrong gradients, so Flux takes the flash back end."""
    if example.exact:
        return repeatable_attention()
    return sdpa_kernel(SDPBackend.FLASH_ATTENTION) if example.cls == FLUX.cls else contextlib.nullcontext()
