"""The compiled way, and the "fusenorm" back end of `torch.compile`: Dynamo and Inductor, with eager's bits.

    blocks          the way that a site is offered: how a call reaches Dynamo
    tracing/        how Dynamo is run, what it is refused, and the gate through which a frame falls back to its Python
    backend         compiles each graph
    passes/         rewrite its ATen operators. `allow_list` says what may be fused, and all else stays ATen's kernel
    inductor        fuses the rest of the allow-list, allocates and schedules, while `parallel_build` builds the chains
    lowerings/      the loop that Inductor is given for each operator of the list
    strengths       keeps a float that changes, such as a LoRA's strength, an input of the graph
    shared_casts    gives it the casts of its weights that autocast keeps for all their readers
    background      has a worker compile it, from its `description` and through `building`
    graph           a call of a compiled graph: whether it runs, is checked, or leaves the call to the user's Python
    checking/       compares it with that Python
    autograd/       makes its node of autograd's graph behave as eager's nodes do

The refusals and the allow-list are the guarantee, and the check is the net. Importing this package alone imports
neither Dynamo nor Inductor.
"""

from __future__ import annotations

import functools
import importlib

WORKERS_MODULE = f"{__name__}.building"  # what a worker imports before it can compile a graph


@functools.cache
def import_failure() -> str | None:
    """Why nothing can be compiled in this process, if so. The first call takes seconds."""
    try:
        importlib.import_module(f"{__name__}.tracing.scope")
    except (AttributeError, ImportError) as error:
        return f"this release of PyTorch lacks what fusenorm needs of Dynamo: {error}"
    except OSError as error:
        return f"PyTorch's compiler cannot start: {error}"
    return None
