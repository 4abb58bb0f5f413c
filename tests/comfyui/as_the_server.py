"""What ComfyUI's `main.py` does for memory on an NVIDIA GPU. Import this before PyTorch."""

import os

import comfy_aimdo.control
from comfy.cli_args import args

args.cuda_malloc = "cudaMallocAsync" in os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
IS_LOADED = comfy_aimdo.control.init(nvml_pressure=True)


def start_dynamic_vram(device):
    """Returns "on", or what stopped it."""
    import comfy.memory_management
    import comfy.model_patcher

    if device.type != "cuda":
        return "it needs a GPU"
    if not IS_LOADED:
        return "comfy-aimdo's library did not load"
    if not comfy_aimdo.control.init_devices([device.index]):
        return "comfy-aimdo could not start on the device"
    comfy_aimdo.control.set_log_info()  # or it would call Python's logging at every allocation
    comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
    comfy.memory_management.aimdo_enabled = True
    return "on"


def after_a_node():
    import comfy.memory_management
    import comfy.model_management
    import comfy.model_prefetch
    import comfy_aimdo.model_vbar

    if comfy.memory_management.aimdo_enabled:
        comfy.model_management.reset_cast_buffers()
        comfy.model_prefetch.cleanup_prefetch_queues()
        comfy_aimdo.model_vbar.vbars_reset_watermark_limits()
