"""Autograd for the row and rope operations: what a call keeps, and how its gradients are put together."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...dispatch.core import dispatch
from ...dispatch.norms import NormOptions
from ...dispatch.operands import present
from ...dispatch.operation import Keep
from ...dispatch.saving import save, saved
from ...runtime.private import in_memory
from ..rope.operands import RopeOperands, RopeOptions
from ..row.operands import MODULATIONS, RowOperands, RowOptions, table_shape
from .operands import QUANTITIES, BackwardOperands, BackwardOptions, Wanted
from .plan import BACKWARD

_OF_THE_SUM = ("stream", "branch", "gate")  # the quantities that residual + gate * x depends on
_SUM = -1  # in `_Recipe.saved`: the forward's second result, residual + gate * x
_STREAM = BackwardOperands._fields[2:].index("stream")


class _Recipe(NamedTuple):
    """What a forward saves and its backward computes. It is the same for all calls that share a plan."""

    options: BackwardOptions  # with nothing wanted yet
    wanted: tuple[Wanted | None, ...]  # for each of the forward's operands
    saved: tuple[int | None, ...]  # the forward's slot for each backward operand after the incoming gradients
    copies_stream: bool


def keeper(options: RowOptions | RopeOptions, needed: Sequence[bool]) -> Keep:
    """The function that saves what `gradients` reads. `needed` says for each operand whether it needs a gradient."""
    operands: Any = RowOperands if isinstance(options, RowOptions) else RopeOperands
    recipes: list[_Recipe] = []  # made at the first call, since it depends on the shapes of the results

    def keep(ctx: Any, tensors: Sequence[Any], results: Any) -> None:
        if not recipes:
            recipes.append(_recipe(options, operands(*tensors), results, needed))
        _keep(ctx, recipes[0], tensors, results)

    return keep


def gradients(ctx: Any, incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
    """A gradient for each of the forward's operands, given one for each of its results."""
    recipe: _Recipe = ctx.recipe
    incoming = [in_memory(grad) for grad in incoming]
    out_grad, sum_grad = (None, *incoming) if recipe.options.op == "gated_add_backward" else (*incoming, None)[:2]
    if out_grad is None and sum_grad is None:
        return [None] * len(recipe.wanted)
    options, sources, read = _request(recipe, out_grad is not None, sum_grad is not None)
    found = [None, out_grad, sum_grad]
    if options.wanted:
        kept = [t if is_read else None for t, is_read in zip(saved(ctx), read, strict=True)]
        computed = dispatch(BACKWARD, options, (out_grad, sum_grad, *kept))
        found += computed if isinstance(computed, tuple) else [computed]
    return [found[source] for source in sources]


def _keep(ctx: Any, recipe: _Recipe, tensors: Sequence[Any], results: Any) -> None:
    ctx.recipe = recipe
    ctx.set_materialize_grads(False)
    kept: list[Any] = [s if s is None else results[1] if s == _SUM else tensors[s] for s in recipe.saved]
    # Autograd refuses to save an inference tensor. Eager often works anyway, since it saves a cast or a sum.
    kept = [t.clone() if t is not None and t.is_inference() else t for t in kept]
    if recipe.copies_stream:
        kept[_STREAM] = kept[_STREAM].clone()
    save(ctx, kept)
    if recipe.options.op == "add_norm_modulate_backward" and not any(recipe.wanted[:4]):
        ctx.mark_non_differentiable(results[1])


def _recipe(options: Any, o: Any, results: Any, needed: Sequence[bool]) -> _Recipe:
    result = results if isinstance(results, Tensor) else results[0]
    norm = None if options.norm is None else NormOptions(*options.norm)
    own = BackwardOptions(options.op + "_backward", (), *((norm.kind, norm.eps, norm.unit_offset) if norm else ()))
    slots = {field: o._fields.index(field) for field, _ in present(o)}
    if "residual" in slots:
        slots |= {"stream": slots["residual"], "branch": slots["x"]}
    else:
        slots["stream"] = slots["x"]
    quantities = {slot: QUANTITIES.get(field, field) for field, slot in slots.items()}
    names = {quantity for slot, quantity in quantities.items() if needed[slot]}

    indexed: list[str] = []
    if isinstance(options, RopeOptions):
        across = bool(norm and options.across_heads)
        own = own._replace(interleaved=bool(options.interleaved), across_heads=across, per_channel=options.per_channel)
    else:
        tables = [name for name in MODULATIONS if name in slots and not (name == "gate" and options.plain_gate)]
        indexed = tables if "indices" in slots else []
        entries = tuple(int(table_shape("", o, name)[1]) for name in indexed)
        own = own._replace(scale_offset=options.scale_offset, plain_gate=options.plain_gate, entries=entries)
        if options.op == "add_norm_modulate":
            own = own._replace(grows=bool(results[1].shape != result.shape))
        elif norm is not None:
            summands = [t.shape for t in (o.residual, o.x) if t is not None]
            own = own._replace(grows=bool(torch.broadcast_shapes(*summands) != result.shape))

    read = set(slots) - {"stream", "branch"} - (set() if indexed else {"indices"})
    if norm is not None or names & {"scale", "cos", "sin"}:
        read.add("stream")
        if options.op == "add_norm_modulate" and options.rounding == "eager":
            slots["stream"] = _SUM
        elif "branch" in slots:
            own, read = own._replace(adds=True), read | {"branch"}
    if "gate" in names:
        read.add("branch")

    def wanted(slot: int) -> Wanted | None:
        if not needed[slot]:
            return None
        quantity, t = quantities[slot], o[slot]
        sizes = [1 if n == 1 else -1 for n in t.shape]
        if quantity in indexed and t.ndim > 1:
            sizes[-2] = int(t.shape[-2])
        return Wanted("stream" if quantity == "branch" and "gate" not in slots else quantity, t.dtype, tuple(sizes))

    sources = tuple(slots[field] if field in read else None for field in BackwardOperands._fields[2:])
    # Of a stream that needs no gradient, eager saves only the norm. So a model may go on to change it in place.
    frozen = norm is not None and slots["stream"] != _SUM and "stream" not in names
    saved_by_eager = norm and norm.kind != "rms_unfused" and not norm.upcast and names & {"weight", "bias"}
    return _Recipe(own, tuple(map(wanted, range(len(o)))), sources, frozen and not saved_by_eager)


@functools.lru_cache(maxsize=1024)
def _request(recipe: _Recipe, has_out: bool, has_sum: bool) -> tuple[BackwardOptions, list[int], list[bool]]:
    """What to ask of the backward operation, given which incoming gradients there are.

    Equal gradients are computed once. One that equals an incoming gradient is that tensor: autograd sums and casts it.

    Returns:
        The options; the index of each operand's gradient in (None, out_grad, sum_grad, *results); and for each saved
        tensor, whether it is read.
    """
    options, computed, sources = recipe.options, [], []
    for w in recipe.wanted:
        if w is None or not (has_out or w.quantity in _OF_THE_SUM):
            sources.append(0)
        elif w.quantity == "stream" and not has_out:
            sources.append(2)
        else:
            computed += [] if w in computed else [w]
            sources.append(3 + computed.index(w))
    fields = BackwardOperands._fields[2:]
    if has_out:
        return options._replace(wanted=tuple(map(tuple, computed))), sources, [True] * len(fields)
    gate_entries = options.entries[: not options.plain_gate]
    options = BackwardOptions(options.op, tuple(map(tuple, computed)), plain_gate=options.plain_gate)
    read = ("branch", "gate", "gate_term", *(["indices"] if gate_entries else []))
    return options._replace(entries=gate_entries), sources, [field in read for field in fields]
