"""Saving and restoring the states of PyTorch's default random generators, of which each device has one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def all_devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    others = [torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())] if accelerator else []
    return [torch.device("cpu"), *others]


def random_states(devices: Iterable[torch.device]) -> dict[torch.device, Tensor]:
    """The meta device has no generator, and is left out."""
    return {
        device: torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        for device in devices
        if device.type != "meta"
    }


def set_random_states(states: Mapping[torch.device, Tensor]) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def rewinding(devices: Iterable[torch.device]) -> Iterator[None]:
    """Afterwards, these devices' generators are as they were before."""
    states = random_states(devices)
    try:
        yield
    finally:
        set_random_states(states)


def draws(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call of an ATen operator draws random numbers."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    named = dict(zip((a.name for a in operator._schema.arguments), args, strict=False)) | dict(kwargs)
    return "attention" not in operator.__name__ or bool(named.get("dropout_p"))
