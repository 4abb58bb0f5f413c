"""The text that tells an operator which call to make. Exported programs store it, so old texts must stay valid.

It reads like Python: `rope(x, cos, sin, op='norm_rope', norm=None, interleaved=True, ...)`. That is the operation, the
operands that were given, in order, and the options. An option that is left out has its default.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..norm import FUSABLE

_NAMES: dict[str, Any] = {"inf": math.inf, "nan": math.nan} | {cls.__name__: cls for cls in FUSABLE}


class Parsed(NamedTuple):
    operation: str
    fields: list[str]
    options: dict[str, Any]


def text_of(operation: str, fields: Sequence[str], options: Mapping[str, Any]) -> str:
    """Raises `TypeError` for an option that is not a plain value."""
    return f"{operation}({', '.join([*fields, *(f'{name}={_written(value)}' for name, value in options.items())])})"


def parse(text: str) -> Parsed:
    """Nothing in the text is run. Raises `ValueError` if it is not one that `text_of` gives."""
    try:
        call: Any = ast.parse(text, mode="eval").body
        return Parsed(call.func.id, [name.id for name in call.args], {k.arg: _read(k.value) for k in call.keywords})
    except (AttributeError, SyntaxError) as error:
        raise ValueError(str(error)) from error


def _written(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_written, value))}{',' * (len(value) == 1)})"
    if value is None or type(value) in (bool, int, str):
        return repr(value)
    if isinstance(value, float):
        return repr(float(value))
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, type) and value in FUSABLE:
        return value.__name__
    raise TypeError(f"an option is a {type(value).__name__}")


def _read(node: ast.expr) -> Any:
    if isinstance(node, ast.Tuple):
        return tuple(map(_read, node.elts))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_read(node.operand)
    if not isinstance(node, ast.Name):
        return ast.literal_eval(node)
    if isinstance(dtype := vars(torch).get(node.id), torch.dtype):
        return dtype
    if node.id not in _NAMES:
        raise ValueError(f"{node.id} is not known")
    return _NAMES[node.id]
