"""ComfyUI's own code for dynamic VRAM, which it keeps from a CPU, on buffers that stand in for comfy-aimdo's."""

import contextlib
from unittest import mock

import comfy.model_prefetch
import comfy.ops
import comfy.pinned_memory
import comfy_aimdo.model_vbar
import comfy_aimdo.torch
import torch
from comfy.memory_management import vram_aligned_size
from comfy.model_patcher import LowVramPatch
from real_comfy import management

ELSEWHERE = torch.device("cpu", 0)  # not equal to a weight's device


def load(model, patches):
    """No weight is resident yet. `patches` are those of a patcher with a LoRA."""
    for name, layer in model.named_modules():
        if hasattr(layer, "comfy_cast_weights"):
            layer.comfy_cast_weights, layer.seed_key = True, name
            if layer.weight is not None:
                layer._v = torch.empty(vram_aligned_size([layer.weight, layer.bias]), dtype=torch.uint8)
                layer._v_signature, key = None, f"{name}.weight"
                layer.weight_lowvram_function = LowVramPatch(key, patches) if key in patches else None


@contextlib.contextmanager
def dynamic_vram(patcher, fitting=1.0):
    """This share of the layers, the first ones, can stay resident. Yields the pins that have not been released."""
    layers, pins = [layer for layer in patcher.model.modules() if hasattr(layer, "comfy_cast_weights")], []
    cast, is_cpu = comfy.ops.cast_bias_weight, management.is_device_cpu

    def fault(buffer):
        if not any(vars(layer).get("_v") is buffer for layer in layers[: int(fitting * len(layers))]):
            return None
        pins.append(id(buffer))
        return b"resident"

    def cast_elsewhere(s, input=None, dtype=None, device=None, **options):
        return cast(s, input, dtype, ELSEWHERE, **options)

    replacements = [
        (comfy_aimdo.model_vbar, "vbar_fault", fault),
        (comfy_aimdo.model_vbar, "vbar_unpin", lambda buffer: pins.remove(id(buffer))),
        (comfy_aimdo.torch, "aimdo_to_tensor", lambda buffer, device: buffer),
        (comfy.pinned_memory, "get_pin", lambda *args, **kwargs: None),
        (comfy.pinned_memory, "pin_memory", lambda *args, **kwargs: None),
        (comfy.model_prefetch, "make_prefetch_queue", lambda queue, *rest: [None, *queue, None]),
        (management, "ensure_pin_registerable", lambda size: None),
        (management, "is_device_cpu", lambda device: device != ELSEWHERE and is_cpu(device)),
        (comfy.ops, "cast_bias_weight", cast_elsewhere),
    ]
    with contextlib.ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield pins
