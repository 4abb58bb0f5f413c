"""The one interceptor of a module's `forward`, for `patch`, `compile` and ComfyUI.

A module can be run in several ways: its stock code, a rewrite, a compiled graph. They give the same bits, so a site may
take any at any call. It asks its ways in turn, and runs the stock code if all decline.

    site, way, stock   the interceptor, what it asks, and what it falls back to
    slots              where `forward` lives among other libraries' wrappers
    attachment         what a module keeps besides, so that it can be copied
    choosing, timing   which way is the fastest for each kind of call
    passes, steps      whole passes and training steps, timed with and without the ways
    idle, lookout      taking sites out while they gain nothing, under `patch` and under `compile`
    pacing             how long one call of a compiled model may stall
    settings           what chooses PyTorch's kernels, besides a call's arguments
    schedule           on which calls a way is compared with the stock code
    objects, memory    finding the tensors that a call reads and leaves, and saving what it may write to
    outcomes, report   what has become of each way

Nothing here knows a way. `patching`, `compiler` and `replay` offer ways, which `entry` hands out.
"""
