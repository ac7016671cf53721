"""What only a real card can show: its kernels' habits, its graphs and its allocator."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import revcore as rc
from tests.conformance.models import plain_couplings
from tests.harness.on_torch import peak_bytes
from tests.torch.models import (
    RUNS,
    couple,
    data,
    every_run,
    score,
    stack,
)

pytestmark = pytest.mark.gpu

WIDTH = 256
dtypes = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str
)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        qkv = self.qkv(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*qkv, dropout_p=0.1, is_causal=True)
        return mixed.transpose(1, 2).flatten(2)


class Recurrent(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.rnn = kind(width, width, num_layers=2, dropout=0.3, batch_first=True)

    def forward(self, x):
        return self.rnn(x)[0]


def dense():
    return nn.Sequential(
        nn.LayerNorm(WIDTH),
        nn.Linear(WIDTH, 4 * WIDTH),
        nn.GELU(),
        nn.Dropout(0.1),
        nn.Linear(4 * WIDTH, WIDTH),
    )


def convolutional():
    return nn.Sequential(
        nn.Conv1d(128, 128, 3, padding=1),
        nn.BatchNorm1d(128),
        nn.SiLU(),
        nn.Conv1d(128, 128, 3, padding=1),
    )


def gradient(run, fs, x):
    """With one seed, of all the weights, as one vector."""
    torch.manual_seed(1)
    a, b = run(fs, (x, x))
    found = torch.autograd.grad((a.float() * b).mean(-1).sum(), [*fs.parameters()])
    return torch.cat([g.flatten() for g in found]).float()


def assert_same_bits(make, dtype):
    """A tolerance of zero raises at the first bit that differs."""
    fs = nn.ModuleList(make() for _ in range(12)).to(dtype)
    x = torch.randn(8, 128, WIDTH, dtype=dtype)
    got = gradient(partial(couple, memory=rc.Reverse(tolerance=0)), fs, x)
    want = gradient(plain_couplings, fs, x)
    # cuDNN's float32 is TF32 by default, which rounds as float16 does.
    eps = max(torch.finfo(dtype).eps, torch.finfo(torch.float16).eps)
    assert (got - want).norm() < 4 * eps * want.norm()


@dtypes
@pytest.mark.parametrize("make", [dense, convolutional, Attention])
@pytest.mark.parametrize("products", ["highest", "high"])
def test_a_replay_has_the_forwards_bits(make, dtype, products):
    torch.set_float32_matmul_precision(products)
    try:
        assert_same_bits(make, dtype)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"]
)
@pytest.mark.parametrize("by", ["switch", "priority"])
def test_a_replay_takes_the_forwards_attention_kernel(kernel, by):
    kernels = [getattr(SDPBackend, kernel)]
    if by == "priority":
        kernels += [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
        kernels += [SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]

    def within(run, *args, **options):
        with sdpa_kernel(list(dict.fromkeys(kernels)), set_priority=by == "priority"):
            return run(*args, **options)

    fs = nn.ModuleList(Attention() for _ in range(4)).bfloat16()
    x = torch.randn(8, 128, WIDTH, dtype=torch.bfloat16)
    got = gradient(partial(within, couple, memory=rc.Reverse(tolerance=0)), fs, x)
    want = gradient(partial(within, plain_couplings), fs, x)
    assert (got - want).norm() < 4 * torch.finfo(x.dtype).eps * want.norm()


@every_run
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_cudnns_own_dropout_is_replayed(run, kind):
    fs = nn.ModuleList(Recurrent(kind, 8) for _ in range(4)).double()
    x = torch.randn(3, 5, 8, dtype=torch.float64, requires_grad=True)
    direction = torch.randn_like(x)

    def loss(x):
        torch.manual_seed(1)
        return score(run(fs, (x, x)))

    (found,) = torch.autograd.grad(loss(x), x)
    slope = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6
    torch.testing.assert_close((found * direction).sum(), slope, rtol=1e-6, atol=0)


def captured(step):
    """The graph of `step()`, after the warm-up that Torch asks for."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()
    return graph, result


@pytest.mark.parametrize("on_drift", ["raise", "nan"])
@pytest.mark.parametrize("strategy", [rc.Reverse, rc.Checkpoint])
def test_a_captured_step_outlives_other_shapes(strategy, on_drift):
    fs = stack(extra=lambda: [nn.Dropout()], dtype=torch.float32)
    x, run = torch.randn(40, 8), partial(couple, memory=strategy(on_drift=on_drift))

    def step(run, x):
        return torch.autograd.grad(score(run(fs, (x, x))), [*fs.parameters()])

    graph, got = captured(partial(step, run, x))
    for rows in range(41, 120):
        step(run, torch.randn(rows, 8))
    litter = [torch.full((n,), torch.nan) for n in [128, 256] * 2000]
    x.normal_()
    torch.manual_seed(1)
    graph.replay()
    torch.manual_seed(1)
    torch.testing.assert_close(got, step(plain_couplings, x), rtol=1e-4, atol=1e-4)
    del litter


def test_drift_in_a_captured_step_gives_nan_since_nothing_can_raise():
    fs, x, gains = stack(dtype=torch.float32), torch.randn(40, 8), torch.ones(2)

    def step():
        calls = iter(gains)
        a, b = couple([*fs, lambda x: fs[0](x) * next(calls)], (x, x))
        return torch.autograd.grad(score((a, b)), fs[0][1].weight)[0]

    graph, got = captured(step)
    graph.replay()
    assert got.isfinite().all()
    gains[1] = 2
    graph.replay()
    assert got.isnan().all()


@pytest.mark.parametrize("name", ["exact", "floating", "checkpoint"])
def test_a_forward_never_waits_for_the_device(name):
    fs, state = stack(dtype=torch.float32), data(dtype=torch.float32)
    RUNS[name](fs, state)
    torch.cuda.set_sync_debug_mode("error")
    try:
        RUNS[name](fs, state)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_offload_frees_the_card():
    fs, x = nn.ModuleList(dense() for _ in range(48)), torch.randn(2**14, WIDTH)

    def peak(offload):
        steps = [rc.Layer(f) for f in fs]
        memory = rc.Reverse(offload=offload)
        return peak_bytes(lambda: rc.forward(steps, x, memory=memory).sum().backward())

    peak(None)
    assert peak("host") < peak(None) - 30 * x.nbytes
