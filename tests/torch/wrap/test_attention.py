"""Attention in a wrapped layer, against the same model unwrapped."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import revcore as rc
from revcore.torch import wrap
from revcore_torch import _private
from tests.torch.wrap.models import (
    Model,
    assert_same,
    error,
    gradient,
    gradients,
    peak,
    tokens,
)

LENGTH = 600
PLACES = torch.arange(LENGTH)
GAPS = PLACES[:, None] - PLACES
sdpa = F.scaled_dot_product_attention


class Attention(nn.Module):
    def __init__(self, attend, width):
        super().__init__()
        self.attend, self.qkv = attend, nn.Linear(width, 3 * width)
        self.slopes = nn.Parameter(torch.rand(2, 1, 1))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.attend(self, q, k, v).transpose(1, 2).flatten(2)


def by_hand(change=lambda self, s: s, dropout=0.0):
    def attend(self, q, k, v):
        scores = change(self, q @ k.mT / 2).masked_fill(GAPS < 0, -torch.inf)
        return F.dropout(scores.softmax(-1), dropout) @ v

    return attend


def as_einsum(self, q, k, v):
    weights = torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1)
    return torch.einsum("bhqk,bhkd->bhqd", weights, v)


def with_sinks(self, q, k, v):
    scores = q @ k.mT
    both = torch.cat([scores, self.slopes.expand(len(q), -1, LENGTH, 1)], -1)
    return (both - both.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def fused(mask=None, **options):
    return lambda self, q, k, v: sdpa(q, k, v, mask, **options)


TILED = {
    "causal": by_hand(),
    "cap": by_hand(lambda self, s: 5 * torch.tanh(s / 5)),
    "trained bias": by_hand(lambda self, s: s - self.slopes * PLACES / 99),
    "dropout": by_hand(dropout=0.2),
    "einsum": as_einsum,
    "sinks": with_sinks,
    "window": fused((GAPS >= 0) & (GAPS < 70)),
    "packed": fused(PLACES[:, None] // 170 == PLACES // 170),
    "blind queries": fused(((GAPS >= 0) & (PLACES >= 200)).expand(2, 1, -1, -1)),
    "plain kernel": fused(dropout_p=0.2, is_causal=True),
    "grouped": lambda self, q, k, v: sdpa(
        q, k[:, :1], v[:, :1], GAPS >= 0, enable_gqa=True
    ),
}
OTHERS = {
    "fused": fused(is_causal=True),
    "mixes queries": by_hand(lambda self, s: s - s.mean(-2, keepdim=True)),
}


def model_with(attend, depth=2):
    return Model(8, depth=depth, part=partial(Attention, attend)).double()


@pytest.mark.parametrize("name", [*TILED, *OTHERS])
def test_it_is_right_and_the_handle_says_if_it_was_tiled(name):
    model, ids = model_with((TILED | OTHERS)[name]), tokens(2, LENGTH)
    want = gradients(model, lambda: model(ids, ids))
    with wrap(model) as handle:
        assert_same(gradients(model, lambda: model(ids, ids)), want)
        assert ("attention tiled" in repr(handle)) == (name in TILED), handle


def test_the_dropout_kernel_that_accelerators_take(monkeypatch):
    monkeypatch.setattr(
        F, "dropout", lambda x, p, *_: torch.native_dropout(x, p, True)[0]
    )
    model, ids = model_with(TILED["dropout"]), tokens(2, LENGTH)
    want = gradients(model, lambda: model(ids, ids))
    with wrap(model) as handle:
        assert_same(gradients(model, lambda: model(ids, ids)), want)
        assert "attention tiled" in repr(handle)


def test_autocast_decides_the_kernel():
    def mixed(self, q, k, v):  # As after a rotation by angles in float32.
        return sdpa(q.float(), k.float(), v, GAPS >= 0)

    model, ids = model_with(mixed).float(), tokens(2, LENGTH)
    model.layers[0].mlp.attend = lambda self, q, k, v: sdpa(q.float(), k, v)
    loss = torch.autocast(ids.device.type, torch.bfloat16)(lambda: model(ids, ids))
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        want = gradient(model, loss)
        with wrap(model):
            assert error(gradient(model, loss), want) < 2**-7


class Telling(nn.Module):
    """Its layers return their attention's weights, of which a loss may use some."""

    class Layer(nn.Linear):
        def forward(self, x):
            weights = (super().forward(x) @ x.mT).softmax(-1)
            return x + weights @ x, weights

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(101, 8)
        self.layers = nn.ModuleList(self.Layer(8, 8) for _ in range(3))

    def forward(self, ids, used=()):
        x, loss = self.embed(ids), 0
        for i, layer in enumerate(self.layers):
            x, weights = layer(x)
            loss = loss + (weights.square().sum() if i in used else 0)
        return loss + x.sin().sum()


@pytest.mark.parametrize("memory", [rc.Reverse(), rc.Checkpoint(1)], ids=repr)
@pytest.mark.parametrize("used", [(), (1,), (0, 2)])
def test_weights_that_a_layer_returns_are_right_if_they_are_used(used, memory):
    model, ids = Telling().double(), tokens(2, LENGTH)
    want = gradients(model, lambda: model(ids, used))
    with wrap(model, memory=memory):
        assert_same(gradients(model, lambda: model(ids, used)), want)


def test_they_are_never_made_if_they_are_not():
    wrap(model := Telling())
    ids = tokens(2, 1024)
    assert peak(model, ids, lambda *_: model(ids)) < 0.5 * 2 * 1024**2 * 4


class Kernels(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        self.count += name.startswith("_scaled_dot") and "backward" not in name
        return func(*args, **(kwargs or {}))


def test_a_budget_keeps_attentions_results_and_recomputes_the_rest():
    model, ids = model_with(OTHERS["fused"], depth=12), tokens(8, 384)
    want = gradients(model, lambda: model(ids, ids))
    budget = int(0.45 * peak(model, ids))
    with wrap(model), Kernels() as default:
        model(ids, ids).backward()
    with wrap(model, memory=rc.Budget(budget)):
        assert peak(model, ids) <= 1.05 * budget
        with Kernels() as kernels:
            assert_same(gradients(model, lambda: model(ids, ids)), want)
    assert (default.count, kernels.count) == (24, 12)


def test_a_kept_result_serves_two_backwards():
    model, ids = model_with(OTHERS["fused"], depth=12), tokens(8, 384)
    want = gradients(model, lambda: model(ids, ids))[1]
    with wrap(model, memory=rc.Budget(int(0.45 * peak(model, ids)))):
        torch.manual_seed(1)
        loss = model(ids, ids)
        with Kernels() as kernels:
            for _ in range(2):
                assert_same(gradients(model, lambda: loss, retain_graph=True)[1], want)
    assert not kernels.count


def test_torch_says_which_kernel_it_will_take():
    q = torch.ones(1, 2, 16, 8)
    for backend in SDPBackend.MATH, SDPBackend.FLASH_ATTENTION:
        with sdpa_kernel([backend, SDPBackend.MATH]), Kernels() as kernels:
            is_fused = _private.attention_is_fused(q, q, q, None, 0.0, False)
            sdpa(q, q, q)
        assert is_fused == bool(kernels.count)


class Heads(nn.Module):
    def __init__(self, options, width):
        super().__init__()
        self.options = options
        self.heads = nn.MultiheadAttention(width, 2, dropout=0.2, batch_first=True)

    def forward(self, x):
        return self.heads(x, x, x, **self.options)[0]


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    "masks",
    [{}, {"attn_mask": GAPS < 0, "key_padding_mask": (PLACES > 500).expand(2, -1)}],
    ids=["unmasked", "masked"],
)
def test_torchs_own_module(masks, need_weights):
    part = partial(Heads, masks | {"need_weights": need_weights})
    model, ids = Model(8, depth=2, part=part).double(), tokens(2, LENGTH)
    want = gradients(model, lambda: model(ids, ids))
    with wrap(model) as handle:
        assert_same(gradients(model, lambda: model(ids, ids)), want)
        assert need_weights or "attention tiled" in repr(handle)
