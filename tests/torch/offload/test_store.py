"""Strategies that keep their states in a folder."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import revcore as rc
from tests.harness.stores import DAMAGE, files, full_disk, slow_down

SHAPE = (64, 8)
STATE = 4 * SHAPE[0] * SHAPE[1]

STRATEGIES = {
    "Reverse": rc.Reverse,
    "Checkpoint": rc.Checkpoint,
    "Checkpoint(3)": partial(rc.Checkpoint, 3),
    "Budget": partial(rc.Budget, 40 * STATE),
}
strategies = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)


@pytest.fixture(autouse=True)
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


def layers(depth):
    torch.manual_seed(0)
    return nn.Sequential(
        *(
            nn.Sequential(
                nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 8)
            )
            for _ in range(depth)
        )
    )


def as_steps(model, x, memory):
    return rc.forward([rc.Layer(layer) for layer in model], x, memory=memory)


def wrapped(model, x, memory):
    with rc.torch.wrap(model, memory=memory):
        return model(x)


ways = pytest.mark.parametrize("way", [as_steps, wrapped])


@ways
@strategies
def test_gradients_are_plain_autograd_s_on_a_slow_disk(
    way, strategy, tmp_path, monkeypatch
):
    slow_down(monkeypatch, 0.002)
    model, x = layers(9), torch.randn(SHAPE, requires_grad=True)
    gradients = partial(torch.autograd.grad, inputs=[x, *model.parameters()])
    torch.manual_seed(1)
    want = gradients(model(x).square().sum())
    torch.manual_seed(1)
    loss = way(model, x, strategy(offload=tmp_path)).square().sum()
    for retain in (True, False):
        assert files(tmp_path)
        assert all(map(torch.equal, gradients(loss, retain_graph=retain), want))
    assert not files(tmp_path)


def test_an_exact_segment_keeps_its_accumulators_on_disk(tmp_path):
    model, x = layers(6).eval(), torch.randn(SHAPE, requires_grad=True)

    def gradients(memory):
        a, b = rc.forward(rc.alternate(model), (x, x), memory=memory)
        assert bool(files(tmp_path)) == (memory != rc.Store())
        return torch.autograd.grad((a * b).sum(), [x, *model.parameters()])

    want = gradients(rc.Store())
    for strategy in (rc.Reverse, partial(rc.Reverse, every=2), rc.Checkpoint):
        assert all(map(torch.equal, gradients(strategy(offload=tmp_path)), want))


class LiveBytes(TorchDispatchMode):
    """The most held at once. The profiler misses what another thread frees."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if (
            isinstance(result, torch.Tensor)
            and result.untyped_storage().nbytes() >= STATE
        ):
            self.storages.add(result.untyped_storage())
            self.peak = max(self.peak, sum(s.nbytes() for s in list(self.storages)))
        return result


@ways
def test_memory_is_flat_in_depth(way, tmp_path, monkeypatch):
    slow_down(monkeypatch, 0.002)

    def peak(depth, offload):
        model, x = layers(depth), torch.randn(SHAPE)
        with LiveBytes() as live:
            way(model, x, rc.Reverse(offload=offload)).sum().backward()
        return live.peak / STATE

    assert peak(24, None) >= peak(6, None) + 18
    assert peak(24, tmp_path) <= peak(6, tmp_path) + 1  # One may be on its way or not.


@ways
def test_a_dropped_graph_takes_its_files(way, tmp_path):
    y = way(layers(3), torch.randn(SHAPE), rc.Reverse(offload=tmp_path))
    assert files(tmp_path)
    del y
    assert not files(tmp_path)


@ways
def test_a_full_disk_fails_the_forward(way, tmp_path):
    with pytest.raises(OSError, match="the disk is full"), full_disk(STATE - 1):
        way(layers(2), torch.randn(SHAPE), rc.Reverse(offload=tmp_path))
    assert not files(tmp_path)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_fails_the_backward(damage, tmp_path):
    model, (harm, cause) = layers(4), DAMAGE[damage]
    loss = as_steps(model, torch.randn(SHAPE), rc.Reverse(offload=tmp_path)).sum()
    harm(files(tmp_path)[0])
    with pytest.raises(OSError, match=cause):
        loss.backward()
    assert all(p.grad is None for p in model[0].parameters())
    assert not files(tmp_path)
