"""`Checkpoint()` sizes its groups by what their steps save."""

import pytest
import torch
from torch import nn

import revcore as rc
from tests.harness.on_torch import peak_bytes
from tests.torch.models import count_calls


def peak(steps, x, memory):
    def step():
        rc.forward(steps, x, memory=memory).sum().backward()

    step()
    return peak_bytes(step)


def test_heavy_steps_are_replayed_one_at_a_time():
    make = nn.TransformerEncoderLayer
    steps = [rc.Layer(make(64, 4, 256, batch_first=True)) for _ in range(12)]
    x = torch.randn(4, 64, 64, requires_grad=True)
    assert peak(steps, x, rc.Checkpoint()) <= 1.01 * peak(steps, x, rc.Reverse())
    rows = rc.plan(steps, x, memory=rc.Checkpoint()).steps
    assert [row.treatment for row in rows] == 11 * ["recomputed from its input"] + [
        "stored"
    ]


@pytest.mark.parametrize("length", [1, 2, 3, 100])
def test_light_steps_share_a_state(length):
    steps, x = [rc.Layer(torch.sin)] * length, torch.ones(2**16, requires_grad=True)
    assert peak(steps, x, rc.Checkpoint()) <= (2 * length**0.5 + 7) * x.nbytes


class Widening(nn.Module):
    copies = 1

    def forward(self, x):
        return x.expand(self.copies, *x.shape).clone().sin().mean(0)


def test_a_budget_follows_a_plain_attribute():
    layers, x = [Widening() for _ in range(16)], torch.ones(2**12, requires_grad=True)
    memory = rc.Budget(64 * x.nbytes)

    def work():
        rc.forward(list(map(rc.Layer, layers)), x, memory=memory).sum().backward()

    work()
    for layer in layers:
        layer.copies = 8
    assert peak_bytes(work) <= 1.05 * memory.nbytes


class Residual(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.f = nn.Sequential(nn.Linear(16, hidden), nn.GELU(), nn.Linear(hidden, 16))

    def forward(self, x):
        return x + self.f(x)


def through_forward(layers, x, memory):
    return rc.forward(list(map(rc.Layer, layers)), x, memory=memory)


def through_wrap(layers, x, memory):
    with rc.torch.wrap(layers, memory=memory):
        return nn.Sequential(*layers)(x)


def through_scan(layers, x, memory):
    steps = torch.arange(len(layers), device="cpu")
    return rc.scan(lambda x, i: (layers[i](x), None), x, steps, memory=memory)[0]


def evaluations(run, hidden, memory):
    """How often the layers are evaluated in all, and the peak in states."""
    layers, x = list(map(Residual, hidden)), torch.ones(2048, 16, requires_grad=True)
    for p in (x, *nn.ModuleList(layers).parameters()):
        p.grad = torch.zeros_like(p)
    calls = count_calls(*(layer.f for layer in layers))
    memory = rc.Budget(memory * x.nbytes) if isinstance(memory, int) else memory
    found = peak_bytes(lambda: run(layers, x, memory).sum().backward())
    return len(calls), found / x.nbytes


every_way_in = pytest.mark.parametrize(
    "run", [through_forward, through_wrap, through_scan]
)


@every_way_in
@pytest.mark.parametrize(("slots", "fewest"), [(3, 170), (6, 124)])
def test_slots_take_revolves_evaluations(run, slots, fewest):
    assert evaluations(run, [32] * 40, rc.Checkpoint(slots))[0] == fewest


UNEVEN = [128, 128, 16, 64, 128, 128, 64, 128, 64, 32, 32, 64] * 2


@every_way_in
@pytest.mark.parametrize(
    ("hidden", "states", "most"),
    [
        ([32] * 40, 24, 119),
        ([32] * 40, 32, 86),
        ([32] * 40, 48, 81),
        ([32] * 40, 100, 69),
        (UNEVEN, 80, 48),
    ],
)
def test_a_budget_holds_in_few_evaluations(run, hidden, states, most):
    count, found = evaluations(run, hidden, states)
    assert count <= most
    assert found <= states


def test_forwards_that_wait_share_one_budget():
    layers, x = (
        [Residual(32) for _ in range(20)],
        torch.ones(2048, 16, requires_grad=True),
    )
    memory = rc.Budget(60 * x.nbytes)

    def work():
        sum(through_forward(layers, x, memory).sum() for _ in range(2)).backward()

    work()
    assert peak_bytes(work) <= 1.05 * memory.nbytes
