"""The operations, one in each folder. Each defines an `Operation`, which is all that `dispatch` knows of it.

Every folder has these files, and each of them imports only from those below it:

    functions.py  what callers call: it packs the arguments and calls `dispatch`
    plan.py       the paths ("kernel", "split" and "torch"), and the `Operation`
    launch.py     from shapes and strides to a `Launch`
    operands.py   the operands, the options and their checks
    kernel.py     the Triton kernel, which is imported at its first compile

Some also have `trial.py` (the self-check), `tiling.py` (launch shapes) or `spec.py` (compile-time options).
An `__init__.py` holds no code that the operations need, because the exported Solution replaces each with an empty one.
"""

from ..dispatch import library  # noqa: F401 - it registers the torch.library operators
from .channel.functions import channel_norm
from .group.functions import group_norm
from .rope import by_axes  # noqa: F401 - an exported program may call its operation
from .rope.functions import norm_rope
from .row.functions import add_norm_modulate, gated_add, norm_modulate
from .weight.functions import weight_norm

__all__ = ["add_norm_modulate", "channel_norm", "gated_add", "group_norm", "norm_modulate", "norm_rope", "weight_norm"]
