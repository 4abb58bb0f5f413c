"""The names that a function's code uses, line by line. This is the one place that knows CPython's instructions."""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import Literal, NamedTuple

_OUTWARD = {"STORE_GLOBAL": "sets", "DELETE_GLOBAL": "deletes", "STORE_ATTR": "sets", "DELETE_ATTR": "deletes"}


class Use(NamedTuple):
    """A variable and the attributes that are taken of it in a row, as in `torch.nn.functional.rms_norm`.

    An "import" has the module's name. What is "unseen" has in its place the reason why it cannot be followed.
    """

    line: int | None
    scope: Literal["global", "free", "local", "import", "unseen"]
    name: str
    attributes: tuple[str, ...] = ()


@functools.lru_cache(maxsize=1024)
def uses_in(code: CodeType) -> list[Use]:
    """In the order of evaluation, so a call's first argument follows its function."""
    uses: list[Use] = []
    starts, line, chained = dict(dis.findlinestarts(code)), None, False
    for instruction in dis.get_instructions(code):
        op, name, line = instruction.opname, instruction.argval, starts.get(instruction.offset, line)
        if op == "EXTENDED_ARG":
            continue
        follows, chained = chained, True
        if op in ("LOAD_GLOBAL", "LOAD_NAME"):
            uses.append(Use(line, "global", name))
        elif op == "LOAD_DEREF" or ("LOAD_FAST" in op and "CLEAR" not in op):
            names = name[op.startswith("STORE") :] if isinstance(name, tuple) else [name]  # 3.13 joins two in one
            uses += [Use(line, "free" if each in code.co_freevars else "local", each) for each in names]
        elif op in ("LOAD_ATTR", "LOAD_METHOD") and name in ("__class__", "__dict__"):
            uses.append(Use(line, "unseen", f"it reads {name}"))
        elif op in ("LOAD_ATTR", "LOAD_METHOD") and follows:
            uses[-1] = uses[-1]._replace(attributes=(*uses[-1].attributes, name))
        else:
            chained = False
            own = op == "STORE_ATTR" and follows and uses[-1][1:] == ("local", "self", ())  # the proxy sees that
            if op == "IMPORT_NAME":
                uses.append(Use(line, "import", name))
            elif op == "MATCH_CLASS":
                uses.append(Use(line, "unseen", "it matches a class"))
            elif (op in _OUTWARD and not own) or (op == "STORE_DEREF" and name in code.co_freevars):
                uses.append(Use(line, "unseen", f"it {_OUTWARD.get(op, 'sets')} {name}"))
    return uses
