"""Half precision, autocast and loss scaling."""

from functools import partial

import pytest
import torch
from torch import nn

import revcore as rc
from tests.conformance.models import plain_couplings
from tests.torch.models import OPTIONS, couple, data, dropout, grads, score, stack

EXACT = {name: o for name, o in OPTIONS.items() if o.get("exact", True)}


def device():
    return torch.get_default_device().type


def gradients(depth, dtype, autocast, run=couple, **options):
    torch.manual_seed(0)
    fs, state = stack(depth, dropout, dtype), [0.02 * x for x in data(16, dtype)]
    with torch.autocast(device(), autocast, enabled=autocast is not None):
        out = run(fs, state, **options)
    score(out).backward()
    assert all(g.isfinite().all() and g.any() for g in grads(fs))
    return [*out, *grads(fs)]


@pytest.mark.parametrize("options", EXACT.values(), ids=EXACT)
@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [
        (torch.float16, None),
        (torch.bfloat16, None),
        (torch.float32, None),
        (torch.float64, None),
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float16),
    ],
    ids=str,
)
def test_gradients_equal_those_of_store_bit_for_bit(dtype, autocast, options):
    got = gradients(24, dtype, autocast, **options)
    want = gradients(24, dtype, autocast, memory=rc.Store())
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_they_do_for_tied_weights_under_autocast():
    def tied(fs, state, **options):
        return couple([*fs, *fs], state, **options)

    got, want = (
        gradients(3, torch.float32, torch.bfloat16, tied, memory=m)
        for m in (rc.Reverse(), rc.Store())
    )
    assert all(map(torch.equal, got, want))


@pytest.mark.slow
def test_they_do_at_depth_1000():
    got, want = (
        gradients(1000, torch.float32, torch.bfloat16, memory=m)
        for m in (rc.Reverse(), rc.Store())
    )
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_matches_the_plain_loop(autocast):
    got, want = (
        torch.cat([x.flatten() for x in gradients(6, torch.float32, autocast, run)])
        for run in (couple, plain_couplings)
    )
    # The streams differ in their last bit, which flips a few half-precision roundings.
    assert (got - want).norm() / want.norm() < 2 * torch.finfo(autocast).eps


def test_a_backward_inside_autocast_replays_a_forward_that_was_outside():
    def run(memory):
        torch.manual_seed(0)
        fs = stack(dtype=torch.float32)
        loss = score(couple(fs, data(dtype=torch.float32), memory=memory))
        with torch.autocast(device(), torch.bfloat16):
            loss.backward()
        return grads(fs)

    torch.testing.assert_close(run(rc.Reverse()), run(rc.Store()), rtol=0, atol=0)


class Router(nn.Module):
    """Saves tensors whose shapes depend on the data."""

    def __init__(self):
        super().__init__()
        self.expert = nn.Linear(8, 8)

    def forward(self, x):
        rows = (x[:, 0] > 0).nonzero()[:, 0]
        return torch.zeros_like(x).index_add(0, rows, self.expert(x[rows]).to(x.dtype))


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_grad_scaler_skips_an_overflowed_step(options, where):
    torch.manual_seed(0)
    fs = nn.ModuleList([Router(), *stack(3, dtype=torch.float32)])
    optimiser = torch.optim.SGD(fs.parameters(), 0.1)
    scaler = torch.amp.GradScaler(
        device(), init_scale=2.0**40 if where == "backward" else 1.0
    )
    gain = 1e9 if where == "forward" else 1.0
    before, scale = [p.clone() for p in fs.parameters()], scaler.get_scale()
    with torch.autocast(device(), torch.float16):
        branches = [fs[0], lambda x: gain * fs[1](x), *fs[2:]]
        loss = score(couple(branches, data(16, torch.float32), **options))
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
    assert scaler.get_scale() == scale / 2
    assert all(map(torch.equal, before, fs.parameters()))


def test_two_planes_give_what_one_wide_plane_does(monkeypatch):
    """It serves devices without float64, such as MPS."""
    wide = gradients(24, torch.float32, None)
    monkeypatch.setattr("revcore_torch._arrays.prefers_float64", lambda x: False)
    split = gradients(24, torch.float32, None)
    torch.testing.assert_close(
        split, gradients(24, torch.float32, None, memory=rc.Store()), rtol=0, atol=0
    )
    torch.testing.assert_close(split[:2], wide[:2], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_transposed_stream_draws_the_plain_loops_masks(options, dtype):
    """Dropout draws in the order of memory, so each stream must keep its strides."""
    fs = [nn.Sequential(nn.Dropout(), nn.Linear(8, 8)).to(dtype) for _ in range(6)]
    x = torch.randn(2, 8, 5, dtype=dtype).mT.requires_grad_()
    results = []
    for run in (plain_couplings, partial(couple, **options)):
        torch.manual_seed(0)
        out = run(fs, (x, x))
        results.append((*out, *torch.autograd.grad(score(out), x)))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
