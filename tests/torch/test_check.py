import copy

import torch
from torch import nn

import revcore as rc
from tests.torch.models import data, grads, mlp, stack, unrepeatable


def next_draws():
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        return torch.rand(4)


def test_check_leaves_no_trace():
    encoder, fs = mlp(), stack(extra=lambda: [nn.Dropout(), nn.BatchNorm1d(16)])
    state = data()
    context = encoder(state[0])
    before, draws = copy.deepcopy(fs.state_dict()), next_draws()
    report = rc.check(rc.alternate([*fs[:3], lambda x: fs[3](x) * context]), state)
    assert report.ok
    assert report.gradient_error == 0
    torch.testing.assert_close(fs.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(draws, next_draws())
    assert all(g is None for g in grads(encoder, fs))
    context.sum().backward()  # Its graph is still there.


def test_check_sees_a_wrong_gradient_behind_a_right_value():
    """With a weight of zero, the value is zero for any mask."""
    zero = nn.Linear(8, 8, bias=False).double()
    nn.init.zeros_(zero.weight)
    steps = rc.alternate([lambda x: zero(x * unrepeatable(*x.shape))])
    report = rc.check(steps, data())
    assert not report.ok
    assert report.gradient_error > 0.1
