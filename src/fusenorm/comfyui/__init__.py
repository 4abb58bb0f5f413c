"""Nodes for ComfyUI, which run a model or a VAE in its fastest way.

    nodes       the two nodes, and the clones that they return
    finding     which modules get a site
    blocks      their sites, and a call of the model with those in place
    whole_calls whether a call is quicker with its sites or without
    deferring   the way of the convolutional VAEs. All else is compiled
    arguments   the calls that other nodes' patches keep stock, and what makes one graph serve all the rest
    layers      what a graph sees of ComfyUI's layers, so that no LoRA changes it
    operators   how it calls them
    status      what a node tells its user
    overlay     attributes that last for one call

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
