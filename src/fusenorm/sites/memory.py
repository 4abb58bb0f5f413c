"""Saving the memory that a call may write to. It goes by storages, so aliases, strides and offsets are kept."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.private import version_of


class Saved:
    """Copies of some tensors' storages. Of other tensors, it can only tell whether they have been written to."""

    def __init__(self, device: str | None = None) -> None:
        self._device = device  # of the copies. With None, each stays beside its original
        self._copies: dict[Any, tuple[Tensor, Tensor]] = {}  # a storage's bytes, and their copy
        self._watched: list[tuple[Tensor, int]] = []

    def __contains__(self, t: Tensor) -> bool:
        return place_of(t) in self._copies

    def copy(self, t: Tensor) -> None:
        if t not in self:
            with torch.inference_mode(False):
                live = torch.empty(0, dtype=torch.uint8, device=t.device).set_(t.untyped_storage())
                self._copies[place_of(t)] = live, live.to(self._device or t.device, copy=True)

    def watch(self, t: Tensor) -> None:
        if not t.is_inference():
            self._watched.append((t, version_of(t)))

    def written(self) -> list[Tensor]:
        """Those among the watched tensors."""
        return [t for t, version in self._watched if version_of(t) != version]

    def is_unchanged(self, t: Tensor) -> bool:
        live, copy = self._copies[place_of(t)]
        return torch.equal(live.to(copy.device), copy)

    def restore(self) -> None:
        for live, copy in self._copies.values():
            if live.untyped_storage().nbytes() >= len(copy) and not torch.equal(live.to(copy.device), copy):
                live.copy_(copy)

    def new_storages(self) -> dict[Any, torch.UntypedStorage]:
        """Another copy of each, by the place of its original."""
        return {place: copy.untyped_storage().clone() for place, (_, copy) in self._copies.items()}


def has_storage(t: Any) -> bool:
    if type(t) not in (Tensor, nn.Parameter) or t.layout != torch.strided or t.is_nested or t.is_meta:
        return False
    return bool(t.untyped_storage().nbytes())


def storage_address(t: Tensor) -> int:
    return t.untyped_storage().data_ptr()


def place_of(t: Tensor) -> tuple[torch.device, int]:
    return t.device, storage_address(t)
