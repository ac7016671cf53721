"""What cannot be replayed raises, and names its step."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import revcore as rc
from tests.conformance.models import plain_couplings
from tests.torch.models import (
    WIDTH,
    couple,
    data,
    every_run,
    grads,
    mlp,
    score,
    stack,
    unrepeatable,
)


def loss_with(run, second, fs=None):
    fs = fs or stack(6)
    return score(run([fs[0], second, *fs[2:]], data()))


@every_run
@pytest.mark.parametrize("source", ["numpy", "random"])
def test_randomness_that_cannot_be_replayed(run, source):
    noise = {
        "numpy": lambda: torch.as_tensor(np.random.rand(WIDTH)),
        "random": random.random,
    }[source]
    f = mlp()
    with pytest.raises(rc.ReconstructionError, match=r"Step 1 .*NumPy or `random`"):
        loss_with(run, lambda x: f(x) * noise()).backward()


@every_run
def test_a_wrong_replay_behind_a_right_value(run):
    """An adapter's second weight starts at zero, so the value is zero for any mask."""
    up = nn.Linear(WIDTH, WIDTH).double()
    nn.init.zeros_(up.weight)
    loss = loss_with(run, lambda x: up(x * unrepeatable(*x.shape)))
    with pytest.raises(rc.ReconstructionError, match="Step 1 "):
        loss.backward()


class Scaled(nn.Linear):
    gain = 1.0

    def forward(self, x):
        return self.gain * super().forward(x)


@every_run
def test_a_rebound_attribute(run):
    loss = loss_with(run, f := Scaled(WIDTH, WIDTH).double())
    f.gain = 1.01
    with pytest.raises(rc.ReconstructionError, match=r"Step 1 .*attribute"):
        loss.backward()


@every_run
def test_one_token_routed_to_another_expert(run):
    experts, route = stack(2), torch.tensor([0, 1, 0, 1, 1])

    def mixture(x):
        parts = [(route == i, expert) for i, expert in enumerate(experts)]
        return sum(
            torch.zeros_like(x).index_put([rows], f(x[rows])) for rows, f in parts
        )

    loss = loss_with(run, mixture)
    route = torch.tensor([0, 1, 0, 1, 0])
    with pytest.raises(rc.ReconstructionError, match=r"Step 1 .*replay saved.*shape"):
        loss.backward()


@every_run
@pytest.mark.parametrize("owner", ["module", "lambda", "closure"])
def test_weights_changed_by_however_little(run, owner):
    f = mlp()
    weight = f[1].weight
    branches = {
        "module": f,
        "lambda": lambda x: f(x),
        "closure": lambda x: (x @ weight.T) @ weight,
    }
    loss = loss_with(run, branches[owner])
    with torch.no_grad():
        weight += 1e-12
    with pytest.raises(rc.ReconstructionError, match=r"Step 1 .*inplace.*optimiser"):
        loss.backward()


@every_run
def test_weights_changed_behind_autograds_back(run):
    loss = loss_with(run, f := mlp())
    f[1].weight.data *= 1.01
    with pytest.raises(rc.ReconstructionError, match="Step 1 "):
        loss.backward()


@every_run
def test_a_saved_tensor_overwritten_inside_a_branch(run):
    for each in (plain_couplings, run):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss_with(each, lambda x: x.tanh().mul_(2)).backward()


@every_run
def test_a_second_backward_without_retain_graph(run):
    loss = loss_with(run, mlp())
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("exact", [True, False])
def test_a_branch_that_writes_its_input(exact):
    state = data()
    before = [x.clone() for x in state]
    with pytest.raises(ValueError, match=r"Step 0 \(ReLU\) wrote.*inplace=False"):
        couple([nn.ReLU(inplace=True)], state, exact=exact)
    torch.testing.assert_close(list(state), before)


def test_a_layer_may_write_its_input_but_not_the_callers():
    x, f = data()[0].requires_grad_(), mlp()
    before = x.detach().clone()
    layers = [nn.ReLU(inplace=True), f, nn.ELU(inplace=True), f]
    got = torch.autograd.grad(rc.forward(map(rc.Layer, layers), x).sum(), x)
    torch.testing.assert_close(x.detach(), before)
    torch.testing.assert_close(
        got, torch.autograd.grad(nn.Sequential(*layers)(x.clone()).sum(), x)
    )


@every_run
def test_the_caller_may_reuse_its_input_before_the_backward(run):
    found = []
    for reuse in (False, True):
        torch.manual_seed(0)
        fs, state = stack(1), data()
        loss = score(run(fs, state))
        if reuse:
            state[1].zero_()
        loss.backward()
        found.append(grads(fs))
    torch.testing.assert_close(*found)


def test_a_tensor_from_a_replay_says_where_it_came_from():
    f, losses = mlp(), []

    def branch(x):
        losses.append((y := f(x)).square().sum())
        return y

    score(couple([branch], data())).backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="clear the list"):
        losses[-1].backward()


@pytest.mark.parametrize("on_drift", ["nan", "ignore"])
def test_drift_without_an_error(on_drift):
    fs = stack()

    def noisy(x):
        return fs[0](x).masked_fill(unrepeatable(*x.shape) < 0.5, 0)

    score(
        couple([noisy, *fs[1:]], data(), memory=rc.Reverse(on_drift=on_drift))
    ).backward()
    assert all(g.isfinite().all() for g in grads(*fs[1:]))
    assert all(g.isnan().any() == (on_drift == "nan") for g in grads(fs[0]))


def test_two_threads_with_dropout_and_batch_norm_are_right():
    fs = stack(extra=lambda: [nn.Dropout(0.3), nn.BatchNorm1d(16)])
    state = data()

    def work(_):
        loss = score(couple(fs, state, memory=rc.Reverse(tolerance=0)))
        return torch.autograd.grad(loss, fs[0][1].weight)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(40)))
    assert [int(f[3].num_batches_tracked) for f in fs] == [40] * 4
