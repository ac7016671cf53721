"""`Checkpoint()` sizes its groups by what their steps save."""

import pytest
import torch
from torch import nn

import revcore as rc
from tests.harness.on_torch import peak_bytes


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
