"""A model with random weights and example inputs, for the benchmark, the demo, `verify` and the tests."""

from __future__ import annotations

import importlib
import inspect
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..recognition.blocks import repeated_blocks
from .autoencoders import GEOMETRIES, Geometry, decode_inputs, encode_inputs
from .case import tensors_in
from .inputs import INPUTS, Sizes, Source


@dataclass(frozen=True)
class Example:
    name: str
    cls: str  # "diffusers.Name" or "transformers.Name"
    config: dict[str, Any] = field(hash=False)
    sizes: Sizes = field(default_factory=Sizes)
    new_tokens: int = 0  # if set, a pass generates this many
    method: Literal["forward", "decode", "encode"] = "forward"  # which one a pass calls
    attributes: dict[str, Any] = field(default_factory=dict, hash=False)  # set on the model, such as `use_tiling`
    dtype: torch.dtype = torch.bfloat16  # in which the benchmark runs it
    compiled: bool = True  # whether the benchmark also times `torch.compile` of a diffusers model
    exact: Literal["", "exact", "backend"] = ""  # the contender for fusenorm's compiler, if it has one
    needs: tuple[str, ...] = ()  # packages that only the `field` extra installs

    def build(self, dtype: torch.dtype, device: str) -> Any:
        """The model, with the dtypes that `from_pretrained` gives: buffers and a few modules stay fp32."""
        cls = self._class()
        with torch.random.fork_rng([torch.cuda.current_device()] if device == "cuda" else []):
            torch.manual_seed(0)
            model = self.unprepared(device)
            kept = set(getattr(cls, "_keep_in_fp32_modules", None) or ()) if self.is_diffusers else set()
            for name, parameter in model.named_parameters():
                if parameter.ndim == 1 or not parameter.any():  # ones and zeros would hide a wrong rounding
                    parameter.data += 0.1 * torch.randn_like(parameter)
                parameter.data = parameter.data.to(torch.float32 if kept & set(name.split(".")) else dtype)
        vars(model).update(self.attributes)
        return model.eval().requires_grad_(False)

    def unprepared(self, device: str) -> nn.Module:
        """The model as its constructor leaves it."""
        cls = self._class()
        with torch.device(device):
            model: nn.Module = cls(**self.config) if self.is_diffusers else cls(cls.config_class(**self.config))
        return model

    def inputs(self, dtype: torch.dtype, device: str) -> dict[str, Any]:
        """The same values on every call and every device. Raises `LookupError` if their layout is not known."""
        cls, config, new = self._class(), self._whole_config(), Source(dtype, device)
        if self.method == "decode":
            return decode_inputs(new, config, self.sizes, self.geometry)
        if self.method == "encode":
            return encode_inputs(new, self.sizes, self.geometry)
        kind = cls.__name__ if self.is_diffusers else cls.main_input_name
        if kind not in INPUTS:
            raise LookupError(f"fusenorm cannot make example inputs for a {cls.__name__}")
        inputs = INPUTS[kind](new, config, self.sizes)
        decodes = "decoder_input_ids" in inspect.signature(cls.forward).parameters and not self.new_tokens
        return inputs | ({"decoder_input_ids": torch.ones(self.sizes.batch, 8).long().to(device)} if decodes else {})

    def run(self, model: Any, inputs: dict[str, Any]) -> tuple[Tensor, ...]:
        """Every tensor that one pass returns.

        An encode gives its distribution's parameters, and generation gives the tokens and each step's logits.
        """
        if "decoder_inject_noise" in self.config:  # LTX draws it from the global generator
            torch.manual_seed(0)
        with torch.no_grad():
            if self.method == "encode":
                return (model.encode(**inputs).latent_dist.parameters,)
            if not self.new_tokens:
                return tuple(tensors_in((model.decode if self.method == "decode" else model)(**inputs)))
            lengths = {"min_new_tokens": self.new_tokens, "max_new_tokens": self.new_tokens}
            done = model.generate(
                **inputs, **lengths, do_sample=False, output_logits=True, return_dict_in_generate=True
            )
            return done.sequences, *done.logits

    def compiled_by_pytorch(self, model: Any) -> None:
        """As diffusers' `compile_repeated_blocks` does."""
        for block in repeated_blocks(model).values():
            block.compile(dynamic=False)

    @property
    def is_diffusers(self) -> bool:
        """Or built as diffusers' models are, from keyword arguments."""
        return not self.cls.startswith("transformers.")

    @property
    def geometry(self) -> Geometry:
        """An autoencoder's."""
        return GEOMETRIES[self._class().__name__](self._whole_config())

    def _whole_config(self) -> Any:
        """With the class's defaults filled in."""
        cls = self._class()
        if not self.is_diffusers:
            return cls.config_class(**self.config)
        defaults = {name: p.default for name, p in inspect.signature(cls.__init__).parameters.items()}
        return SimpleNamespace(**defaults | self.config)

    def _class(self) -> Any:
        package, _, name = self.cls.rpartition(".")
        return getattr(importlib.import_module(package), name)
