"""Custom nodes for `test_server.py`, which has no text encoder, and compares results by their hashes."""

import hashlib

import comfy.model_management
import torch
from comfy.nested_tensor import NestedTensor


class Inputs:
    FUNCTION, RETURN_TYPES = "run", ("CONDITIONING", "LATENT")

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"width": ("INT", {}), "shapes": ("STRING", {})}}

    def run(self, width, shapes):
        torch.manual_seed(0)
        latents = [torch.randn([*map(int, shape.split())]) for shape in shapes.split(",")]
        conditioning = [[torch.randn(1, 5, width), {"pooled_output": torch.randn(1, width)}]]
        return conditioning, {"samples": NestedTensor(latents) if latents[1:] else latents[0]}


class Hash:
    FUNCTION, RETURN_TYPES, OUTPUT_NODE = "run", (), True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"result": ("*", {})}}

    def run(self, result):
        t = result["samples"] if isinstance(result, dict) else result
        t = torch.cat([part.flatten() for part in (t.unbind() if t.is_nested else [t])]).float().cpu()
        assert t.isfinite().all() and t.std() > 0
        return {"ui": {"hash": [hashlib.sha256(t.numpy().tobytes()).hexdigest()]}}


def load_no_weight_of_minimax(self, budget=0, load=comfy.model_management.LoadedModel.model_load, **options):
    """As in low-VRAM mode, which ComfyUI does not enter on a CPU."""
    return load(self, 0.1 if type(self.model.model).__name__ == "MiniMaxH3" else budget, **options)


comfy.model_management.LoadedModel.model_load = load_no_weight_of_minimax
NODE_CLASS_MAPPINGS = {"Inputs": Inputs, "Hash": Hash}
