"""Sites choose their ways by the clock. Here that is a clock which only the ways move."""

import copy
import itertools
import pickle
import random
import types
from collections import Counter, deque

import pytest
import replaying
import torch
from programs import Block, assert_same
from torch import nn

import fusenorm
from fusenorm.compiler.blocks import CompiledBlocks
from fusenorm.patching import installed
from fusenorm.replay.calls import Arguments
from fusenorm.replay.recording import Recording
from fusenorm.runtime import waiting, workers
from fusenorm.runtime.trace import Tally
from fusenorm.sites import choosing, timing
from fusenorm.sites.idle import CALM, FIRST_RETURN, Idle
from fusenorm.sites.passes import Passes
from fusenorm.sites.site import Site
from fusenorm.sites.way import Declined

pytestmark = [pytest.mark.timed, pytest.mark.usefixtures("plain_cpu")]


class Clock:
    """`costs` has a function for each way, from the input's rows to microseconds."""

    def __init__(self):
        self.now, self.ran = 0.0, Counter()
        self.costs = {"stock": lambda rows: 100}

    def spend(self, way, x):
        self.now += 1e-6 * self.costs[way](len(x))
        self.ran[way] += 1

    def way(self, name):
        def run(*call):
            module, args = call[-4:-2]
            if name not in self.costs:
                return Declined("it is not in this test")
            self.spend(name, args[0])
            return torch.layer_norm(args[0], (8,), module.weight, module.bias)

        return run


@pytest.fixture
def clock(monkeypatch):
    clock, stock = Clock(), nn.LayerNorm.forward
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(installed, "rewritten", clock.way("rewrite"))
    monkeypatch.setattr(choosing, "_run_stock", counting(clock, choosing._run_stock))
    clock.stock = lambda model, x: [x := stock(norm, x) for norm in model][-1]
    with torch.no_grad():
        yield clock


def counting(clock, run_stock):
    def run(reason, module, args, *rest):
        clock.spend("stock", args[0])
        return run_stock(reason, module, args, *rest)

    return run


def norms(count=4):
    return nn.Sequential(*[nn.LayerNorm(8) for _ in range(count)])


def ways_of(clock, model, rows, passes=8):
    """Those that the last pass took."""
    for _ in range(passes):
        clock.ran.clear()
        assert_same(model(x := torch.randn(rows, 8)), clock.stock(model, x))
    return dict(clock.ran)


def test_each_kind_of_call_takes_its_fastest_way(clock):
    clock.costs = {"stock": lambda rows: 10 + rows, "rewrite": lambda rows: 50 + rows / 4}
    report = fusenorm.patch(model := norms())
    assert ways_of(clock, model, 400) == {"rewrite": 4}
    assert "rewrite" not in ways_of(clock, model, 4)
    assert ways_of(clock, model, 410, passes=1) == {"rewrite": 4}
    large, small = report.choices
    assert (large.name, large.kind, large.way, small.way) == ("LayerNorm", "float32 [400, 8]", "rewrite", "stock")
    assert large.gain == pytest.approx(410 / 150) and "LayerNorm, float32 [400, 8]: rewrite, 2.73x" in str(report)


def test_sites_that_gain_nothing_take_themselves_out_but_for_one(clock):
    clock.costs["rewrite"] = lambda rows: 150
    report = fusenorm.patch(model := norms())
    assert ways_of(clock, model, 4) == {"stock": 1}
    assert sum("forward" in vars(norm) for norm in model) == 1 and "No longer patched" not in str(report)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert all("forward" in vars(norm) for norm in twin)
    fusenorm.unpatch(model)
    assert not ways_of(clock, model, 400)


def test_that_one_is_seldom_asked_until_another_size_comes(clock):
    clock.costs = {"stock": lambda rows: 10 + rows, "rewrite": lambda rows: 50 + rows / 4}
    fusenorm.patch(model := norms())
    ways_of(clock, model, 400), ways_of(clock, model, 4, passes=20)
    assert sum(bool(ways_of(clock, model, 4, passes=1)) for _ in range(64)) == 2
    assert ways_of(clock, model, 400, passes=1) == {"rewrite": 4}


def test_sites_stay_out_while_the_kinds_that_they_are_idle_on_take_turns(clock):
    clock.costs = {"stock": lambda rows: 10 + rows, "rewrite": lambda rows: 50 + rows / 4}
    fusenorm.patch(model := norms())
    for _ in range(10):
        ways = [ways_of(clock, model, rows, passes=1) for rows in (400, 2, 4, 16)]
    assert ways == [{"rewrite": 4}, {"stock": 1}, {"stock": 1}, {"stock": 1}]


def test_stock_code_that_has_won_runs_as_it_was_timed_with_no_part_fused(clock):
    clock.costs["rewrite"], clock.costs["whole"] = (lambda rows: 10), (lambda rows: 1000)
    fusenorm.patch(model := norms())
    whole = choosing.Fastest(
        choosing.Group("Sequential", []), {"whole": lambda m, args, *_: clock.spend("whole", *args)}
    )
    for _ in range(40):
        clock.ran.clear()
        whole(model, (torch.randn(4, 8),), {}, Tally())
    assert dict(clock.ran) == {"stock": 1}


@pytest.mark.parametrize("has_a_way", [True, False])
def test_the_parts_of_an_idle_lookout_leave_with_it_unless_it_has_no_way_of_its_own(has_a_way, clock, monkeypatch):
    def rewritten(module, args, *_):
        if type(module) is nn.LayerNorm:
            return clock.way("rewrite")(module, args, *_)
        if not has_a_way:
            return Declined("it has an obstacle")
        clock.spend("whole", *args)
        return clock.stock(module, *args)

    clock.costs |= {"rewrite": lambda rows: 10, "whole": lambda rows: 1000 if rows < 100 else 1}
    monkeypatch.setattr(installed, "rewritten", rewritten)
    fusenorm.patch(model := norms())
    model.forward = installed.Site(model, idle=Idle()).forward
    ways_of(clock, model, 4, passes=40)
    assert ways_of(clock, model, 4, passes=1) == ({} if has_a_way else {"rewrite": 4})
    assert sum("forward" in vars(norm) for norm in model) == (0 if has_a_way else 4)
    assert ways_of(clock, model, 400, passes=20) == ({"whole": 1} if has_a_way else {"rewrite": 4})
    assert all("forward" in vars(norm) for norm in model)


def test_a_lookout_that_is_called_by_keyword_naps_too():
    fusenorm.patch(norm := nn.LayerNorm(8))
    attachment, x = norm.forward.__self__.attachment, torch.randn(4, 8)
    with torch.no_grad(), fusenorm.trace() as calls:
        attachment.nap(1, (), {"input": x})
        norm(input=x)
        assert not calls
        norm(input=x)
    assert calls


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("odd", [torch.Tensor.to_sparse, lambda x: torch.nested.nested_tensor([x, x[:2]]), list])
def test_a_nap_ends_at_an_argument_that_has_no_plain_size(odd):
    fusenorm.patch(norm := nn.LayerNorm(8))
    attachment, x = norm.forward.__self__.attachment, torch.randn(4, 8)
    assert attachment.nap(2, (x,), {}) == 2 and attachment.skips(norm, (x,), {})
    assert not attachment.skips(norm, (odd(x),), {}) and not attachment.naps


@pytest.mark.parametrize("later_chunks_gain", [False, True])
def test_a_decoder_of_tiles_naps_through_its_cache_only_if_no_chunk_gains(later_chunks_gain, clock, monkeypatch):
    class Decoder(nn.Sequential):
        def forward(self, x, cache):
            return super().forward(x)

    def rewritten(module, args, *_):
        if type(module) is nn.LayerNorm:
            return Declined("it is fused with the decoder")
        clock.spend("later" if args[1][0] is not None else "first", args[0])
        return clock.stock(module, args[0])

    clock.costs |= {"first": lambda rows: 1000, "later": lambda rows: 1 if later_chunks_gain else 1000}
    monkeypatch.setattr(installed, "rewritten", rewritten)
    fusenorm.patch(model := Decoder(*norms()))
    model.forward = installed.Site(model, idle=Idle()).forward
    for _ in range(20):
        clock.ran.clear()
        for x in (torch.randn(rows, 8) for rows in (16, 16, 16, 4)):
            for cache in ([None], [x], [x]):
                assert_same(model(x, cache), clock.stock(model, x))
    assert clock.ran == ({"stock": 4, "later": 8} if later_chunks_gain else {"stock": 2})  # once for each size
    assert sum("forward" in vars(norm) for norm in model) == (4 if later_chunks_gain else 0)


def compiled_norms(clock, monkeypatch, model=None):
    """Its compiled code wins from 100 rows on, and its rewrite never."""
    clock.costs = {
        "stock": lambda rows: 10 + rows,
        "rewrite": lambda rows: 1000,
        "compiled": lambda rows: 60 + rows / 2,
    }
    monkeypatch.setattr(CompiledBlocks, "__call__", clock.way("compiled"))
    model = (model or norms()).requires_grad_(False)
    blocks = {name: module for name, module in model.named_modules() if type(module) is nn.LayerNorm}
    monkeypatch.setattr("fusenorm.entry._blocks", lambda model: blocks)
    clock.report = fusenorm.compile(model, wait=True)
    return model


def test_under_compile_all_leave_if_none_gains_and_come_back_for_another_kind(clock, monkeypatch):
    model = compiled_norms(clock, monkeypatch)
    assert ways_of(clock, model, 4, passes=12) == {"stock": 4}
    assert ways_of(clock, model, 4, passes=20) == {} and not any("forward" in vars(norm) for norm in model)
    assert ways_of(clock, model, 400, passes=40) == {"compiled": 4}
    for _ in range(20):
        assert [ways_of(clock, model, rows, passes=1) for rows in (4, 400)] == [{"stock": 1}, {"compiled": 4}]
    assert ways_of(clock, model, 4, passes=20) == {}
    fusenorm.unpatch(model)
    assert not ways_of(clock, model, 400)


class WithAHead(nn.Sequential):
    """Its last norm gets one row. It `skips` the others on some calls, as a cache of features does."""

    skips = itertools.repeat(False)

    def forward(self, x):
        *blocks, head = self
        for block in () if next(self.skips) else blocks:
            x = block(x)
        return head(x[:1])


def last_ways(clock, model, passes):
    for _ in range(passes):
        clock.ran.clear()
        model(torch.randn(4, 8))
    return dict(clock.ran)


@pytest.mark.parametrize(
    ("block", "head", "they_stay"),
    [(1000, 100, False), (1000, 500, True), (100_000, 400, False), (100_000, 1000, True)],
)
def test_a_part_that_gains_keeps_the_sites_only_if_it_pays_for_them_all(block, head, they_stay, clock, monkeypatch):
    model = compiled_norms(clock, monkeypatch, WithAHead(*norms(5)))
    clock.costs |= {
        "stock": lambda rows: head if rows == 1 else block,
        "compiled": lambda rows: 10 if rows == 1 else 1e6,
    }
    clock.costs["rewrite"] = lambda rows: 1e6
    assert last_ways(clock, model, 60) == ({"stock": 4, "compiled": 1} if they_stay else {})
    assert ["forward" in vars(norm) for norm in model] == [they_stay] * 5
    assert ("WithAHead, float32 [4, 8]: stock (its parts' ways save less" in str(clock.report)) != they_stay


@pytest.mark.parametrize("phase", range(3))
def test_they_stay_though_most_calls_skip_the_blocks_that_gain(phase, clock, monkeypatch):
    model = compiled_norms(clock, monkeypatch, WithAHead(*norms(5)))
    clock.costs |= {"stock": lambda rows: 100 * rows, "compiled": lambda rows: 200}
    last_ways(clock, model, 24)
    model.skips = itertools.cycle([False, True, True])
    last_ways(clock, model, FIRST_RETURN + 3 * CALM + phase)
    model.skips = itertools.repeat(False)
    assert last_ways(clock, model, 1) == {"compiled": 4, "stock": 1}


def test_they_come_back_for_a_review(clock, monkeypatch):
    model = compiled_norms(clock, monkeypatch)
    assert ways_of(clock, model, 4, passes=40) == {}
    clock.costs["stock"] = lambda rows: 100
    assert ways_of(clock, model, 4, passes=FIRST_RETURN + CALM) == {"compiled": 4}


def test_they_come_back_for_a_call_through_a_module_around_the_idle_one(clock, monkeypatch):
    outer = compiled_norms(clock, monkeypatch, nn.Sequential(inner := norms()))
    assert ways_of(clock, inner, 4, passes=40) == {}
    outer(torch.randn(400, 8))
    assert all("forward" in vars(norm) for norm in inner)
    assert ways_of(clock, inner, 400, passes=20) == {"compiled": 4}


@pytest.mark.parametrize(("box", "leave"), [(lambda x: {0: x}, True), (lambda x: [x], True), (deque, False)])
def test_a_tensor_in_a_container_tells_the_kind_or_else_they_stay(box, leave, clock, monkeypatch):
    class Boxed(nn.Sequential):
        def forward(self, given):
            return super().forward(torch.stack([*given]) if box is deque else given[0])

    model, ways = compiled_norms(clock, monkeypatch, Boxed(*norms())), []
    for rows in [4] * 40 + [400] * 20:
        clock.ran.clear()
        model(box(torch.randn(rows, 8)))
        ways.append(dict(clock.ran))
    assert (ways[39], ways[-1]) == ({"stock": 1 if leave else 4}, {"compiled": 4})  # the model, or each part


def test_they_come_back_for_good_once_the_model_trains(clock, monkeypatch):
    model = compiled_norms(clock, monkeypatch)
    assert ways_of(clock, model, 4, passes=40) == {}
    with torch.enable_grad():
        model(torch.randn(4, 8, requires_grad=True))
    assert sum(clock.ran.values()) == 4 and ways_of(clock, model, 4, passes=40) == {"stock": 4}


def test_an_idle_lookout_naps_until_another_shape_comes(clock):
    clock.costs = {"stock": lambda rows: 100 * rows, "rewrite": lambda rows: 1000}
    fusenorm.patch(model := norms(1))
    ways_of(clock, model, 4, passes=40)
    clock.ran.clear()
    for x in torch.randn(64, 4, 8):
        assert_same(model(x), clock.stock(model, x))
    assert clock.ran == {"stock": 2}  # the clock does not see a napping site's calls
    assert ways_of(clock, model, 1000) == {"rewrite": 1}


def test_a_lookout_naps_at_once_when_the_steps_after_a_prompt_come_again(clock):
    clock.costs = {"stock": lambda rows: 100, "rewrite": lambda rows: 1000}
    fusenorm.patch(model := norms(1))
    for _ in range(3):
        clock.ran.clear()
        for rows in [400] + [4] * 30:
            model(torch.randn(rows, 8))
    assert clock.ran.total() == 2


def with_a_price(clock, model, microseconds):
    """That no lap sees, for each pass in which a way ran."""

    def pay(*_):
        clock.now += 1e-6 * microseconds * ("rewrite" in clock.ran)

    model.register_forward_hook(pay)
    return model


@pytest.mark.parametrize(
    ("stock", "rewrite", "way"),
    [(65, 50, "stock"), (80, 50, "stock"), (550, 500, "stock"), (150, 100, "rewrite")],
)
def test_only_a_wide_and_large_win_stands_if_whole_passes_are_longer(stock, rewrite, way, clock):
    clock.costs = {"stock": lambda rows: stock, "rewrite": lambda rows: rewrite}
    report = fusenorm.patch(model := with_a_price(clock, norms(), 1000))
    ways_of(clock, model, 4, passes=20)
    assert [choice.way for choice in report.choices] == [way]


@pytest.mark.parametrize(
    ("stock", "rewrite", "way"),
    [(65, 50, "stock"), (80, 50, "rewrite"), (160, 125, "stock"), (45, 30, "rewrite"), (550, 500, "rewrite")],
)
def test_a_saving_that_would_be_lost_in_a_long_pass_is_judged_by_its_laps(stock, rewrite, way, clock):
    clock.costs = {"stock": lambda rows: stock, "rewrite": lambda rows: rewrite}
    report = fusenorm.patch(model := norms(16))
    model.register_forward_hook(lambda *_: setattr(clock, "now", clock.now + 1))
    ways_of(clock, model, 4, passes=4)
    with waiting.noted() as notes:
        assert ("rewrite" in ways_of(clock, model, 4)) == (way == "rewrite")
    assert notes == [0] and [choice.way for choice in report.choices] == [way]


def two_kinds_of_norm(clock, monkeypatch, other, price):
    """Eight save 20 us each, which is narrow. One more costs `other`, and takes many passes to be timed."""
    clock.costs |= {"rewrite": lambda rows: 80, "other": other}
    ways = {True: clock.way("rewrite"), False: clock.way("other")}
    monkeypatch.setattr(installed, "rewritten", lambda norm, *call: ways[norm.bias is not None](norm, *call))
    model = with_a_price(clock, norms(8).append(nn.LayerNorm(8, bias=False)), price)
    return model, fusenorm.patch(model)


@pytest.mark.parametrize(
    ("other", "price", "ways"),
    [
        (75, 0, {"rewrite": 8, "other": 1}),
        (97, 0, {"rewrite": 8, "other": 1}),
        (150, 0, {"rewrite": 8}),
        (75, 150, {"rewrite": 8, "other": 1}),  # the eight alone would not pay
        (150, 150, {}),
        (75, 300, {}),
    ],
)
def test_narrow_winners_are_fused_if_whole_passes_are_shorter(other, price, ways, clock, monkeypatch):
    model, report = two_kinds_of_norm(clock, monkeypatch, lambda rows: other, price)
    assert ways_of(clock, model, 4, passes=70) == ways
    assert [choice.way == "rewrite" for choice in report.choices] == ["rewrite" in ways, "other" in ways]
    assert report.choices[0].gain == pytest.approx(100 / 80 if ways else 1)
    assert sum("forward" in vars(norm) for norm in model) == (sum(ways.values()) or 1)
    with waiting.noted() as notes:
        ways_of(clock, model, 4)
    assert notes == [0]


def test_a_model_is_not_settled_until_the_parts_of_a_block_that_left_have_been_timed(clock):
    clock.costs |= {"rewrite": lambda rows: 10, "whole": lambda rows: 1000}
    fusenorm.patch(parts := norms())
    group, idle, model = choosing.Group("block", []), Idle(), nn.Sequential(nn.Identity(), parts)
    for block in model:
        whole = choosing.Fastest(group, {"whole": lambda m, args, *_: (clock.spend("whole", *args), *args)[1]}, idle)
        block.forward = Site(block, [whole], installed.STORED).forward

    def one_pass():
        clock.ran.clear()
        model(torch.randn(4, 8))
        return clock.ran["rewrite"]

    assert waiting.settled(one_pass)[0] == 4 and "forward" not in vars(parts)


@pytest.mark.parametrize(("seconds", "needed", "made"), [(0.04, 120, 120), (5, 120, 66), (5, 3, 3)])
def test_short_passes_are_repeated_for_longer_until_they_settle(seconds, needed, made, monkeypatch):
    passes = []
    monkeypatch.setattr(waiting, "time", types.SimpleNamespace(perf_counter=lambda: sum(passes)))
    waiting.settled(lambda: (passes.append(seconds), waiting.note(waiting.TIMED * (len(passes) < needed))))
    assert len(passes) == made


def test_a_gain_in_the_prompt_does_not_count_for_the_steps_after_it(clock, monkeypatch):
    model, _ = two_kinds_of_norm(clock, monkeypatch, lambda rows: 75 if rows > 100 else 150, 150)
    for _ in range(40):
        prompt, step = ways_of(clock, model, 400, passes=1), ways_of(clock, model, 4, passes=3)
    assert prompt == {"rewrite": 8, "other": 1} and set(step) <= {"stock"}


def test_a_review_tries_whole_passes_again(clock, monkeypatch):
    model, _ = two_kinds_of_norm(clock, monkeypatch, lambda rows: 75, 150)
    assert ways_of(clock, model, 4, passes=60) == {"rewrite": 8, "other": 1}
    clock.costs["other"] = lambda rows: 150
    for norm in model[-2:]:
        norm.forward.__self__.attachment.ways[0]._group.review()
    assert set(ways_of(clock, model, 4, passes=70)) <= {"stock"}
    ways_of(clock, model, 4, passes=FIRST_RETURN)
    assert sum("forward" in vars(norm) for norm in model) == 1


@pytest.mark.parametrize(("gain", "fewest", "most"), [(1.065, 19, 20), (0.99, 0, 1), (0.95, 0, 0)])
def test_passes_that_vary_by_a_few_percent_give_the_right_verdict(gain, fewest, most, clock):
    """Of twenty trials, so many end with the ways fused."""
    noise, fused = random.Random(0), 0
    for _ in range(20):
        (passes := Passes()).enter("a way", 1.0)
        while passes.is_open:
            passes.begin()
            passes.enter("a way", 1.0)
            clock.now += noise.gauss(1, 0.02) / (gain if passes.fuses else 1)
            passes.end()
        fused += passes.fuses
    assert fewest <= fused <= most


def test_a_trial_of_passes_ends_if_the_first_site_is_not_called_again(clock):
    clock.costs["rewrite"] = lambda rows: 80
    fusenorm.patch(model := norms(17))
    ways_of(clock, model, 4, passes=1), ways_of(clock, model[1:], 4, passes=130)
    with waiting.noted() as notes:
        assert ways_of(clock, model[1:], 4) == {"stock": 16}
    assert notes == [0]


def test_a_lookout_naps_in_training_until_gradients_are_off(clock):
    fusenorm.patch(model := norms(1))
    with torch.enable_grad():
        ways_of(clock, model, 4, passes=CALM + 1)
        with fusenorm.trace() as calls:
            for x in torch.randn(64, 4, 8):
                assert_same(model(x), clock.stock(model, x))
    assert [call.path for call in calls] == ["torch"] * 2
    clock.costs["rewrite"] = lambda rows: 1
    assert ways_of(clock, model, 4, passes=1) == {"rewrite": 1}


def test_a_site_that_turns_idle_while_the_lookout_naps_leaves_after_one_pass():
    fusenorm.patch(model := norms())
    (lookout, other, *_), idle = model, Idle()
    while idle.saw(lookout, "a kind") and not idle.nap(lookout, (torch.empty(4),), {}, False):
        pass
    for passes in range(2):
        idle.was_idle(other)
        assert ("forward" in vars(other)) == (passes == 0)
        lookout.forward.__self__.attachment.napped += 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("cost", "stays"), [(10, True), (1000, False)])
def test_a_weight_norms_hook_is_timed_and_goes_if_it_gains_nothing(cost, stays, clock, monkeypatch):
    def fused(hook, module):
        clock.spend("rewrite", module.weight_v)
        return type(hook).compute_weight(hook, module)

    clock.costs["rewrite"] = lambda rows: cost
    monkeypatch.setattr(installed.weight_norm, "hooked_weight", fused)
    model, x = nn.utils.weight_norm(nn.Linear(8, 8)), torch.randn(2, 8)
    want, report = model(x), fusenorm.patch(model)
    for _ in range(20):
        clock.ran.clear()
        assert_same(model(x), want)
    assert dict(clock.ran) == ({"rewrite": 1} if stays else {})
    assert [choice.way for choice in report.choices] == ["rewrite" if stays else "stock"]


def test_a_settled_call_is_not_looked_at_again(clock, monkeypatch):
    clock.costs["rewrite"], looks = lambda rows: 50, []
    fusenorm.patch(model := norms())
    ways_of(clock, model, 4)
    choose = choosing.Fastest._choose
    monkeypatch.setattr(choosing.Fastest, "_choose", lambda *call: looks.append(call) or choose(*call))
    assert ways_of(clock, model, 4, passes=1) == {"rewrite": 4} and len(looks) == 1  # the lookout's


def test_patching_again_while_sites_are_out(clock):
    clock.costs["rewrite"] = lambda rows: 150
    fusenorm.patch(model := norms())
    assert ways_of(clock, model, 4) == {"stock": 1}
    assert "No longer patched" not in str(fusenorm.patch(model)) and all("forward" in vars(norm) for norm in model)


def test_a_choice_is_reviewed(clock, monkeypatch):
    monkeypatch.setattr(choosing, "_FIRST_REVIEW", 200)
    clock.costs["rewrite"] = lambda rows: 50
    fusenorm.patch(model := norms())
    assert ways_of(clock, model, 4) == {"rewrite": 4}
    clock.costs["rewrite"] = lambda rows: 150
    assert "rewrite" not in ways_of(clock, model, 4, passes=100)


def test_a_call_that_needs_a_gradient_is_not_timed(clock):
    clock.costs["rewrite"] = lambda rows: 150
    report = fusenorm.patch(model := norms(1))
    with torch.enable_grad():
        for _ in range(32):
            model(torch.randn(4, 8))
    assert clock.ran == {"rewrite": 32} and not report.choices


def test_the_stock_code_is_not_timed_where_it_might_not_fit(clock, monkeypatch):
    monkeypatch.setattr(timing, "has_room_for_stock", lambda *args: False)
    clock.costs["rewrite"] = lambda rows: 150
    report = fusenorm.patch(model := norms())
    assert ways_of(clock, model, 4) == {"rewrite": 4} and report.choices[0].gain is None


def test_a_way_that_waits_for_a_worker_is_timed_once_that_has_finished(clock, monkeypatch):
    def compiled(rows):
        waiting.note(0 if workers.finished() > before else waiting.WORKER)
        return 20 if workers.finished() > before else 500

    before, clock.costs["rewrite"], clock.costs["compiled"] = workers.finished(), lambda rows: 70, compiled
    monkeypatch.setattr(CompiledBlocks, "__call__", clock.way("compiled"))
    report = fusenorm.compile(norm := nn.LayerNorm(8), cuda_graphs=False)
    assert ways_of(clock, nn.Sequential(norm), 4, passes=16) == {"rewrite": 1}
    assert report.choices[0].reason == choosing.NOT_READY
    monkeypatch.setattr(workers._pool, "finished", before + 1)
    assert ways_of(clock, nn.Sequential(norm), 4) == {"compiled": 1}
    assert (report.choices[0].gain, report.choices[0].reason) == (pytest.approx(5), "")


def laps(host, whole, kept_up):
    lap = timing.Lap(torch.device("cpu"))
    lap.host, lap.whole, lap.kept_up = host * 1e-6, whole * 1e-6, kept_up
    return [lap]


@pytest.mark.parametrize(
    ("gpu_keeps_up", "way", "stock", "wins"),
    [
        (True, (300, 300), (200, 330), False),  # the stock code's kernels end behind the Python that follows
        (False, (150, 150), (100, 330), True),
        (False, (90, 4), (20, 6), False),
        (True, (10_000, 30_000), (5_000, 90_000), True),
        (True, (25_000, 25_200), (12_000, 33_000), True),  # a whole encoder, for which the caller waits
        # These are from an H100.
        (False, (204, 92), (189, 1036), True),  # Llama's norm in a prefill
        (True, (1391, 1358), (1437, 2056), True),  # Chroma's attention
        (True, (1410, 1408), (1423, 1607), True),  # a block of MiniMax-H3's decoder
        (True, (649, 627), (618, 629), False),  # Llama's attention in a decode
        (True, (20_864, 21_179), (13_758, 18_662), False),  # a tile of Wan's decoder
    ],
)
def test_what_a_call_costs_depends_on_what_limits_the_model(gpu_keeps_up, way, stock, wins):
    winner = timing.winner([laps(*way, gpu_keeps_up), laps(*stock, gpu_keeps_up)], [0])
    assert winner[:3] == (0 if wins else 1, True, True) and (winner.saving > 0) == wins


@pytest.mark.parametrize(("stalled_calls", "way"), [(5, "rewrite"), (10**6, "stock")])
def test_one_off_work_counts_against_a_way_only_if_it_never_ends(stalled_calls, way, clock, monkeypatch):
    def rewrite(rows):
        """As a video's decoder, whose first chunks each need kernels of their own."""
        if next(calls) >= stalled_calls:
            return 40_000
        with waiting.stall():
            return 1_000_000

    calls, clock.costs = itertools.count(), {"stock": lambda rows: 100_000, "rewrite": rewrite}
    monkeypatch.setattr("fusenorm.sites.idle.CALM", 30)  # the clock does not see a napping site's calls
    report = fusenorm.patch(model := norms(1))
    assert ways_of(clock, model, 4, passes=30) == {way: 1} and report.choices[0].way == way


def replays_once_settled():
    """In the last of many calls of a compiled block."""
    model = Block(lambda block, x: block.linear(x))
    with replaying.replays():
        fusenorm.compile(model)
        for _ in range(30):
            with fusenorm.trace() as calls:
                model(torch.ones(2, 8, device=model.linear.weight.device))
    return replaying.count(calls)


@pytest.mark.parametrize(
    ("host", "checking", "replay", "is_kept"),
    [(10, 0, 1, True), (10, 0, 9, False), (10, 9, 2, False), (4.5, 0, 7, True), (3, 0, 7, False)],
    ids=["quicker", "hardly quicker", "slower with its checks", "the host takes nearly half", "the GPU is the limit"],
)
def test_a_replay_is_kept_only_if_it_is_faster(host, checking, replay, is_kept, clock, monkeypatch):
    """In ms. The stock code takes 10 in all, and `host` of the host's."""

    def end(lap, own=timing.Lap.end):
        own(lap)._events, lap.kept_up = [], True
        lap.host, lap.whole = (lap.host, lap.host) if clock.ran.pop("replay", 0) else (host / 1e3, 10 / 1e3)
        return lap

    def taking(name, function):
        return lambda *args: clock.spend(name, ()) or function(*args)

    clock.costs |= {"checking": lambda _: 1e3 * checking, "replay": lambda _: 1e3 * replay}
    monkeypatch.setattr(Recording, "replay", taking("replay", Recording.replay))
    monkeypatch.setattr(Arguments, "__init__", taking("checking", Arguments.__init__))
    monkeypatch.setattr(timing.Lap, "end", end)
    assert replays_once_settled() == is_kept


def test_a_narrow_replay_is_not_kept_because_the_host_has_become_quicker(clock, monkeypatch):
    def end(lap):
        lap._events, seconds = [], 1.1e-3 if clock.ran.pop("replay", 0) else 1e-3
        lap.host = lap.whole = seconds * (0.6 if has_replayed else 1)
        return lap

    def replay(*args, own=Recording.replay):
        has_replayed.append(clock.ran.update(["replay"]))
        return own(*args)

    has_replayed = []
    monkeypatch.setattr(Recording, "replay", replay)
    monkeypatch.setattr(timing.Lap, "end", end)
    assert not replays_once_settled() and len(has_replayed) >= 7
