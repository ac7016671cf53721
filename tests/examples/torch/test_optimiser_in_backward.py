import runpy

import pytest
import torch
from torch import nn

import revcore as rc
from tests.examples import EXAMPLES
from tests.torch.models import agrees_with_plain, couple, data, every_run, mlp, score

EXAMPLE = runpy.run_path(EXAMPLES / "optimiser_in_backward.py")


def test_it_trains_alike_with_one_layers_gradients_at_a_time():
    after, inside = EXAMPLE["main"](
        ["--layers", "12", "--width", "16", "--steps", "4"]
    ).values()
    assert inside[0] == after[0]
    assert inside[0][-1] < inside[0][0]
    assert inside[1] < after[1] / 10


class EndsInABias(nn.Linear):
    def forward(self, x):
        return (x @ self.weight).tanh() + self.bias


@every_run
def test_a_bias_is_not_stepped_before_its_own_replay(run):
    def scenario(run):
        fs = nn.ModuleList(EndsInABias(8, 8).double() for _ in range(4))
        EXAMPLE["step_in_backward"](fs.parameters(), lambda p: torch.optim.SGD(p, 0.1))
        score(run(fs, data())).backward()
        return fs.state_dict()

    agrees_with_plain(scenario, run)


def test_a_trained_buffer_is_not_stepped_before_its_own_replay():
    def scenario(run):
        fs = nn.ModuleList(EndsInABias(8, 8).double() for _ in range(4))
        for f in fs:
            f.register_buffer("bias", f._parameters.pop("bias").data.requires_grad_())
        EXAMPLE["step_in_backward"](fs.buffers(), lambda p: torch.optim.SGD(p, 0.1))
        score(run(fs, data())).backward()
        return fs.state_dict()

    agrees_with_plain(scenario, couple)


@pytest.mark.parametrize("held_back", [True, False])
def test_a_weight_that_a_later_replay_reads_must_be_held_back(held_back):
    f, g = mlp(), mlp()
    weight = g[1].weight
    branches = [lambda x: f(x) + x @ weight.detach()[:8], g]
    finish = EXAMPLE["step_in_backward"](
        g.parameters(), lambda p: torch.optim.SGD(p, 0.1), [weight] * held_back
    )
    before, loss = (
        weight.detach().clone(),
        score(couple(branches, [x.requires_grad_() for x in data()])),
    )
    if not held_back:
        with pytest.raises(rc.ReconstructionError, match="Step 0"):
            loss.backward()
        return
    loss.backward()
    want = before - 0.1 * weight.grad
    finish()
    torch.testing.assert_close(weight.detach(), want)
