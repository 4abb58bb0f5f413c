"""Hypothesis strategies for calls of the operations.

A configuration holds what a compiled kernel depends on: the width, dtypes, options and kinds of strides. A `Case` adds
what it does not: sizes, addresses and values. Compiling is what costs on a GPU, so each configuration runs many cases.
"""

import math
import operator
import random
from functools import partial
from typing import NamedTuple

import torch
from guarded import Guards
from hypothesis import strategies as st
from support import BF16, DEVICE, DTYPES, FP16, FP32, GPU, KINDS

from fusenorm.norm import ModuleRMSNorm, NarrowedNorm, Norm, RoundedNorm

# Each width has self-checks of its own to compile, and the wide ones compile slowly.
ODD = [1, 3, 7, 33, 130]  # most norms take the split path
NARROW = [4, 12, 64, 72, 80, 100, 128, 256]
WIDTHS = [*NARROW, 260, 516, 576, 1000, 1152, 1536, 2240, 3072] * 4 + ODD * 2 + [5376, 8164, 16900] * GPU
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, -6e-8, 1e18, 65504.0, -3e38]
MAGNITUDES = [1.0, 1.0, 1.0, 0.0, -0.0, 1e-40, 1e-20, 1e-6, 300.0, 1e18, 1e20]


class Layout(NamedTuple):
    """An operand, against a full shape."""

    dtype: torch.dtype
    spans: tuple[bool, ...]  # the last dimensions, and whether it has more than one entry along each
    order: tuple[int, ...]  # its dimensions from the fastest on
    gaps: tuple[int, ...]  # unused entries at the end of each
    step: int = 1  # along the fastest
    start: int = 0  # elements past a multiple of 16 bytes
    expanded: bool = False  # what it does not span has its full size and a stride of 0

    def strides(self, shape):
        strides, stride = [0] * len(shape), self.step
        for d in self.order:
            strides[d], stride = stride, stride * (max(shape[d], 1) + self.gaps[d])
        return strides


class NormRecipe(NamedTuple):
    cls: type
    kind: str
    weight: Layout | None
    bias: Layout | None
    upcast: bool
    unit_offset: bool


class Sizes(NamedTuple):
    """What the leading dimensions of a configuration's cases have in common."""

    varied: tuple[bool, ...]  # the others are 1
    long: int  # the dimension that has most of the rows
    even: bool  # that one is a multiple of 8
    few: bool  # there are so few rows that the written-out order depends on their number


class Row(NamedTuple):
    op: str
    width: int
    sizes: Sizes
    operands: dict[str, Layout | tuple[Layout, Layout]]
    index: Layout | None
    norm: NormRecipe | None
    options: dict[str, object]
    outputs: dict[str, Layout | str]  # a view of its own, or the name of an operand


class Rope(NamedTuple):
    heads: int
    size: int
    pairs: int
    sizes: Sizes
    operands: dict[str, Layout]
    norm: NormRecipe | None
    options: dict[str, object]
    outputs: dict[str, Layout | str]


class Weight(NamedTuple):
    counts: range  # of norms
    others: tuple[int, ...]  # the sizes that a norm is taken over
    dim: int
    v: Layout
    g: Layout
    w_grad: Layout | None


class Gradient(NamedTuple):
    call: Row | Rope
    needed: list[bool]  # for each floating-point tensor in turn: whether it needs a gradient
    incoming: list[Layout | None]  # for each result


def one_in(n):
    return st.sampled_from([False] * (n - 1) + [True])


@st.composite
def dtypes(draw, fp64=True):
    """A strategy for the dtypes of one call's operands."""
    usual = draw(st.sampled_from([FP32, BF16, FP32, FP16] * 10 + [torch.float64] * fp64))
    return st.sampled_from([usual] * 3 + DTYPES) if draw(one_in(3)) else st.just(usual)


@st.composite
def layouts(draw, dtype, spans, odd=3, expanded=False):
    """One in `odd` is not contiguous and aligned."""
    order, dtype = tuple(reversed(range(len(spans)))), draw(dtype)
    if not draw(one_in(odd)):
        return Layout(dtype, spans, order, (0,) * len(spans), expanded=expanded)
    order = tuple(draw(st.permutations(order))) if draw(st.booleans()) else order
    gaps = tuple(draw(st.sampled_from([0, 0, 8, 1, 3])) for _ in spans)
    step, start = draw(st.sampled_from([1] * 5 + [2, 3])), draw(st.sampled_from([0] * 5 + [1, 2, 4]))
    return Layout(dtype, spans, order, gaps, step, start, expanded)


@st.composite
def broadcast(draw, dtype, rank, least_rank=0):
    """An operand that lacks some of the dimensions."""
    rank = draw(st.integers(least_rank, rank)) if draw(one_in(3)) else rank
    spans = (*(draw(st.booleans()) for _ in range(rank - 1)), not draw(one_in(10)))[:rank]
    return draw(layouts(dtype, spans, expanded=draw(one_in(6))))


@st.composite
def streams(draw, dtype, rank):
    layout = draw(broadcast(dtype, rank, rank) if draw(one_in(8)) else layouts(dtype, (True,) * rank, odd=2))
    return layout._replace(expanded=layout.expanded or not layout.spans[-1])  # it has the norm's width


@st.composite
def norms(draw, dtype):
    kind, vector = draw(st.sampled_from(KINDS)), layouts(dtype, (True,), odd=5)
    weight = None if draw(one_in(3)) else draw(vector)
    bias = draw(vector) if kind != "rms" and draw(one_in(2 if weight else 8)) else None
    special = {"layer": RoundedNorm, "rms": ModuleRMSNorm, "rms_unfused": NarrowedNorm if weight else RoundedNorm}
    cls = special[kind] if draw(one_in(5)) else Norm
    if cls is NarrowedNorm:
        return NormRecipe(cls, kind, weight, bias, False, False)
    return NormRecipe(cls, kind, weight, bias, cls is RoundedNorm or draw(one_in(4)), bool(weight) and draw(one_in(5)))


@st.composite
def sizes(draw, rank):
    long = draw(st.integers(0, max(rank - 1, 0)))
    varied = tuple(d == long or not draw(one_in(4)) for d in range(rank))
    return Sizes(varied, long, draw(one_in(3)), draw(one_in(8)))


@st.composite
def outputs(draw, names, rank, inputs):
    chosen = {}
    for name in names:
        where = draw(st.sampled_from(["new", "new", "view", "input"]))
        if where == "view":
            chosen[name] = draw(layouts(st.none(), (True,) * rank, odd=2))
        elif where == "input":
            chosen[name] = draw(st.sampled_from([other for other in inputs if other not in chosen.values()]))
    return chosen


@st.composite
def row_configurations(draw, op, widths=WIDTHS, fp64=True):
    dtype, indexed = draw(dtypes(fp64)), draw(one_in(4))
    rank = draw(st.sampled_from([3, 3, 3, 4] if indexed else [2, 2, 3, 3, 3, 3, 4, 4, 5, 1]))
    names = ["x"] if op == "norm_modulate" else ["residual", "x"]
    operands = {name: draw(streams(dtype, rank)) for name in names}
    table = term = broadcast(dtype, 3 if indexed else rank)
    if indexed:
        table = st.tuples(st.booleans(), st.just(True), one_in(10).map(operator.not_)).flatmap(partial(layouts, dtype))
    for name in ["gate"] * (op != "norm_modulate") + ["scale", "shift"] * (op != "gated_add"):
        if not draw(one_in(4)):
            operands[name] = tuple(draw(st.permutations([draw(table), draw(term)]))) if draw(one_in(5)) else draw(table)
    integers = st.sampled_from([torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool])
    index = draw(layouts(integers, (draw(st.booleans()), not draw(one_in(10))))) if indexed else None
    norm = None if op == "gated_add" or draw(one_in(8)) else draw(norms(dtype))
    options = {"rounding": "once" if draw(one_in(3)) else "eager"}
    if op == "norm_modulate":  # on a CPU, PyTorch rounds a number such as 0.3 to 16 bits first
        options["scale_offset"] = draw(st.sampled_from([1.0, 1.0, 0, -0.5, 0.3 if GPU else 2]))
    written = draw(outputs(["out", "residual_out"][: 1 + (op == "add_norm_modulate")], rank, names * 3 + [*operands]))
    return Row(op, draw(st.sampled_from(widths)), draw(sizes(rank - 1)), operands, index, norm, options, written)


@st.composite
def rope_configurations(draw, widths=WIDTHS, fp64=True):
    dtype, across = draw(dtypes(fp64)), draw(one_in(3))
    if across:
        width = draw(st.sampled_from([n for n in widths if n > 1]))
        size = draw(st.sampled_from([n for n in range(2, 257) if width % n == 0 and width // n <= 72] or [width]))
        heads = width // size
    else:
        size = draw(st.sampled_from([*NARROW * 2, *ODD[1:], 576]))
        heads = draw(st.sampled_from([1, 2, 3, 5, 8, *[24, 72] * GPU]))
    pairs = draw(st.integers(1, size // 2)) if draw(one_in(3)) else size // 2
    arithmetic, angles = draw(st.sampled_from(["separate", "complex", "addcmul"])), dtype
    if arithmetic == "complex":
        angles = st.just(draw(st.sampled_from([FP32, FP32, FP16])))
    elif draw(st.booleans()):
        angles = st.just(FP32)
    x = draw(streams(dtype, 4))._replace(expanded=True)
    cos = draw(broadcast(angles, 4, 1))
    cos = cos._replace(spans=(*cos.spans[:-1], True))
    operands = {"x": x, "cos": cos, "sin": draw(broadcast(angles, 4, 1)) if draw(one_in(3)) else cos}
    options = {"interleaved": draw(st.booleans()), "across_heads": across, "arithmetic": arithmetic}
    norm = None if draw(one_in(5)) else draw(norms(dtype))
    return Rope(heads, size, pairs, draw(sizes(2)), operands, norm, options, draw(outputs(["out"], 4, ["x"])))


@st.composite
def weight_configurations(draw):
    long = [(1100,), (50, 101), *[(8192,), (20001,), (7, 5003)] * GPU]
    others = draw(st.sampled_from([(), (1,), (7,), (1, 7), (300,), (8, 3, 24), (64, 16), (1000,)] * 2 + long))
    # Kernels are shared between counts that round up to one power of two.
    counts = [range(1, 2), range(3, 4), range(5, 8, 2), range(17, 32, 2), range(40, 65, 8), range(257, 512, 2)]
    most = (2**22 if GPU else 2**13) // math.prod(others)
    counts = draw(st.sampled_from([c for c in [*counts, range(1032, 2049, 8)] if c[-1] <= max(most, 3)][: 5 + 2 * GPU]))
    dim = draw(st.sampled_from([0, len(others)] * 6 + [-1, len(others) // 2]))
    dtype, spans = st.just(draw(st.sampled_from([FP32, *DTYPES]))), (True,) * (len(others) + 1)
    w_grad = draw(streams(dtype, len(spans)))._replace(expanded=True) if draw(st.booleans()) else None
    return Weight(counts, others, dim, draw(layouts(dtype, spans)), draw(layouts(dtype, (True,))), w_grad)


@st.composite
def gradient_configurations(draw, op):
    widths = [n for n in WIDTHS if n <= 8164]
    call = draw(rope_configurations(widths, False) if op == "norm_rope" else row_configurations(op, widths, False))
    needed = [draw(st.booleans()) or draw(one_in(3)) for _ in range(10)]
    if op == "norm_rope" and not draw(one_in(6)):
        needed[1:3] = False, False  # or PyTorch would compute the gradients
    layout = streams(st.none(), len(call.operands["x"].spans)).map(lambda layout: layout._replace(expanded=True))
    incoming = [draw(layout) for _ in range(1 + (op == "add_norm_modulate"))]
    if len(incoming) > 1 and draw(one_in(3)):
        incoming[draw(st.booleans())] = None
    return Gradient(call, needed, incoming)


class Case:
    """The sizes, addresses and values of one call. Without `special`, even a short row is well conditioned."""

    def __init__(self, seed, special=True):
        self.random, self.guards, self.special = random.Random(seed), Guards(), special
        self.generator = torch.Generator(DEVICE).manual_seed(seed)
        self.flavour = self.random.choice(["plain", "plain", "special", "magnitudes"]) if special else "plain"

    def leading(self, sizes, width):
        shape = [self.random.choice([2, 2, 3, 5][: 3 + GPU]) if varied else 1 for varied in sizes.varied]
        if sizes.few or not shape or (not GPU and (width > 1000 or len(shape) > 3)):  # the interpreter is slow
            return [2 if d == sizes.long or (n > 1 and d == 0) else 1 for d, n in enumerate(shape)]
        shape[sizes.long] = 1
        most = min(600, 2**20 // width // math.prod(shape)) if GPU else 24 // math.prod(shape) // (1 + width // 256)
        lengths = [n for n in range(17 if GPU else 2, max(most, 33 if GPU else 3)) if (n % 8 == 0) == sizes.even]
        shape[sizes.long] = 0 if self.random.random() < 0.01 else self.random.choice(lengths or [2])
        return shape

    def values(self, shape, dtype):
        def among(numbers, shape):
            choice = torch.randint(len(numbers), shape, device=DEVICE, generator=self.generator)
            return torch.tensor(numbers).to(DEVICE, non_blocking=True)[choice]

        values = torch.randn(shape, device=DEVICE, generator=self.generator) + 0.3
        if self.flavour == "special" and shape:  # in about one row of four
            chosen = torch.rand(shape, device=DEVICE, generator=self.generator) * shape[-1] < 0.3
            values = torch.where(chosen, among(SPECIAL, shape), values)
        elif self.flavour == "magnitudes" and len(shape) > 1:
            values *= among(MAGNITUDES, (*shape[:-1], 1))
        return values.to(dtype)

    def operand(self, layout, full, values=None):
        if layout is None:
            return None
        if type(layout) is tuple:
            return tuple(self.operand(half, full) for half in layout)
        full = full[len(full) - len(layout.spans) :]
        shape = [n if spanned else 1 for n, spanned in zip(full, layout.spans, strict=True)]
        t = self.guards.holding((values or self.values)(shape, layout.dtype), layout.strides(shape), self.start(layout))
        return t.expand(full) if layout.expanded else t

    def start(self, layout):
        return layout.start + 16 * self.random.randrange(8)

    def norm(self, recipe, width):
        if recipe is None:
            return None
        weight, bias = self.operand(recipe.weight, [width]), self.operand(recipe.bias, [width])
        eps = self.random.choice([1e-6, 1e-5, 0.0, 0.25]) if self.special else 0.25
        return recipe.cls(recipe.kind, weight, bias, eps, recipe.upcast, recipe.unit_offset)

    def row_arguments(self, row):
        full = [*self.leading(row.sizes, row.width), row.width]
        entries = 2 if row.index and row.index.dtype == torch.bool else self.random.randint(2, 6)
        table = [full[-3], entries, row.width] if row.index else full

        def indices(shape, dtype):
            return torch.randint(entries, shape, device=DEVICE, generator=self.generator).to(dtype)

        arguments = {
            name: self.operand(layout, full if name in ("residual", "x") else table)
            for name, layout in row.operands.items()
        }
        arguments["index"] = self.operand(row.index, full[:-1], indices)
        return arguments | row.options | ({} if row.op == "gated_add" else {"norm": self.norm(row.norm, row.width)})

    def rope_arguments(self, rope):
        tokens = [*self.leading(rope.sizes, rope.heads * rope.size), rope.heads]
        arguments = {
            name: self.operand(layout, [*tokens, rope.size if name == "x" else rope.pairs])
            for name, layout in rope.operands.items()
        }
        width = rope.size * (rope.heads if rope.options["across_heads"] else 1)
        return arguments | rope.options | {"norm": self.norm(rope.norm, width)}

    def outputs(self, outputs, arguments, results):
        """`out=` and `residual_out=` for these results. An input is one only where it could hold the result."""
        given = {}
        for name, result in zip(("out", "residual_out"), results, strict=False):
            where = outputs.get(name)
            if isinstance(where, Layout):
                strides = where.strides(result.shape)
                given[name] = self.guards.empty(result.shape, strides, result.dtype, self.start(where))
            elif isinstance(t := arguments.get(where), torch.Tensor) and _fits(t, result):
                self.guards.allow(t)
                given[name] = t
        return given


def _fits(t, result):
    return (t.shape, t.dtype) == (result.shape, result.dtype) and 0 not in t.stride()
