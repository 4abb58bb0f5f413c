"""Random programs of backwards through one compiled forward: partial ones, higher ones, and ones that hooks start."""

import random

import pytest
import torch
from programs import graph_paths, randn, training
from support import BF16, DEVICE
from test_late_second_derivative import STEPS, Model, random_steps
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import fusenorm

pytestmark = [pytest.mark.usefixtures("plain_cpu"), pytest.mark.filterwarnings("error:fusenorm. in this one step")]


class Branching(Model):
    def forward(self, x, dice):
        """The condition and each block's result, and losses that branch off before and after the blocks."""
        with torch.autocast(DEVICE, BF16, self.autocast):
            tensors, branches = [c := self.first(x).float().tanh(), y := x * 1], []
            for layer in (*self.layers, self.layers[0]):
                branches += [(y * c).sin().sum()] if dice.random() < 0.5 else []
                z = checkpoint(layer, y, c, use_reentrant=False) if self.checkpoints else layer(y, c)
                branches += [(y * c).cos().sum()] if dice.random() < 0.5 else []
                tensors += [z, y := y + z if dice.random() < 0.6 else z]
        return tensors, branches


class Backwards:
    def __init__(self, model, dice):
        self.dice, self.x, self.slopes, self.found = dice, randn(4, 8).requires_grad_(), [], []
        self.weights = [weight for name, weight in model.named_parameters() if "spare" not in name]
        self.tensors, self.branches = model(self.x, dice)

    def some_loss(self):
        dice, c, y = self.dice, self.tensors[0], self.dice.choice(self.tensors[-1:] * 3 + self.tensors)
        loss = (y * c).sin().mean() if dice.random() < 0.7 else y.sum() + c.sum()
        loss = sum((branch for branch in self.branches if dice.random() < 0.5), loss)
        for i, slope in enumerate([slope for slope in self.slopes if dice.random() < 0.7 and slope.requires_grad]):
            loss = 1e2 * slope.square().sum() + (loss if i or dice.random() < 0.6 else 0)
        return loss

    def run_one(self, depth=0):
        @torch.enable_grad()
        def run_more(_):
            hook.remove()
            for _ in range(dice.choice([1, 2, 2])):
                self.run_one(depth + 1)

        dice, loss, hook = self.dice, self.some_loss(), None
        again = dice.random() < 0.5 and len(self.slopes) < 3
        if depth < 2 and dice.random() < (0.8, 0.3)[depth]:
            slopes = [slope for slope in self.slopes if slope.requires_grad]
            hook = dice.choice([*self.tensors, *slopes * 2, self.x, self.weights[0]]).register_hook(run_more)
        wanted = [self.x] if dice.random() < 0.4 else [self.x, *self.weights]
        self.found.append(found := grad(loss, wanted, create_graph=again, retain_graph=True, allow_unused=True))
        if hook:
            hook.remove()
        if again and found[0] is not None:
            self.slopes.append(found[0] * 1.5)


PROGRAMS = {  # the seed of the block, and those of its backwards
    "any": (0, range(12)),
    "one backward both makes grafts and runs others": (1, [13, 19]),
    "a later node adds a fused node's term": (4, [2]),
    "a checkpoint casts a weight anew, which a block without a graft reads too": (29, [25]),
    "a checkpoint casts a weight anew, which only grafts read": (43, [10]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_backward_has_eagers_bits(name):
    seed, numbers = PROGRAMS[name]
    choose = random.Random(seed).choice
    made = random_steps(choose), choose([False] * 3 + [True]), choose([False, False, True])

    def backwards(model, dice):
        for _ in range(STEPS):
            model(randn(4, 8).requires_grad_(), dice)[0][-1].sin().mean().backward()
        with fusenorm.trace() as calls:
            late = Backwards(model, dice)
        paths.append(graph_paths(call for call in calls if call.op == "graph"))
        for _ in range(dice.choice([1, 2, 3])):
            late.run_one()
        return late.found

    def program(use):
        models = {n: use(Branching(*made)) for n in numbers}
        with torch.autograd.set_multithreading_enabled(False):
            return [backwards(model, random.Random(seed * 1000 + n)) for n, model in models.items()]

    paths = []
    training(program)
    assert all("kernel" in each for each in paths[len(numbers) :])
