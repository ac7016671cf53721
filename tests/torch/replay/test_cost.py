"""What a step costs the host, in counts, which unlike times repeat from run to run."""

import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import revcore as rc


def python_calls(work):
    """How many of revcore's functions `work()` enters."""
    count = 0

    def tally(frame, event, _):
        nonlocal count
        count += event == "call" and frame.f_globals["__name__"].startswith("revcore")

    sys.setprofile(tally)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def tensor_operations(work):
    seen = []

    class Listening(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    with Listening():
        work()
    return len(seen)


def branches(depth):
    return [nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(depth)]


def train(fs):
    x = torch.ones(8, 16, requires_grad=True)
    sum(rc.forward(rc.alternate(fs), (x, x))).sum().backward()


def per_step(count, make):
    """The difference of two depths, so that what a call costs once drops out."""
    torch.compiler.reset()
    train(make(32))
    shallow, deep = (count(partial(train, make(depth))) for depth in (32, 96))
    return (deep - shallow) / 64


def chunks(depth):
    return [rc.chunked(f, 4, axis=0) for f in branches(depth)]


@pytest.mark.parametrize(
    ("count", "make", "each", "most"),
    [
        (python_calls, branches, 1, 138),
        (tensor_operations, branches, 1, 77),
        (python_calls, chunks, 4, 188),
        (tensor_operations, chunks, 4, 72),
    ],
    ids=["calls", "operations", "calls of a chunk", "operations of a chunk"],
)
def test_a_step_is_lean(count, make, each, most):
    assert per_step(count, make) / each <= most


def halved(x):
    return x.sin() / 2


class Squash(nn.Tanh):
    """Not one of Torch's own operations, which `wrap` would group."""


def wrapped(x, count):
    model = nn.Sequential(*(Squash() for _ in range(count)))
    rc.torch.wrap(list(model))
    return model(x)


def scanned(x, count, **options):
    return rc.scan(lambda x, _: (halved(x), None), x, length=count, **options)[0]


def until(x, count):
    def body(carry):
        return carry[0] + 1, halved(carry[1])

    return rc.while_loop(lambda c: c[0] < count, body, (0, x), max_steps=count)[1]


KINDS = {
    "layer": (lambda x, count: rc.forward([rc.Layer(halved)] * count, x), 195),
    "wrapped layer": (wrapped, 365),
    "scan": (scanned, 38),
    "scan with slots": (partial(scanned, memory=rc.Checkpoint(100)), 400),
    "while_loop": (until, 35),
}


def calls_per_step(run, count):
    x = torch.ones(4, requires_grad=True)
    return python_calls(lambda: run(x, count).sum().backward()) / count


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_step_is_lean_at_any_length(kind):
    torch.compiler.reset()
    run, most = KINDS[kind]
    calls_per_step(run, 9)
    short, long = (calls_per_step(run, count) for count in (100, 1000))
    assert long <= most
    assert long <= 1.1 * short or kind == "scan with slots"  # Those replay more often.


def test_a_step_costs_the_same_however_large_the_model_that_it_refers_to():
    def call(model, i, x):
        return model[i](x)

    def parts(size, depth):
        model = nn.ModuleList(branches(size))
        return [partial(call, model, i) for i in range(depth)]

    small, large = (per_step(python_calls, partial(parts, size)) for size in (96, 960))
    assert large <= small
