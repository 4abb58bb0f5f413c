"""Writing the Triton kernel of one `Loop`.

A program holds its rows in registers as the tiling's pieces. A value is written once for each piece, as late as it is
needed. It is a full piece, half of one (a `side`), or a column that holds for all pieces (a sum, or a number).
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from ...eager.elementwise import ENTRIES
from ...eager.orders import fp32
from ...kernels.spec import Order, Piece, RowTiling
from .program import BACKWARDS, NORM_BACKWARDS, NORMS, REDUCTIONS, ROWWISE, SOFTMAXES, Frame, Loop

Extent = Literal["column", "half", "full"]
FUNCTION = "chain_kernel"

_TYPES = {
    torch.bfloat16: "tl.bfloat16", torch.float16: "tl.float16", torch.float32: "tl.float32",
    torch.float8_e4m3fn: "tl.float8e4nv", torch.int8: "tl.int8",
}  # fmt: skip
_FUNCTIONS = {"abs": "tl.abs", "rsqrt": "rsqrt", "sqrt": "tl.sqrt_rn", "rint": "libdevice.nearbyint"}
_PACKED = {"add": "+", "sub": "-", "mul": "*"}  # in 16 bits these round as fp32 followed by a cast does, two at a time


class _Text:
    """An `Arithmetic` whose values are the names of variables."""

    def __init__(self) -> None:
        self.dtype, self.lines, self._names = torch.float32, list[str](), dict[str, str]()

    def let(self, expression: str) -> str:
        if expression not in self._names:
            self._names[expression] = name = f"v{len(self._names)}"
            self.lines.append(f"{name} = {expression}")
        return self._names[expression]

    def number(self, value: float) -> str:
        literal = repr(fp32(value)) if math.isfinite(value) else f"float('{value}')"
        return self.let(f"tl.full((1, 1), {literal}, tl.float32)")

    def add(self, a: str, b: str) -> str:
        return self.let(f"{a} + {b}")

    def sub(self, a: str, b: str) -> str:
        return self.let(f"{a} - {b}")

    def mul(self, a: str, b: str) -> str:
        return self.let(f"{a} * {b}")

    def div(self, a: str, b: str) -> str:
        return self.let(f"tl.div_rn({a}, {b})")

    def fma(self, a: str, b: str, c: str) -> str:
        return self.let(f"tl.fma({a}, {b}, {c})")

    def call(self, function: str, *operands: str) -> str:
        return self.let(f"{_FUNCTIONS.get(function, 'libdevice.' + function)}({', '.join(operands)})")

    def if_less(self, a: str, b: str, then: str, otherwise: str) -> str:
        return self.let(f"tl.where({a} < {b}, {then}, {otherwise})")

    def rounded(self, a: str) -> str:
        return self.let(f"{self.cast(a, self.dtype)}.to(tl.float32)")

    def cast(self, a: str, dtype: torch.dtype) -> str:
        return self.let(f"{a}{'.to(tl.int32)' * (dtype == torch.int8)}.to({_TYPES[dtype]})")


class Layout(NamedTuple):
    """What a kernel's source depends on besides its loop. Step 3 reads view "x3", and the first store writes "y0"."""

    tiling: RowTiling
    orders: Sequence[Order]  # of each step that sums
    columns: Mapping[str, Sequence[int]]  # each view's strides along the inner axes
    transposed: Collection[str]  # the views that are read down their columns


class _Writer:
    def __init__(self, loop: Loop, layout: Layout) -> None:
        self.loop, self.m, (tiling, orders, self.columns, self.transposed) = loop, _Text(), layout
        self.tiling, self.steps = tiling, {i: order.step for i, order in zip(loop.sums(), orders, strict=True)}
        self.pieces, self.run = range(len(tiling.held)), run_of(loop)
        self.written: dict[tuple[int, int], str] = {}
        self.reduced: dict[int, tuple[str, ...]] = {}
        self.extents: list[Extent] = []
        self.waits: list[int] = []  # for each step, the last reduction that it depends on, or -1
        for i, step in enumerate(loop.steps):
            self.extents.append(self._extent(i))
            self.waits.append(i if step.op in REDUCTIONS else max((self.waits[a] for a in step.args), default=-1))

    def body(self) -> list[str]:
        self.m.lines.append("place = locate(tl.program_id(0), grid, tiling)")
        for i, _, frame in self.loop.loads():  # what comes from memory, and not from a cache, is asked for first
            if sum(map(len, frame)) == len(self.loop.sizes):
                for piece in self.pieces:
                    self._loaded(i, piece)
        for last in (-1, *(i for i, step in enumerate(self.loop.steps) if step.op in REDUCTIONS)):
            if last >= 0:
                self.reduced[last] = self._reduce(last)
            for piece in self.pieces:
                for n, (i, _, frame) in enumerate(self.loop.stores):
                    extent = self._extent_of(frame)
                    if self.waits[i] == last and (extent != "column" or not piece):
                        block, value = self._addressed(f"y{n}", extent, piece), self._as(extent, i, piece)
                        self.m.lines.append(f"store(y{n}, {block}, {value})")
        return self.m.lines

    def _extent(self, i: int) -> Extent:
        step = self.loop.steps[i]
        if step.op == "load":
            return self._extent_of(step.detail[1])
        if step.op in ("side", "join", *ROWWISE):
            return "half" if step.op == "side" else "full"
        extents = set() if step.op in ("statistic", *REDUCTIONS) else {self.extents[a] for a in step.args}
        return "full" if "full" in extents else "half" if "half" in extents else "column"

    def _extent_of(self, frame: Frame) -> Extent:
        inner = {axis for axes in frame for axis in axes if axis >= self.loop.leading}
        return "column" if not inner else "full" if self.loop.side in (None, *inner) else "half"

    def _block(self, extent: Extent, piece: int) -> str:
        if extent == "column":
            return self.m.let("block_at(place, 0, 1, 1, False)")
        held, parts = self.tiling.held[piece], 1 + (extent == "half")
        start, size, end = (n // parts for n in (held.start, held.size, self.tiling.width))
        return self.m.let(f"block_at(place, {start}, {size}, {end}, {held.ragged})")

    def _addressed(self, view: str, extent: Extent, piece: int) -> str:
        """The block, with each column replaced by its offset in this tensor."""
        block, side = self._block(extent, piece), self.loop.side
        if extent == "column":
            return block
        axes = list(zip(self.loop.inner, self.columns[view], strict=True))
        if extent == "half" and side is not None:
            del axes[side - self.loop.leading]
        return f"({block}[0], {_offset(f'{block}[1]', axes)}, {block}[2])"

    def _loaded(self, i: int, piece: int) -> str:
        return self.m.let(f"load(x{i}, {self._addressed(f'x{i}', self.extents[i], piece)})")

    def _value(self, i: int, piece: int) -> str:
        key = i, piece * (self.extents[i] != "column")
        if key not in self.written:
            self.written[key] = self._compute(*key)
        return self.written[key]

    def _as(self, extent: Extent, i: int, piece: int) -> str:
        """The value, in a shape that broadcasts to this extent."""
        value = self._value(i, piece)
        doubled = (self.extents[i], extent) == ("half", "full")
        return self.m.let(f"joined({value}, {value}, {self.run})") if doubled else value

    def _filled(self, extent: Extent, i: int, piece: int) -> str:
        value = self._as(extent, i, piece)
        return self.m.let(f"filled({value}, {self._block(extent, piece)})") if self.extents[i] == "column" else value

    def _wide(self, value: str, dtype: torch.dtype) -> str:
        if dtype == torch.bfloat16 and any(step.dtype == torch.float16 for step in self.loop.steps):
            return self.m.let(f"widen({value})")
        return value if dtype == torch.float32 else self.m.let(f"{value}.to(tl.float32)")

    def _compute(self, i: int, piece: int) -> str:
        m, step, extent = self.m, self.loop.steps[i], self.extents[i]
        if step.op == "load":
            loaded = self._loaded(i, piece)
            return m.let(f"along_rows({loaded})") if f"x{i}" in self.transposed else loaded
        if step.op == "number":
            number = m.number(float.fromhex(step.detail))
            return number if step.dtype == torch.float32 else m.cast(number, step.dtype)
        if step.op == "side":
            return m.let(f"sides({self._filled('full', step.args[0], piece)}, {self.run})") + f"[{step.detail}]"
        if step.op == "join":
            return m.let(f"joined({', '.join(self._filled('half', a, piece) for a in step.args)}, {self.run})")
        if step.op == "statistic":
            return self.reduced[step.args[0]][int(step.detail)]
        if step.op in SOFTMAXES:
            shifted, (_, *total) = self._shifted(i, piece, self.reduced[i][0]), self.reduced[i]
            is_log = step.op == "log_softmax"
            wide = m.sub(shifted, total[0]) if is_log else m.let(f"share({m.call('exp', shifted)}, {', '.join(total)})")
            return wide if step.dtype == torch.float32 else m.cast(wide, step.dtype)
        if step.op in BACKWARDS:
            wide = self._norms_gradient(i, piece) if step.op in NORM_BACKWARDS else self._softmax_gradient(i, piece)
            return wide if step.dtype == torch.float32 else m.cast(wide, step.dtype)
        if step.op in REDUCTIONS and step.op not in NORMS:
            return self.reduced[i][0]
        operands = [(self._as(extent, a, piece), self.loop.steps[a]) for a in step.args]
        if step.op in _PACKED and all(source.dtype == step.dtype for _, source in operands):
            return m.let(f" {_PACKED[step.op]} ".join(value for value, _ in operands))
        args, m.dtype = [self._wide(value, source.dtype) for value, source in operands], step.dtype
        result = self._normalised(i, *args) if step.op in NORMS else ENTRIES[step.op].forms[step.detail or 0](m, *args)
        return result if step.dtype == torch.float32 else m.cast(result, step.dtype)

    def _normalised(self, i: int, x: str, weight: str | None = None, bias: str | None = None) -> str:
        m, (mean, rstd) = self.m, self.reduced[i]
        y = m.mul(rstd, m.sub(x, mean) if self.loop.steps[i].op == "layer_norm" else x)
        return y if weight is None else m.mul(weight, y) if bias is None else m.fma(weight, y, bias)

    def _norms_operands(self, i: int, piece: int) -> tuple[str, str, str, str | None]:
        """Of a norm's backward, in fp32: the gradient, x less any mean, the reciprocal deviation, and any weight."""
        step = self.loop.steps[i]
        values = [self._filled("full", a, piece) if n < 2 else self._value(a, piece) for n, a in enumerate(step.args)]
        gradient, x, *rest = (self._wide(v, self.loop.steps[a].dtype) for v, a in zip(values, step.args, strict=True))
        centred = self.m.sub(x, rest.pop(0)) if step.op == "layer_norm_backward" else x
        return gradient, centred, rest[0], rest[1] if rest[1:] else None

    def _norms_sums(self, i: int) -> tuple[str, ...]:
        """That of the weighted gradient times the normalised x. For LayerNorm, then that of the first alone."""
        m, products, weighted = self.m, [], []
        for piece in self.pieces:
            gradient, centred, rstd, weight = self._norms_operands(i, piece)
            weighted.append(self._past_the_end(term := m.mul(gradient, weight) if weight else gradient, piece, 0.0))
            products.append(self._past_the_end(m.mul(term, centred), piece, 0.0))
        sums = [(products, rstd), *[(weighted, m.number(1.0))] * (self.loop.steps[i].op == "layer_norm_backward")]
        return tuple(self._sum(i, terms, scale) for terms, scale in sums)

    def _norms_gradient(self, i: int, piece: int) -> str:
        m, (gradient, centred, rstd, weight), width = self.m, self._norms_operands(i, piece), self.tiling.width
        along_x, *constant = self.reduced[i]
        taken = m.mul(m.mul(m.mul(centred, rstd), along_x), m.number(-1.0))
        total = m.fma(gradient, m.mul(m.number(width), weight) if weight else m.number(width), taken)
        return m.mul(m.sub(total, constant[0]) if constant else total, m.mul(m.number(1 / width), rstd))

    def _softmax_terms(self, i: int, piece: int) -> tuple[str, str]:
        """In fp32: the gradient times the result, rounded to their dtype, and the result."""
        step = self.loop.steps[i]
        gradient, y = (self._filled("full", a, piece) for a in step.args)
        return self._wide(self.m.mul(gradient, y), step.dtype), self._wide(y, step.dtype)

    def _softmax_gradient(self, i: int, piece: int) -> str:
        product, y = self._softmax_terms(i, piece)
        return self.m.fma(self.m.mul(y, self.m.number(-1.0)), self.reduced[i][0], product)

    def _reduce(self, i: int) -> tuple[str, ...]:
        m, step = self.m, self.loop.steps[i]
        if step.op in SOFTMAXES:
            return self._softmax_statistics(i)
        if step.op in NORM_BACKWARDS:
            return self._norms_sums(i)
        if step.op == "softmax_backward":
            return (self._sum(i, [self._past_the_end(self._softmax_terms(i, p)[0], p, 0.0) for p in self.pieces]),)
        values = [self._filled("full", step.args[0], piece) for piece in self.pieces]
        if step.op in NORMS:
            state = m.let(f"orders.begin(tiling.rows, order{i})")
            for value, held in self._in_whole_steps(i, values):
                start = f"tl.full((), {held.start}, tl.int32)"
                state = m.let(f"orders.absorb({state}, {value}, {start}, {held.ragged}, order{i})")
            both = m.let(f"moments({state}, {fp32(step.detail)!r}, order{i})")
            return f"{both}[0]", f"{both}[1]"
        terms = [self._term(i, piece, 0.0) for piece in self.pieces]
        if step.op == "amax":
            bits = m.let(f"largest({terms[0]})")
            for term in terms[1:]:
                bits = m.let(f"tl.maximum({bits}, largest({term}))")
            return (m.cast(m.let(f"{bits}.to(tl.float32, bitcast=True)"), step.dtype),)
        return (m.let(f"{self._sum(i, terms)} * factor") if step.op == "mean" else self._sum(i, terms),)

    def _in_whole_steps(self, i: int, values: Sequence[str]) -> list[tuple[str, Piece]]:
        """The pieces of a row, joined and padded with zeros where they are smaller than a step of the order."""
        size, width, parts = self.tiling.held[0].size, self.tiling.width, list(values)
        if size >= self.steps[i]:
            return list(zip(parts, self.tiling.held, strict=True))
        while size < self.steps[i]:
            parts += [self.m.let(f"tl.zeros_like({parts[-1]})")] * (len(parts) % 2)
            parts = [self.m.let(f"side_by_side({a}, {b})") for a, b in zip(parts[::2], parts[1::2], strict=True)]
            size *= 2
        return [(part, Piece(n * size, size, (n + 1) * size > width)) for n, part in enumerate(parts)]

    def _term(self, i: int, piece: int, filler: float) -> str:
        """A piece of what step i reduces, in fp32, with the filler past the row's end."""
        (x,) = self.loop.steps[i].args
        return self._past_the_end(self._wide(self._filled("full", x, piece), self.loop.steps[x].dtype), piece, filler)

    def _past_the_end(self, term: str, piece: int, filler: float) -> str:
        if not self.tiling.held[piece].ragged:
            return term
        return self.m.let(f"tl.where({self._block('full', piece)}[2], {term}, {self.m.number(filler)})")

    def _sum(self, i: int, terms: Sequence[str], scale: str | None = None) -> str:
        state = self.m.let(f"orders.begin(tiling.rows, order{i})")
        for term, _ in self._in_whole_steps(i, terms):
            absorbing = f"absorb_scaled({state}, {term}, {scale}" if scale else f"absorb_terms({state}, {term}"
            state = self.m.let(f"{absorbing}, order{i})")
        return self.m.let(f"total_of({state}, order{i})")

    def _shifted(self, i: int, piece: int, top: str) -> str:
        return self.m.sub(self._term(i, piece, -math.inf), top)

    def _softmax_statistics(self, i: int) -> tuple[str, ...]:
        """The row's maximum. Then the logarithm of its sum, or the further arguments of `share`."""
        m, op = self.m, self.loop.steps[i].op
        top = self._over_pieces("tl.maximum", "greatest", [self._term(i, piece, -math.inf) for piece in self.pieces])
        if op == "safe_softmax":  # a row of -inf then has parts of zero, and is given a sum of 1
            top = m.let(f"tl.maximum({top}, {m.number(torch.finfo(torch.float32).min)})")
        total = self._sum(i, parts := [m.call("exp", self._shifted(i, piece, top)) for piece in self.pieces])
        if op == "log_softmax":
            return top, m.call("log", total)
        one, keys = m.number(1.0), [m.let(f"order_key({part})") for part in parts]
        total = m.if_less(total, one, one, total) if op == "safe_softmax" else total
        return top, total, m.div(one, total), m.let(f"is_tiny({self._over_pieces('tl.minimum', 'tl.min', keys)})")

    def _over_pieces(self, pairwise: str, reduce: str, values: Sequence[str]) -> str:
        """Pieces of one size are combined before any lanes are."""
        by_size = defaultdict[int, list[str]](list)
        for held, value in zip(self.tiling.held, values, strict=True):
            by_size[held.size].append(value)
        return self._folded(
            pairwise, [self.m.let(f"{reduce}({self._folded(pairwise, own)})") for own in by_size.values()]
        )

    def _folded(self, function: str, values: Sequence[str]) -> str:
        return functools.reduce(lambda a, b: self.m.let(f"{function}({a}, {b})"), values)


def source_of(loop: Loop, layout: Layout) -> str:
    """The kernel takes the views, then a grid, the factor of `mean`, the tiling, and the orders."""
    parameters = [*layout.columns, "grid", "factor", "tiling", *(f"order{i}" for i in loop.sums())]
    head = f"@triton.jit\ndef {FUNCTION}({', '.join(parameters)}):\n"
    return head + "".join(f"    {line}\n" for line in _Writer(loop, layout).body())


def run_of(loop: Loop) -> int:
    """How many neighbouring columns are on the same side."""
    return 1 if loop.side is None else math.prod(loop.inner[loop.side - loop.leading + 1 :])


def _offset(column: str, axes: Sequence[tuple[int, int]]) -> str:
    """An expression for where a column lies, given the size and the stride of each axis of the row."""
    merged: list[Any] = []
    for size, stride in axes:
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    if sum((size - 1) * stride for size, stride in merged) >= 2**31:
        column = f"{column}.to(tl.int64)"
    terms, below = [], 1
    for n, (size, stride) in reversed(list(enumerate(merged))):
        if stride:
            terms.append(column + f" // {below}" * (below > 1) + f" % {size}" * (n > 0) + f" * {stride}" * (stride > 1))
        below *= size
    return " + ".join(terms) or f"{column} * 0"
