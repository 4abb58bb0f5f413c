"""Other libraries' kernels, on the cases that they can compute in one call. Their tables are converted untimed."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .case import Arguments, Case, Maker
from .timing import Work

Translation = tuple[str, tuple[Any, ...]] | None  # the name of the peer's function, and its arguments


class Peer(NamedTuple):
    distribution: str
    module: str
    translate: Callable[[str, Arguments], Translation]

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.module.partition(".")[0]) is not None

    def computes(self, case: Case) -> bool:
        return self.translate(case.op, case.make(Maker("meta", fill=False))) is not None

    def bind(self, op: str, arguments: Arguments) -> Work:
        importlib.import_module("torch.distributed.tensor")  # Liger uses it without importing it
        translation = self.translate(op, arguments)
        assert translation is not None
        return partial(operator.attrgetter(translation[0])(importlib.import_module(self.module)), *translation[1])


def _modulates(op: str, a: Arguments) -> bool:
    """A norm, and then a scale and a shift that every row shares."""
    if op != "norm_modulate" or a["norm"] is None or "index" in a:
        return False
    return all(isinstance(t, Tensor) and t.numel() == t.shape[-1] for t in (a["scale"], a["shift"]))


def _liger(op: str, a: Arguments) -> Translation:
    norm: Any = a.get("norm")
    if _modulates(op, a) and norm.kind == "layer":
        return "LigerLayerNormFunction.apply", (a["x"], 1 + a["scale"].flatten(), a["shift"].flatten(), norm.eps)
    if _modulates(op, a):
        operands = a["x"], norm.weight, a["scale"], a["shift"]
        return "LigerModulatedRMSNormFunction.apply", (*operands, norm.eps, 0.0, "llama", False)
    if op == "add_norm_modulate" and norm.kind != "layer" and not a.keys() & {"gate", "scale", "shift"}:
        return "LigerFusedAddRMSNormFunction.apply", (a["x"], a["residual"], norm.weight, norm.eps)
    return None


def _comfy_kitchen(op: str, a: Arguments) -> Translation:
    """It has no backward. Its tables take the activations' dtype."""
    norm: Any = a.get("norm")
    if _modulates(op, a) and norm.kind == "layer":
        return "adaln", (a["x"], a["scale"].to(a["x"].dtype), a["shift"].to(a["x"].dtype), norm.eps)
    if op == "norm_rope" and not a.get("across_heads"):
        rotations = torch.stack([a["cos"], -a["sin"], a["sin"], a["cos"]], -1).unflatten(-1, (2, 2))
        name = "rms_rope1" if a["interleaved"] else "rms_rope_split_half1"
        return name, (a["x"], rotations.to(a["x"].dtype), norm.weight, norm.eps)
    return None


PEERS = {
    "liger": Peer("liger-kernel", "liger_kernel.ops", _liger),
    "comfy_kitchen": Peer("comfy-kitchen", "comfy_kitchen", _comfy_kitchen),
}


def versions() -> dict[str, str]:
    """Of the installed peers. comfy-kitchen falls back silently from its CUDA kernels, so its back ends are named."""
    found = {}
    for name, peer in PEERS.items():
        if peer.installed:
            try:
                module = importlib.import_module(peer.module)
                found[peer.distribution] = importlib.metadata.version(peer.distribution)
                if name == "comfy_kitchen":
                    usable = [backend for backend, state in module.list_backends().items() if state["available"]]
                    found[peer.distribution] += f" ({' + '.join(usable)})"
            except Exception as error:
                found[peer.distribution] = f"unusable ({type(error).__name__})"
    return found
