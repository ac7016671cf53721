"""How often the guard raises for noise, and how often it misses a fault.

The noise is that of a GPU: each product sums its halves in a new order, in the dtype that
it computes in, and some results are off by one unit in the last place. The yardstick is
the error of `torch.utils.checkpoint` under the same noise, against float64.
"""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import revcore as rc

WIDTH, TOKENS = 32, 64


class Noisy(nn.Module):
    """A pre-norm MLP. `fault` changes its activations in every call but the first."""

    def __init__(self, depth):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Parameter(torch.randn(2 * WIDTH, WIDTH) / (WIDTH * depth) ** 0.5)
        self.noise, self.fault, self.calls = None, None, []

    def forward(self, x):
        h = nn.functional.gelu(self.up(self.norm(x)))
        if self.fault and self.calls:
            h.data = self.fault(h.data)  # So that only the numbers can give it away.
        self.calls.append(None)
        return Product.apply(h, self.down, self.noise)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, w, noise):
        ctx.save_for_backward(h, w)
        if noise is None:
            return h @ w
        generator = torch.Generator(h.device).set_state(noise[0])
        parts = torch.randperm(len(w), generator=generator).chunk(4)
        y = sum(h[:, part] @ w[part] for part in parts)
        nudged = torch.rand(y.shape, generator=generator) < 0.1
        noise[0] = generator.get_state()
        return torch.where(nudged, y * (1 + torch.finfo(y.dtype).eps), y)

    @staticmethod
    def backward(ctx, g):
        h, w = ctx.saved_tensors
        return g @ w.T, h.T @ g, None


class Pair(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.branch = branch

    def forward(self, state):
        return state[1], state[0] + self.branch(state[1])


def plain(branches, state, call=lambda f, x: f(x)):
    for f in branches:
        state = state[1], state[0] + call(f, state[1])
    return state


def checkpointed(branches, state):
    return plain(branches, state, lambda f, x: checkpoint(f, x, use_reentrant=False))


def wrapped(branches, state, **options):
    model = nn.Sequential(*map(Pair, branches))
    rc.torch.wrap(list(model), memory=rc.Checkpoint(**options))
    return model(state)


RUNS = {
    "Reverse": lambda fs, s, **o: rc.forward(
        rc.alternate(fs), s, memory=rc.Reverse(**o)
    ),
    "Checkpoint": lambda fs, s, **o: rc.forward(
        rc.alternate(fs), s, memory=rc.Checkpoint(**o)
    ),
    "wrap": wrapped,
}


class Trial:
    def __init__(self, depth, dtype, seed):
        torch.manual_seed(seed)
        self.dtype, self.seed = dtype, seed
        self.branches = nn.ModuleList(Noisy(depth) for _ in range(depth)).to(dtype)
        self.x, self.target = torch.randn(2, TOKENS, WIDTH).to(dtype)
        self.want = self.gradient(plain, torch.float64, noisy=False)
        self.yardstick = self.error(checkpointed)

    def gradient(self, run, dtype, noisy=True, fault=None, **options):
        branches, x = copy.deepcopy(self.branches).to(dtype), self.x.to(dtype)
        # A state in a list, since a replay would wind back a generator.
        noise = [torch.Generator(x.device).manual_seed(self.seed).get_state()]
        for f in branches:
            f.noise = noise if noisy else None
        branches[1].fault = fault
        a, b = run(branches, (x, x), **options)
        (a.double() + 2 * b - self.target).square().sum().backward()
        return torch.cat([p.grad.flatten().double() for p in branches.parameters()])

    def error(self, run, **options):
        """Of the gradient, or `None` if the guard refuses it."""
        try:
            got = self.gradient(run, self.dtype, **options)
        except rc.ReconstructionError:
            return None
        return float((got - self.want).norm() / self.want.norm())


def faults(size):
    """A gain on all tokens, and the loss of as many as make the same error."""
    lost = max(round(TOKENS * size**2), 1)
    yield lambda h: h * (1 + size)
    yield lambda h: h * (torch.arange(TOKENS) >= lost)[:, None]


pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("name", RUNS),
    pytest.mark.parametrize("depth", [4, 24, 100]),
    pytest.mark.parametrize(
        "dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str
    ),
]


def test_noise_raises_no_alarm(name, depth, dtype):
    for seed in range(3):
        trial = Trial(depth, dtype, seed)
        error = trial.error(RUNS[name])
        assert error is not None
        assert error <= 2 * trial.yardstick


def test_no_fault_passes_that_matters(name, depth, dtype):
    trial = Trial(depth, dtype, seed=3)
    errors = [
        trial.error(RUNS[name], fault=fault)
        for size in (1e-4, 1e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0)
        for fault in faults(size)
    ]
    assert errors[-2:] == [None, None]
    assert max(filter(None, errors), default=0) <= max(5 * trial.yardstick, 1e-3)
