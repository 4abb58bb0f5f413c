"""The one interceptor of a module's `forward`, for `patch`, `compile` and ComfyUI.

A module can be run in several ways: its stock code, a rewrite, a compiled graph. They give the same bits, so a site may
take any at any call. It asks its ways in turn, and runs the stock code if all decline.

    site, way, stock   the interceptor, what it asks, and what it falls back to
    slots              where `forward` lives among other libraries' wrappers
    attachment         what a module keeps besides, so that it can be copied
    schedule           on which calls a way is compared with the stock code
    objects, memory    finding the tensors that a call reads and leaves, and saving what it may write to
    outcomes, report   what has become of each way

Nothing here knows a rewrite or the compiler. `patching` and `compiler` each offer ways, and `entry` chooses among them.
"""
