"""A model with random weights and example inputs, for the benchmark, the demo, `verify` and the tests."""

from __future__ import annotations

import importlib
import inspect
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .case import tensors_in
from .inputs import INPUTS, Sizes, Source


@dataclass(frozen=True)
class Example:
    name: str
    cls: str  # "diffusers.Name" or "transformers.Name"
    config: dict[str, Any] = field(hash=False)
    sizes: Sizes = field(default_factory=Sizes)
    new_tokens: int = 0  # if set, a pass generates this many

    def build(self, dtype: torch.dtype, device: str) -> Any:
        """The model, with the dtypes that `from_pretrained` gives: buffers and a few modules stay fp32."""
        cls = self._class()
        with torch.random.fork_rng([torch.cuda.current_device()] if device == "cuda" else []):
            torch.manual_seed(0)
            model = self.unprepared(device)
            kept = set(cls._keep_in_fp32_modules or ()) if self.is_diffusers else set()
            for name, parameter in model.named_parameters():
                if parameter.ndim == 1 or not parameter.any():  # ones and zeros would hide a wrong rounding
                    parameter.data += 0.1 * torch.randn_like(parameter)
                parameter.data = parameter.data.to(torch.float32 if kept & set(name.split(".")) else dtype)
        return model.eval().requires_grad_(False)

    def unprepared(self, device: str) -> nn.Module:
        """The model as its constructor leaves it."""
        cls = self._class()
        with torch.device(device):
            model: nn.Module = cls(**self.config) if self.is_diffusers else cls(cls.config_class(**self.config))
        return model

    def inputs(self, dtype: torch.dtype, device: str) -> dict[str, Any]:
        """The same values on every call and every device. Raises `LookupError` if their layout is not known."""
        cls = self._class()
        if self.is_diffusers:
            defaults = {name: p.default for name, p in inspect.signature(cls.__init__).parameters.items()}
            kind, config = cls.__name__, SimpleNamespace(**defaults | self.config)
        else:
            kind, config = cls.main_input_name, cls.config_class(**self.config)
        if kind not in INPUTS:
            raise LookupError(f"fusenorm cannot make example inputs for a {cls.__name__}")
        inputs = INPUTS[kind](Source(dtype, device), config, self.sizes)
        decodes = "decoder_input_ids" in inspect.signature(cls.forward).parameters and not self.new_tokens
        return inputs | ({"decoder_input_ids": torch.ones(self.sizes.batch, 8).long().to(device)} if decodes else {})

    def run(self, model: Any, inputs: dict[str, Any]) -> tuple[Tensor, ...]:
        """Every tensor that one pass returns. For generation, those are the tokens and each step's logits."""
        with torch.no_grad():
            if not self.new_tokens:
                return tuple(tensors_in(model(**inputs)))
            lengths = {"min_new_tokens": self.new_tokens, "max_new_tokens": self.new_tokens}
            done = model.generate(
                **inputs, **lengths, do_sample=False, output_logits=True, return_dict_in_generate=True
            )
            return done.sequences, *done.logits

    @property
    def is_diffusers(self) -> bool:
        return self.cls.startswith("diffusers.")

    def _class(self) -> Any:
        package, name = self.cls.split(".")
        return getattr(importlib.import_module(package), name)
