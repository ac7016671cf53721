"""Products that `wrap` can call but not look into."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from revcore.torch import wrap
from tests.benchmarks.settings import Int8
from tests.torch.wrap.models import Gated, Model, assert_same, gradients, tokens


class ScaledByBatch(Int8):
    """As a dynamic quantiser is, with one scale for all tokens."""

    def forward(self, x):
        scale = x.detach().abs().max() / 7
        return super().forward(x + ((x / scale).round() * scale - x).detach())


class ScaledByToken(Int8):
    def forward(self, x):
        scale = x.detach().abs().amax(-1, keepdim=True) / 7
        return super().forward(x + ((x / scale).round() * scale - x).detach())


class Outliers(Int8):
    """As `LLM.int8` does, it treats a column apart if any token is large there."""

    def forward(self, x):
        is_large = (x.detach().abs() > 2).flatten(0, -2).any(0)
        return super().forward(torch.where(is_large, x, x * 0.99))


class Noisy(Int8):
    def forward(self, x):
        return super().forward(x + torch.rand_like(x) / 99)


class Counting(Int8):
    def __init__(self, linear):
        super().__init__(linear)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class Calibrating(Int8):
    limit = None

    def forward(self, x):
        if self.limit is None:
            self.limit = x.detach().abs().max() / 2
        return super().forward(x.clamp(-self.limit, self.limit))


class SettingUp(Int8):
    """As in `Linear8bitLt`, its first call moves a tensor into an object of its own."""

    def __init__(self, linear):
        super().__init__(linear)
        self.state = SimpleNamespace(given=torch.tensor(0.5), gain=None)

    def forward(self, x):
        if self.state.gain is None:
            self.state.gain, self.state.given = self.state.given, None
        return super().forward(x) * self.state.gain


class Observing(Int8):
    def __init__(self, linear):
        super().__init__(linear)
        self.seen = []

    def forward(self, x):
        self.seen.append(x.detach().abs().max())
        return super().forward(x + 0 * self.seen[-1])


class Switched(Int8):
    rate = 0.0

    def forward(self, x):
        return super().forward(F.dropout(x, self.rate))


class TrainedScale(Int8):
    def __init__(self, linear):
        super().__init__(linear)
        self.gain = nn.Parameter(torch.rand(self.out_features))

    def forward(self, x):
        return super().forward(x) * self.gain


class Coded(torch.Tensor):
    """A weight whose own `linear` is not the product with its elements."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.linear:
                return func(args[0], args[1].as_subclass(torch.Tensor) / 2, *args[2:])
            return func(*args, **(kwargs or {}))


def coded(linear):
    weight = linear.requires_grad_(False).weight.detach().as_subclass(Coded)
    del linear.weight
    linear.weight = weight
    return linear


TILED = [Int8, ScaledByToken, SettingUp, coded]
WHOLE = [ScaledByBatch, Outliers, Noisy, Counting, Calibrating, Observing, TrainedScale]


def model_with(kind):
    model = Model(16).double()
    for mlp in (m for m in list(model.modules()) if isinstance(m, Gated)):
        mlp.gate, mlp.up, mlp.down = map(kind, (mlp.gate, mlp.up, mlp.down))
    return model


@pytest.mark.parametrize("kind", TILED + WHOLE, ids=lambda kind: kind.__name__)
def test_only_those_that_treat_tokens_apart_are_tiled_and_all_are_right(kind):
    plain, model, ids = model_with(kind), model_with(kind), tokens(3, 333)
    want = gradients(plain, lambda: plain(ids, ids))
    with wrap(model) as handle:
        assert_same(gradients(model, lambda: model(ids, ids)), want)
        assert ("parts tiled" in repr(handle)) == (kind in TILED), handle
    assert_same(list(model.buffers()), list(plain.buffers()))
    assert type(model.layers[0].mlp.up) is type(plain.layers[0].mlp.up)


def test_a_trial_leaves_no_trace():
    plain, model, ids = model_with(Observing), model_with(Observing), tokens(3, 333)
    with wrap(model):
        for each in plain, model:
            torch.manual_seed(1)
            each(ids, ids)
    assert_same(*(each.layers[0].mlp.up.seen for each in (model, plain)))
    with wrap(model := model_with(coded)):
        model(ids, ids).backward()
    assert not vars(model.layers[0].mlp.up.weight)


def test_a_product_is_tried_again_when_its_attributes_change():
    plain, model, ids = model_with(Switched), model_with(Switched), tokens(3, 333)
    with wrap(model) as handle:
        model(ids, ids).backward()
        assert "parts tiled" in repr(handle)
        for each in plain, model:
            each.layers[1].mlp.up.rate = each.layers[2].mlp.down.rate = 0.5
        want = gradients(plain, lambda: plain(ids, ids))
        assert_same(gradients(model, lambda: model(ids, ids)), want)
