"""Branches, and the ways to run them that must all behave alike."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn

import revcore as rc
import revcore._strategies.planner
import revcore_torch._budget.cache
from revcore._program.spans import Block
from tests.conformance.models import plain_couplings

WIDTH = 8

OPTIONS = {
    "exact": {},
    "floating": {"exact": False},
    "every": {"memory": rc.Reverse(every=2)},
    "checkpoint": {"memory": rc.Checkpoint()},
    "slots": {"memory": rc.Checkpoint(2)},
}


def couple(branches, state, **options):
    return rc.forward(rc.alternate(branches), state, **options)


def as_layers(branches, state):
    def step(f, i, state):
        return (
            plain_couplings([f], state[::-1])[::-1]
            if i % 2
            else plain_couplings([f], state)
        )

    return rc.forward(
        [rc.Layer(partial(step, f, i)) for i, f in enumerate(branches)], state
    )


def within_a_budget(branches, state, measured=True):
    """With a plan of every kind of block, from sizes just measured or remembered."""
    if not measured:
        revcore_torch._budget.cache._KNOWN.clear()
    return couple(branches, state, memory=rc.Budget(MIXED))


def every_kind_of_block(
    profiles, budget, *rest, real=revcore._strategies.planner.best_blocks
):
    if budget != MIXED:
        return real(profiles, budget, *rest)
    modes = itertools.cycle(["invert", "keep", "recompute"])
    ends = sorted({*range(1, len(profiles), 2), 0, len(profiles) - 1, len(profiles)})
    return tuple(Block(next(modes), *pair) for pair in itertools.pairwise(ends))


# For good, and for one budget only: threads and other processes use these runs too.
MIXED = 2**40 + 1
revcore._strategies.planner.best_blocks = every_kind_of_block

RUNS = {name: partial(couple, **options) for name, options in OPTIONS.items()}
RUNS["layers"] = as_layers
RUNS["budget"] = within_a_budget
RUNS["measuring"] = partial(within_a_budget, measured=False)
every_run = pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)


def mlp(*extra, dtype=torch.float64):
    layers = (
        nn.LayerNorm(WIDTH),
        nn.Linear(WIDTH, 16),
        *extra,
        nn.GELU(),
        nn.Linear(16, WIDTH),
    )
    return nn.Sequential(*layers).to(dtype)


def stack(count=4, extra=lambda: (), dtype=torch.float64):
    return nn.ModuleList(mlp(*extra(), dtype=dtype) for _ in range(count))


def dropout():
    return [nn.Dropout(0.3)]


def data(rows=5, dtype=torch.float64):
    return tuple(torch.randn(rows, WIDTH, dtype=dtype) for _ in range(2))


def score(state):
    return (state[0].sin() * state[1]).sum()


def grads(*modules):
    return [p.grad for module in modules for p in module.parameters()]


def agrees_with_plain(scenario, run, tolerance=1e-11):
    """`scenario(run)` gives the same tensors as with the plain loop, from one seed.

    The default is float64 rounding, with room for second derivatives.
    """
    results = []
    for each in (plain_couplings, run):
        torch.manual_seed(0)
        results.append(scenario(each))
    want, got = results
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
