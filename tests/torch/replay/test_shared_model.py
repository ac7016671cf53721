"""Steps that all refer to one model, and use a part each without calling it."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import revcore as rc
from tests.conformance.models import plain_couplings


class Dropping(nn.Linear):
    def use(self, x):
        y = functional.linear(x, self.weight, self.bias).tanh()
        return functional.dropout(y, 0.5, self.training)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))

    def use(self, x):
        self.count += 1
        return x.sin()


class Model(nn.Module):
    def __init__(self, run, holder):
        super().__init__()
        parts = [Counting() if i % 3 == 2 else Dropping(3, 3) for i in range(18)]
        self.parts, self.run, self.holder = nn.ModuleList(parts), run, holder

    def forward(self, x):
        parts = self.holder(self.parts)
        fs = [partial(lambda parts, i, x: parts[i].use(x), parts, i) for i in range(18)]
        return torch.mul(*self.run(fs, (x, x))).sum()


@pytest.mark.parametrize("memory", [rc.Reverse(), rc.Checkpoint()], ids=repr)
@pytest.mark.parametrize("holder", [lambda x: x, list], ids=["module", "list"])
@pytest.mark.parametrize("change", ["nothing", "mode", "flags", "bindings"])
def test_a_replay_finds_the_model_as_it_was_and_leaves_no_trace(change, holder, memory):
    def results(run):
        torch.manual_seed(0)
        model, x = Model(run, holder).double(), torch.randn(4, 3).double()
        others = {name: 1.5 * w for name, w in model.named_parameters()}
        bound = others if change == "bindings" else {}
        loss = torch.func.functional_call(model, bound, x.requires_grad_())
        model.train(change != "mode").requires_grad_(change != "flags")
        loss.backward()
        return x.grad, [w.grad for w in model.parameters()], list(model.buffers())

    got = results(lambda fs, state: rc.forward(rc.alternate(fs), state, memory=memory))
    torch.testing.assert_close(got, results(plain_couplings))
