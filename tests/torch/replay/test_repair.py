"""What a repair, and looking for drift, may cost and disturb on Torch."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import revcore as rc
from revcore._numerics import fingerprint
from revcore._numerics.guard import Allowance
from revcore_torch._replay import host
from revcore_torch._replay.fingerprints import fingerprints, misfits
from revcore_torch._replay.sketches import packed, stacked


def calls_in_training(branch_around, depth, x, **options):
    calls = []

    def branch(x):
        calls.append(None)
        return x.relu() * 2 + x

    steps = rc.alternate([branch_around(branch)] * depth)
    sum(rc.forward(steps, (x, x), **options)).sum().backward()
    return len(calls)


def test_counting_kinks_recomputes_no_inner_checkpoint():
    def around(f):
        return lambda x: checkpoint(f, x, use_reentrant=False) / 64

    x = torch.linspace(1, 2, 8, requires_grad=True)
    assert calls_in_training(around, 4, x, exact=False) <= 3 * 4


def test_a_branch_may_free_its_own_graph():
    def force(x):
        energy = x.relu().square().sum()
        return torch.autograd.grad(energy, x)[0] / 8, energy.abs()

    x = torch.linspace(1, 2, 8, requires_grad=True)
    steps = [rc.Coupling(force, update=i, has_aux=True) for i in (0, 1)]
    sum(rc.run(steps, (x, x), exact=False).state).sum().backward()
    assert x.grad.eq(2).all()


@pytest.mark.slow
def test_a_budget_finds_room_to_repair_an_exact_segment():
    x = torch.linspace(1e-30, 2e-30, 4096, requires_grad=True)
    budgeted, plain = (
        calls_in_training(lambda f: lambda x: f(x) / 5, 160, x, memory=memory)
        for memory in (rc.Budget(60 * x.nbytes), rc.Reverse())
    )
    assert 2 * 160 < budgeted <= plain


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_caller_may_write_its_input_after_the_forward(dtype):
    w, x = (
        torch.ones((), dtype=dtype, requires_grad=True),
        torch.ones(2048, dtype=dtype),
    )
    steps = [rc.Coupling(lambda b: w * b, update=0)] * 2
    a, _ = rc.forward(steps, (x * 1e-60 + 1e-30, x))
    x.zero_()
    assert torch.autograd.grad(a.sum(), w) == (2 * 2048,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("first", [1, 0, 1e-20, torch.inf, torch.nan])
@pytest.mark.parametrize("way", ["NumPy", "Torch", "with no shortcut"])
def test_each_way_to_a_misfit_gives_the_relative_error(monkeypatch, dtype, first, way):
    x, noise = torch.randn(2, 64, 32, dtype=dtype)
    x = x.sign() + x / 4
    x[0, 0], noise[0, 0] = first, 0
    eps = torch.finfo(dtype).eps
    rows = packed(stacked(fingerprints([x], eps)))
    if way != "NumPy":
        monkeypatch.setattr(host, "_LARGEST", 0)
    if way == "with no shortcut":
        monkeypatch.setattr(fingerprint, "is_ordinary", lambda *_: False)
    same, off = (
        float(misfits([guess], [], rows, eps, Allowance(1e-5))[-1])
        for guess in (x, x * (1 + 1e3 * eps * noise))
    )
    assert same < 20 * eps
    assert 200 * eps < off < 4000 * eps


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x > 0)
        return x.clamp(min=0)

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


@pytest.mark.parametrize(
    "kink",
    [
        lambda u: torch.nn.functional.softshrink(u + 0.5),
        lambda u: u[:, None].norm(dim=-1),
        lambda u: u.index_put((u <= 0,), u.new_zeros(())),
        Gate.apply,
    ],
    ids=["softshrink", "norm", "a write through a mask", "a custom function"],
)
@pytest.mark.parametrize("level", [0.5, 0.375, 0.8125, 0.125])
def test_torchs_own_kinks_are_seen(kink, level):
    a = torch.linspace(1, 2, 64).index_fill(0, torch.arange(0, 64, 7), level)
    a.requires_grad_()

    def forward(state):
        return state[0] * 1.1 + 2.3, state[1] + kink(state[0] - level)

    def undo(state):
        a = (state[0] - 2.3) / 1.1
        return a, state[1] - kink(a - level)

    steps = [rc.Bijection(lambda s: s, lambda s: s), rc.Bijection(forward, undo)]
    got, want = (
        torch.autograd.grad(last[1].sum(), a)
        for last in (rc.forward(steps, (a, a + 20)), forward((a, a + 20)))
    )
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("memory", [rc.Reverse(), rc.Checkpoint()], ids=repr)
@pytest.mark.parametrize("exact", [True, False])
def test_a_vmap_of_grad_gives_a_jacobian_and_spoils_no_later_backward(memory, exact):
    x = torch.tensor([1e-20, 1.0, 2.0], requires_grad=True)
    steps = rc.alternate([torch.log, torch.sin])
    y = sum(rc.forward(steps, (torch.ones(3), x), memory=memory, exact=exact))
    (want,) = torch.autograd.grad((1 + x.log() + x + (1 + x.log()).sin()).sum(), x)

    def row(v):
        return torch.autograd.grad(y, x, v, retain_graph=True)[0]

    torch.testing.assert_close(
        torch.vmap(row)(torch.eye(3)), want.diag(), rtol=1e-4, atol=0
    )
    torch.testing.assert_close(row(torch.ones(3)), want, rtol=1e-4, atol=0)


def test_an_integer_stream_under_a_default_dtype_of_16_bits():
    step = rc.Bijection(lambda s: (s[0] * 2, s[1] + 1), lambda s: (s[0] / 2, s[1] - 1))
    x = torch.linspace(1, 2, 5, requires_grad=True)
    torch.set_default_dtype(torch.bfloat16)
    try:
        rc.forward([step] * 4, (x, torch.arange(3)))[0].sum().backward()
    finally:
        torch.set_default_dtype(torch.float32)
    assert x.grad.eq(16).all()
