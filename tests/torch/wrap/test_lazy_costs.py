"""Laziness keeps its saving over whole steps, and never costs more than it saves."""

import cProfile
import gc
import pstats
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from revcore.torch import wrap
from tests.harness.on_torch import peak_bytes
from tests.torch.wrap.models import Model, Products, tokens

pytestmark = pytest.mark.filterwarnings("ignore:.*logits whole")


def loss_of(logits, ids):
    return F.cross_entropy(logits.flatten(0, 1), ids.flatten())


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("head", ["trained", "frozen", "tied"])
def test_a_loop_that_holds_its_output_keeps_the_saving(head, fused):
    def peak(holds):
        model, ids = Model(32, 4096, 2, tied=head == "tied"), tokens(2, 1024)
        model.head.requires_grad_(head != "frozen")
        optimiser = torch.optim.AdamW(model.parameters(), fused=fused)

        def train():
            for _ in range(3):
                logits = model(ids)
                loss_of(logits, ids).backward()
                logits = logits if holds else None
                optimiser.step()
                optimiser.zero_grad()

        with wrap(model) as handle:
            found = peak_bytes(train)
            assert "never made whole" in repr(handle)
        return found

    logits, weight, hidden = 4 * 2048 * 4096, 4 * 4096 * 32, 4 * 2048 * 32
    held = peak(holds=True)
    assert held < logits / 4
    assert held <= peak(holds=False) + 1.1 * (hidden + weight * (head != "frozen"))


def by_position(z, y, count):
    return sum(F.cross_entropy(z[:, t], y[:, t]) for t in range(count))


def many_reductions(z, y, count):
    return sum((z * (1 + k)).logsumexp(-1).mean() for k in range(count // 8))


def many_losses(z, y, count):
    return sum(loss_of(z, y.roll(k, 1)) for k in range(count // 8))


def long_chain(z, y, count):
    for _ in range(2 * count):
        z = z * 0.999 + 0.001
    return loss_of(z, y)


def growing_sum(z, y, count):
    for k in range(count // 4):
        z = z + torch.full(z.shape, 0.01 * k)
    return loss_of(z, y)


def reused_twice(z, y, count):
    for _ in range(count // 8):
        z = (z + z.tanh()) / 2
    return loss_of(z, y)


LOSSES = [
    by_position,
    many_reductions,
    many_losses,
    long_chain,
    growing_sum,
    reused_twice,
]


def stepper(loss, count):
    model, ids = Model(64, 1000, 1), tokens(2, 256)
    return model, lambda: loss(model(ids), ids, count).backward()


@pytest.mark.parametrize("loss", LOSSES)
def test_no_more_memory_than_the_plain_model(loss):
    model, step = stepper(loss, 128)
    step()
    plain = peak_bytes(step)
    with wrap(model):
        assert peak_bytes(step) <= plain


def work(step):
    """Python calls, and multiplications in products."""
    with cProfile.Profile() as profile:
        step()
    with Products() as products:
        step()
    return pstats.Stats(profile).total_calls, products.total


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES)
def test_work_grows_no_faster_than_the_program(loss):
    found = []
    for count in 64, 256:
        model, step = stepper(loss, count)
        with wrap(model):
            step()
            found.append(work(step))
    for short, long in zip(*found, strict=True):
        assert long <= 4.4 * short


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 8))

    def forward(self, y):
        return self.net(y) - 0.5 * y


@pytest.mark.parametrize("rows", [128, 4096])
def test_a_small_mlp_that_widens_gives_a_real_state(rows):
    def solve():
        y = torch.ones(rows, 8)
        for _ in range(40):
            y = y + 0.01 * field(y)
        assert type(y) is torch.Tensor
        y.sum().backward()

    field = Field()
    solve()
    plain = peak_bytes(solve)
    with wrap(field):
        assert peak_bytes(solve) <= plain


def normalised_in_place(z):
    p = z.softmax(-1)
    p /= p.sum(-1, keepdim=True)


def trained(z):
    z.logsumexp(-1).sum().backward()


HABITS = {
    "dropped": lambda z: None,
    "written and dropped": normalised_in_place,
    "trained": trained,
    "made whole": lambda z: z.cumsum(1).sum().backward(),
    "a few scores, and no backward": lambda z: z[0, -1, :5].detach().clone(),
    "a few scores": lambda z: trained(z) or z[0, -1, :5].detach().cpu().clone(),
    "two columns": lambda z: trained(z) or z.detach()[:, -1, [5, 9]],
    "a metric after the backward": lambda z: trained(z) or z.max(),
    "a metric before it": lambda z: (z.amax(-1).amax(), trained(z)),
}


@pytest.mark.parametrize("habit", HABITS)
def test_what_a_loop_logs_keeps_no_activation_even_with_no_collector(habit):
    def train(steps):
        log = []
        for _ in range(steps):
            log.append(HABITS[habit](logits := model(ids)))
            optimiser.step()
            optimiser.zero_grad()
            del logits

    model, ids = Model(64, 1000, 2), tokens(2, 256)
    optimiser = torch.optim.SGD(model.parameters(), 1e-6)
    with wrap(model):
        train(1)
        gc.disable()
        try:
            few, many = (peak_bytes(partial(train, n)) for n in (2, 6))
        finally:
            gc.enable()
    hidden = 4 * 512 * 64
    assert many - few < hidden / 2


@pytest.mark.parametrize("rows", [16, 64, 256])
def test_two_losses_on_few_tokens_take_no_more_than_the_plain_model(rows):
    model, ids = Model(256, 2048, 1), tokens(1, rows)

    def step():
        logits = model(ids)
        (loss_of(logits, ids) + loss_of(logits / 2, ids)).backward()

    step()
    plain = peak_bytes(step)
    with wrap(model):
        assert peak_bytes(step) <= plain


def test_making_many_views_real_takes_linear_work():
    def step(length):
        torch.stack(model(tokens(1, length)).unbind(1))

    wrap(model := Model())
    short, long = (work(partial(step, n))[0] for n in (200, 800))
    assert long <= 4.4 * short
