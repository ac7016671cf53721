"""Branches, and the ways to run them that must all behave alike."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn

import revcore as rc
import revcore_torch._budget.cache
from revcore._program.spans import Span
from revcore._strategies.costs import peak
from revcore._strategies.planner import best_spans, least_budget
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


class EveryMode(rc.Budget):
    """Plans spans of every kind, whatever their sizes."""

    def spans(self, profiles):
        modes, count = itertools.cycle(["invert", "keep", "recompute"]), len(profiles)
        ends = sorted({*range(1, count, 2), 0, count - 1, count})
        return [Span(next(modes), *pair) for pair in itertools.pairwise(ends)]


class Halfway(rc.Budget):
    """The planner's own choice, between the least memory and the most."""

    def spans(self, profiles):
        most = peak(profiles, [Span("keep", 0, len(profiles))])
        return best_spans(profiles, (least_budget(profiles) + most + 1) // 2)


def within_a_budget(kind, branches, state, measured=True):
    """From sizes that were remembered, or that this call has to measure."""
    if not measured:
        revcore_torch._budget.cache._KNOWN.clear()
    return couple(branches, state, memory=kind("1TB"))


RUNS = {name: partial(couple, **options) for name, options in OPTIONS.items()}
RUNS["layers"] = as_layers
RUNS["budget"] = partial(within_a_budget, EveryMode)
RUNS["measuring"] = partial(within_a_budget, EveryMode, measured=False)
RUNS["planned"] = partial(within_a_budget, Halfway, measured=False)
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
