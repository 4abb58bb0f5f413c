"""`patch`, `compile` and `unpatch`: which ways each gives to which modules."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from .compiler import WORKERS_MODULE, import_failure
from .patching import installed
from .patching.families import autoencoders
from .patching.installed import STORED, HookSite, chosen_for
from .patching.leaves import weight_norm
from .patching.rewrite import OptionalRewrite, Rewrite
from .patching.unrecognised import unrecognised_in
from .recognition.blocks import convolutional_runs, could_be_block, numbers_its_cache, repeated_blocks
from .recognition.modules import is_scripted
from .replay.way import Replay
from .runtime import waiting, workers
from .runtime.installation import warn_if_gpu_unused
from .sites import slots
from .sites.attachment import Attachment, attached
from .sites.choosing import Fastest, Group
from .sites.covering import covering, stock_if_covered
from .sites.idle import Idle
from .sites.lookout import Lookout
from .sites.objects import models_of, modules_of
from .sites.pacing import Pacing
from .sites.report import Report
from .sites.site import AS_STOCK, Site
from .sites.way import Way


def patch(model_or_pipeline: Any, *, strict: bool = False) -> Report:
    """Fuse every block, norm, RoPE and weight norm that fusenorm knows, in place. Results keep their bits.

    Parameters, state dicts, classes and hooks stay as they are. Patching again changes nothing.

    Args:
        model_or_pipeline: An `nn.Module`, or a pipeline of diffusers or transformers.
        strict: Raise, and patch nothing, if a recognised part cannot be fused.

    Returns:
        What was patched, skipped or not recognised. Once the model has run, it also counts the calls that were fused.
    """
    report, modules, hooks = Report(), {}, {}
    named = list(modules_of(model_or_pipeline))
    warn_if_gpu_unused()
    rewrites: dict[nn.Module, Rewrite] = {}

    def accepts(name: str, obstacle: str | None, replaced: str | None) -> bool:
        if reason := obstacle or (replaced and f"something has replaced its {replaced}"):
            report.skipped[name] = reason
        else:
            report.patched.append(name)
        return not reason

    for name, module in named:
        if (attachment := Attachment.of(module)) is not None:
            attachment.put_site_back()
        if not is_scripted(module) and (rewrite := chosen_for(module)) is not None and rewrite.recognises(module):
            rewrites[module] = rewrite
            if accepts(name, rewrite.obstacle(module), None if slots.is_reachable(module) else "forward"):
                modules[name] = module
                report.leaves |= {name: rewrite.condition(module)} if rewrite.leaf else {}
        for hook in weight_norm.hooks_of(module):
            own = vars(hook).get("compute_weight")
            replaced = None if own is None or slots.is_patched(module, own) else "compute_weight"
            if accepts(weight := f"{name}.{hook.name}".lstrip("."), weight_norm.hook_obstacle(hook), replaced):
                hooks[weight], report.leaves[weight] = (hook, module), ""
    if strict and report.skipped:
        raise RuntimeError(f"strict: some parts cannot be fused, so nothing was patched\n{Report([], report.skipped)}")

    groups, idle = dict[Any, Group](), defaultdict[str, Idle](Idle)
    depth = 1 if isinstance(model_or_pipeline, nn.Module) else 2  # a decoder may be run without its encoder
    for name, module in modules.items():
        group = groups.setdefault(_likeness(module), Group(type(module).__name__, report._choices))
        for slot in slots.holding(module, slots.is_original):
            part = ".".join(piece for piece in name.split(".")[:depth] if not piece.isdigit())
            slot.put(installed.Site(module, group=group, idle=idle[part]).forward)
        report._tallies[name] = attached(module).tally
    for name, (hook, module) in hooks.items():
        group = groups.setdefault((hook.dim, *_likeness(module)), Group(type(hook).__name__, report._choices))
        own = vars(hook).setdefault("compute_weight", HookSite(hook, group=group).compute_weight)
        report._tallies[name] = own.__self__.tally
    missed = [unrecognised_in(model, rewrites) for model in models_of(model_or_pipeline).values()]
    report.unrecognised = {name: type(module).__name__ for name, module in named if any(module in m for m in missed)}
    return report


def unpatch(model_or_pipeline: Any) -> None:
    """Undo `patch`. Hooks that were added in between stay."""
    for _, module in modules_of(model_or_pipeline):
        Attachment.remove(module)
        for slot in slots.holding(module, slots.is_patched):
            slot.restore()
        for hook in weight_norm.hooks_of(module):
            if slots.is_patched(module, hook.compute_weight):
                del vars(hook)["compute_weight"]


def compile(
    model_or_pipeline: Any, *, wait: bool = False, cuda_graphs: bool | None = None, strict: bool = False
) -> Report:
    """Make any model faster, in place, with the same bits. `unpatch` undoes it.

    The model runs at once. Its repeated blocks are compiled in another process, and compared with their stock code
    before they are trusted. Every kind of call then takes the way that has proved the fastest: compiled, rewritten as
    by `patch`, replayed as a CUDA graph, or stock.

    Args:
        model_or_pipeline: An `nn.Module`, or a pipeline of diffusers or transformers.
        wait: A call waits for what it needs compiled.
        cuda_graphs: True replays whatever can be, and False nothing. With None, that is done where it is faster.
        strict: Wait, and raise where a block would otherwise run eagerly with a warning.

    Returns:
        A report, and not the model. Once that has run, it says what became of each graph, and which ways were chosen.
    """
    for name, setting in (("wait", wait), ("cuda_graphs", cuda_graphs), ("strict", strict)):
        if not isinstance(setting, bool) and not (name == "cuda_graphs" and setting is None):
            raise TypeError(f"compile: {name} must be True or False, not {setting!r}")
    models = models_of(model_or_pipeline)
    blocks = {
        block: f"{at}.{name}".strip(".") for at, model in models.items() for name, block in _blocks(model).items()
    }
    skipped = {name: obstacle for block, name in blocks.items() if (obstacle := _obstacle(block))}
    if strict and skipped:
        raise RuntimeError(f"strict: some blocks cannot be compiled, so nothing was\n{Report([], skipped)}")
    if not (wait or strict or waiting.thread.insists):
        workers.start(1 + len(set(map(_likeness, blocks))), [WORKERS_MODULE])
    if blocks and (failure := import_failure()):
        warnings.warn(f"fusenorm: no block is compiled, since {failure}", stacklevel=2)

    patched, report = patch(model_or_pipeline), Report(skipped=skipped)
    blocks = {block: name for block, name in blocks.items() if name not in skipped}
    named, patched_names = list(modules_of(model_or_pipeline)), set(patched.patched)
    rewritten = {module for name, module in named if name in patched_names}
    plain = {block for block in blocks if block not in rewritten and not _has_cache(block)}
    runs = {
        run for model in models.values() for run in convolutional_runs(model, plain) if _can_cover(run, blocks, plain)
    }
    compiled = {*blocks, *runs, *(part for block in blocks for part in _parts_without_a_cache(block))}
    replayed = {module for model in models.values() for module in _outer_modules(model, {*blocks, *rewritten})}
    ways = _Ways(report, Pacing(wait or strict, report._choices), strict, cuda_graphs, runs)
    for block in compiled:
        if _has_cache(block) or slots.moves_weights_inside(block) or (block in rewritten and _fuses_all_of(block)):
            continue
        for child in block.children():
            unpatch(child)  # the graph takes their stock code, and Dynamo would guard on each site
        rewritten -= set(block.modules()) - ({block} if _is_leaf(block) else set())
    for name, module in named:
        ways.install(module, module in rewritten, module in compiled, module in replayed)
        if module in rewritten or module in compiled:
            report.patched.append(name)
            report.compiled += [name] * (module in compiled)
            report.leaves |= {name: patched.leaves[name]} if name in patched.leaves and module not in compiled else {}
            report._tallies[name] = attached(module).tally
    return report


class _Ways:
    """Gives out the ways of one `compile`. Modules that are alike share their compiled code and their timing."""

    def __init__(
        self, report: Report, pacing: Pacing, strict: bool, cuda_graphs: bool | None, runs: set[nn.Module]
    ) -> None:
        """`runs` are the modules that are compiled whole, as well as their blocks."""
        self._runs, self._covered = runs, {part for run in runs for part in run.modules()} - runs
        self._report, self._pacing, self._strict, self._cuda_graphs = report, pacing, strict, cuda_graphs
        self._groups: dict[Any, Group] = {}
        self._compiled: dict[Any, Any] = {}
        report._pacing, pacing.lookout = pacing, Lookout(pacing.steps, report._choices)

    def install(self, module: nn.Module, is_rewritten: bool, is_compiled: bool, is_replayed: bool) -> None:
        """A copy or a pickle of the module is only patched."""
        if not (is_rewritten or is_compiled or is_replayed) or not slots.is_reachable(module):
            return
        named: dict[str, Way] = {"rewrite": installed.rewritten} if is_rewritten else {}
        if is_compiled:
            named["compiled"] = self._shared_compile(module)
        ways: list[Way] = []
        if named:
            group = Group(type(module).__name__, self._report._choices)
            ways.append(Fastest(group := self._groups.setdefault((_likeness(module), *named), group), named))
            self._pacing.lookout.choosers.add(group)
        if module in self._runs:
            history = self._compiled[_likeness(module)].backend.history
            ways = [covering(ways[0], lambda: not history.breaks and not any(each.cause for each in history.outcomes))]
        if is_replayed and self._cuda_graphs is not False:
            ways.insert(0, Replay(list(ways), self._report._choices, bool(self._cuda_graphs), is_compiled))
            self._pacing.lookout.choosers.add(ways[0])
        if not named and slots.has_loss_function(module) and not import_failure():
            from .compiler.loss import FusedLoss

            ways.append(FusedLoss())
        if module in self._covered:
            ways.insert(0, stock_if_covered)
        site = Site(module, ways, STORED if is_rewritten else AS_STOCK)
        site.attachment.pacing = self._pacing
        for slot in slots.holding(module, slots.is_original, slots.is_patched):
            slot.put(site.forward)

    def _shared_compile(self, block: nn.Module) -> Way:
        from .compiler.backend import Backend
        from .compiler.blocks import CompiledBlocks

        if (likeness := _likeness(block)) not in self._compiled:
            self._compiled[likeness] = CompiledBlocks(backend := Backend(type(block).__name__, self._strict))
            self._report._histories.append(backend.history)
        compiled: CompiledBlocks = self._compiled[likeness]
        compiled.add(block)
        return compiled


def _likeness(module: nn.Module) -> tuple[Any, ...]:
    return type(module), *[(weight.shape, weight.dtype) for weight in module.parameters() if not is_lazy(weight)]


def _outer_modules(module: nn.Module, fused: set[nn.Module]) -> Iterator[nn.Module]:
    """Those that may be replayed: the model, its blocks, all that hold a block, and the larger modules beside those."""
    if is_scripted(module):
        return
    if type(module).forward is not nn.Module.forward and (slots.children(module) or not _is_pytorchs_own(module)):
        yield module
    if module not in fused and not fused.isdisjoint(module.modules()):
        for child in module.children():
            yield from _outer_modules(child, fused)


def _is_pytorchs_own(module: nn.Module) -> bool:
    return str(getattr(type(module).forward, "__module__", "")).startswith("torch.")


def _has_cache(module: nn.Module) -> bool:
    """Whether it is a layer of transformers that may be given one."""
    return type(module).__module__.startswith("transformers") and any(map(numbers_its_cache, module.modules()))


def _parts_without_a_cache(block: nn.Module) -> list[nn.Module]:
    """A call with a cache leaves the compiling to these, whose graphs serve every layer."""
    parts = block.children() if _has_cache(block) else ()
    return [part for part in parts if could_be_block(part) and not _has_cache(part) and not _obstacle(part)]


def _obstacle(block: nn.Module) -> str | None:
    if is_scripted(block):
        return "it is scripted"
    return import_failure() if slots.is_reachable(block) else "something has replaced its forward"


def _can_cover(run: nn.Module, blocks: Collection[nn.Module], plain: Collection[nn.Module]) -> bool:
    """Hooks that move weights, and rewritten blocks, are served by each block's own site."""
    parts = list(run.modules())
    is_plain = all(part in plain for part in parts if part in blocks) and all(map(slots.is_unwrapped, parts[1:]))
    return is_plain and not _obstacle(run)


def _blocks(model: nn.Module) -> dict[str, nn.Module]:
    """Those of an autoencoder that `patch` knows are left to it, since it fuses across them."""
    rewrites = {module: chosen_for(module) for module in model.modules() if not is_scripted(module)}
    wholes = [
        m for m, rewrite in rewrites.items() if rewrite in autoencoders.REWRITES and ".autoencoders." in rewrite.cls
    ]
    inside = {inner for whole in wholes for inner in whole.modules()}
    found = {name: block for name, block in repeated_blocks(model).items() if block not in inside}
    return found if found or wholes else {"": model}


def _fuses_all_of(block: nn.Module) -> bool:
    """Whether a family's rewrite does. Those of a UNet's blocks leave much to their stock code."""
    rewrite = chosen_for(block)
    return rewrite is not None and not rewrite.leaf and not isinstance(rewrite, OptionalRewrite)


def _is_leaf(module: nn.Module) -> bool:
    return (rewrite := chosen_for(module)) is not None and rewrite.leaf
