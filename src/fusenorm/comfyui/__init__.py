"""Nodes for ComfyUI, which run a model or a VAE on the exact back end.

    nodes     the two nodes, and the clones that they return
    blocks    which modules are compiled, and a call of one
    layers    what a graph sees of ComfyUI's layers, so that no LoRA or offloading changes it
    overlay   attributes that last for one call

All branches of a workflow share one `nn.Module`, so nothing stays on it between calls. Nothing here imports ComfyUI,
and Dynamo is not imported until a node's result is run.
"""

from .nodes import CompileModel, CompileVAE

NODE_CLASS_MAPPINGS = {"FusenormCompileModel": CompileModel, "FusenormCompileVAE": CompileVAE}
NODE_DISPLAY_NAME_MAPPINGS = {
    "FusenormCompileModel": "Compile Model (fusenorm)",
    "FusenormCompileVAE": "Compile VAE (fusenorm)",
}

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
