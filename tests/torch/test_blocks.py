"""Blocks with Torch's modules, autocast and training loops."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import revcore as rc
from revcore import blocks
from revcore._base.callables import find

pytestmark = pytest.mark.usefixtures("on_torch")


class Contraction(nn.Module):
    """It draws a mask and updates its spectral norm's vectors at every call."""

    def __init__(self, dropout=0.25):
        super().__init__()
        self.linear = spectral_norm(nn.Linear(4, 4, dtype=torch.float64))
        with torch.no_grad():  # So that the power iteration still has far to go.
            self.linear.parametrizations.weight.original.normal_()
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return self.dropout(self.linear(x).tanh()) / 8


def trained(run, module, x):
    """All that one step of training gives or changes."""
    module, x = copy.deepcopy(module), x.clone().requires_grad_()
    torch.manual_seed(1)
    y = run(module, x)
    y.sin().sum().backward()
    gradients = [x.grad, *(p.grad for p in module.parameters())]
    return y, gradients, module.state_dict(), torch.rand(1)


@pytest.mark.parametrize("hidden", [False, True], ids=["module", "lambda"])
def test_a_residual_with_dropout_and_spectral_norm(hidden):
    def plain(f, x):
        x = x + f(x)
        return x + f(x)

    def ours(f, x):
        return rc.forward([blocks.residual((lambda x: f(x)) if hidden else f)] * 2, x)

    args = Contraction(), torch.randn(8, 4, dtype=torch.float64)
    torch.testing.assert_close(trained(ours, *args), trained(plain, *args))


def test_the_inverse_counts_as_one_call_of_such_a_branch():
    def plain(f, y):
        weight = f.linear.weight
        mask, x = f.dropout(torch.ones_like(y)), y
        for _ in range(60):
            x = y - mask * nn.functional.linear(x, weight, f.linear.bias).tanh() / 8
        return x

    def ours(f, y):
        return rc.inverse(blocks.residual(f), y)

    args = Contraction(), torch.randn(8, 4, dtype=torch.float64)
    torch.testing.assert_close(trained(ours, *args), trained(plain, *args))


def test_a_dense_log_det_refuses_dropout():
    steps = blocks.residual(Contraction(0.5), log_det=True)
    with pytest.raises(ValueError, match="Turn off its dropout"):
        rc.run(steps, torch.randn(8, 4, dtype=torch.float64))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_residual_works_without_autograd(mode):
    steps = blocks.residual(Contraction().eval(), log_det=True)
    x = torch.randn(8, 4, dtype=torch.float64)
    there = rc.run(steps, x)
    with mode():
        back = rc.run(steps, there.state, inverse=True)
    torch.testing.assert_close((back.state, -back.log_det), (x, there.log_det))


def test_second_derivatives_of_a_residual():
    w, x = (
        torch.randn(2, 2, dtype=torch.float64, requires_grad=True) for _ in range(2)
    )

    def steps(w):
        return [blocks.residual(lambda x: (x @ w).tanh() / 8)] * 2

    assert torch.autograd.gradgradcheck(lambda w, x: rc.forward(steps(w), x), (w, x))
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        torch.autograd.grad(rc.inverse(steps(w), x).sum(), w, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.vmap(lambda x: rc.inverse(steps(w), x, memory=rc.Store()))(x)


def flow():
    sizes = (4,), (4,), (4, 4), (), ()
    weights = [nn.Parameter(torch.randn(size) / 8) for size in sizes]
    order, sign, linear = torch.tensor([1, 2, 3, 0]), torch.ones(4), nn.Linear(2, 2)
    steps = [
        blocks.actnorm(*weights[:2]),
        blocks.lu_linear(weights[2], order, sign),
        blocks.permute(order),
        blocks.split(),
        blocks.affine_coupling(lambda x: (linear(x), linear(x)), update=0),
        blocks.residual(lambda x: linear(x) / 4, stream=1),
        blocks.leapfrog(linear, weights[3], length=3),
        blocks.grouped([linear, linear]),
        blocks.join(),
    ]
    return steps, [*weights[:4], *linear.parameters()], [order, sign]


def test_steps_built_once_read_their_weights_at_every_run():
    x, (steps, weights, fixed) = torch.randn(8, 4), flow()
    for w in [*weights, *fixed]:
        before = rc.forward(steps, x)
        before.sum().backward()
        with torch.no_grad():
            w.copy_(-w if w.is_floating_point() else w.flip(0))
        after = rc.forward(steps, x)
        assert (after - before).abs().max() > 1e-3
        torch.testing.assert_close(rc.inverse(steps, after), x, atol=1e-4, rtol=0)


def test_containers_can_find_the_users_weights_and_modules():
    steps, weights, _ = flow()
    assert list(map(id, find(steps, nn.Parameter))) == list(map(id, weights[:4]))
    f = nn.Tanh()
    built = (
        blocks.residual(f),
        blocks.momentum([f]),
        blocks.grouped([f, abs]),
        blocks.leapfrog(f, 0.1),
        blocks.affine_coupling(f, update=0),
    )
    assert [find(own, nn.Module) for own in built] == [[f]] * 5


@pytest.mark.parametrize("run", [rc.forward, rc.inverse])
def test_a_flow_trains_under_autocast(run):
    x, (steps, weights, _) = torch.randn(64, 4), flow()

    def gradients(autocast):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            y = run(steps, x)
        assert y.dtype == torch.float32
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(y.square().sum(), weights)]
        )

    got, want = gradients(True), gradients(False)
    assert 0 < (got - want).norm() < 3e-2 * want.norm()  # A few units of 2^-8.


def test_autocast_leaves_a_linear_map_in_float32():
    x, steps = torch.randn(8, 4), blocks.lu_linear(torch.randn(4, 4))
    with torch.autocast(x.device.type, torch.bfloat16):
        got = rc.forward(steps, x)
    assert torch.equal(got, rc.forward(steps, x))


def test_squeeze_is_pixel_unshuffle_in_either_layout():
    x = torch.randn(2, 3, 6, 9)
    want = nn.functional.pixel_unshuffle(x, 3)
    assert torch.equal(rc.forward(blocks.squeeze(factor=3, axis=1), x), want)
    last = rc.forward(blocks.squeeze(factor=3), x.movedim(1, -1))
    assert torch.equal(last.movedim(-1, 1), want)
