"""Branches, and the ways to run them that must all behave alike."""

import contextlib
import threading
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import revcore as rc
from revcore._strategies.keeping import ByteBudget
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


class Shell(nn.Module):
    """One coupling, as a layer of a model."""

    def __init__(self, branch, is_odd):
        super().__init__()
        self.branch, self.is_odd = branch, is_odd

    def forward(self, a, b):
        return (a, b + self.branch(a)) if self.is_odd else (a + self.branch(b), b)


def as_wrapped(branches, state):
    layers = [Shell(f, i % 2) for i, f in enumerate(branches)]
    state = tuple(x.clone() for x in state)
    with rc.torch.wrap(layers):
        for layer in layers:
            state = layer(*state)
    return state


_PATCHING = threading.RLock()  # Or one thread would put back the other's patch.


def within_a_budget(retained, branches, state, **options):
    """One that has room for the residuals of so many steps, whatever their sizes."""

    def thin(budget, run):
        while len(run.retained) > retained:
            run.drop_residuals()

    with _PATCHING, mock.patch.object(ByteBudget, "thin", thin):
        return couple(branches, state, memory=rc.Budget("1TB"), **options)


RUNS = {name: partial(couple, **options) for name, options in OPTIONS.items()}
RUNS["layers"] = as_layers
RUNS["wrap"] = as_wrapped
RUNS["budget"] = partial(within_a_budget, 1)
RUNS["floating budget"] = partial(within_a_budget, 1, exact=False)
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


def unrepeatable(*shape, source=np.random):
    """Uniform numbers from NumPy, which no replay winds back."""
    return torch.as_tensor(source.random(shape), device=torch.get_default_device())


def count_calls(*modules):
    """A list that grows with each call of these, replays too, where a hook's would not."""
    calls = []
    for module in modules:
        module.forward = partial(_counted, calls.append, module.forward)
    return calls


def _counted(append, forward, *args):
    append(None)
    return forward(*args)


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


@contextlib.contextmanager
def another_thread(work=lambda: None):
    def loop():
        while not stop.wait(0.0002):
            work()

    stop, thread = threading.Event(), threading.Thread(target=loop)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
