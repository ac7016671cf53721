"""Token-wise parts, against the same model unwrapped."""

import copy
import itertools
import pickle
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import revcore as rc
from revcore.torch import wrap
from tests.harness.on_torch import peak_bytes
from tests.torch.wrap.models import (
    Gated,
    Model,
    Products,
    assert_same,
    gradients,
    peak,
    tokens,
)


def sequence(*inside, after=()):
    def build(width):
        up, down = nn.Linear(width, 8 * width), nn.Linear(8 * width, width)
        return nn.Sequential(up, *inside, down, *after)

    return build


class Apply(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


class Fused(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        gate, up = self.up(x).chunk(2, dim=-1)
        return self.down(F.gelu(gate) * up)


class Transposed(Gated):
    """As GPT-2's `Conv1D` multiplies."""

    def forward(self, x):
        h = torch.addmm(self.gate.bias, x.view(-1, x.shape[-1]), self.gate.weight.T)
        return self.down(h.view(*x.shape[:-1], -1).tanh().pow(3))


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.a, self.b = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x)) * 0.5


class Adapted(Gated):
    def __init__(self, width):
        super().__init__(width)
        self.gate, self.up, self.down = map(Lora, (self.gate, self.up, self.down))


class Overwriting(Gated):
    def __init__(self, width):
        super().__init__(width)
        self.up.requires_grad_(False)

    def forward(self, x):
        x = x * 1
        hidden = self.up(x)
        x.mul_(2)
        return self.down(hidden.relu()) + x


class Checkpointed(Gated):
    def forward(self, x):
        hidden = self.up(x)
        return checkpoint(
            lambda h: self.down(h.sin() * self.gate(x)), hidden, use_reentrant=False
        )


TOKEN_WISE = {
    "gated": Gated,
    "fused": Fused,
    "transposed": Transposed,
    "lora": Adapted,
    "in place": sequence(nn.ReLU(inplace=True), nn.Dropout(0)),
    "normalised": sequence(nn.GELU(), nn.LayerNorm(128, elementwise_affine=False)),
    "dropout after": sequence(nn.GELU(), after=[nn.Dropout(0.2)]),
    "dropout inside": sequence(nn.GELU(), nn.Dropout(0.2)),
}
OTHERS = {
    "mixes tokens": sequence(Apply(lambda h: h + 1e-9 * h.roll(1, 1))),
    "batch statistics": sequence(Apply(lambda h: h - h.mean((0, 1)))),
    "softmax over tokens": sequence(nn.Softmax(1)),
    "overwrites its input": Overwriting,
    "checkpointed": Checkpointed,
}


@pytest.mark.parametrize(
    "memory", [rc.Reverse(), rc.Checkpoint(1)], ids=["default", "slots"]
)
@pytest.mark.parametrize("name", [*TOKEN_WISE, *OTHERS])
def test_only_token_wise_parts_are_tiled_and_all_are_right(name, memory):
    model = Model(16, part=(TOKEN_WISE | OTHERS)[name]).double()
    ids = tokens(3, 333)
    want = gradients(model, lambda: model(ids, ids))
    with wrap(model, memory=memory) as handle:
        assert_same(gradients(model, lambda: model(ids, ids)), want)
        assert ("parts tiled" in repr(handle)) == (name in TOKEN_WISE), handle


@pytest.mark.parametrize("name", TOKEN_WISE)
def test_tiles_lower_the_peak(name):
    model, ids = Model(16, part=TOKEN_WISE[name]), tokens(4, 1024)
    with wrap(model.layers):
        whole = peak(model, ids, lambda *_: model.layers[0](model.embed(ids)).sum())
    with wrap(model):
        assert peak(model, ids) < 0.75 * whole


class Forces(Gated):
    """It takes a derivative of its own, even under `no_grad`."""

    def forward(self, x):
        hidden = self.up(x).tanh()
        with torch.enable_grad():
            energy = self.down(hidden * self.gate.bias).square().sum()
            (force,) = torch.autograd.grad(energy, self.gate.bias)
        return self.down(hidden * force / force.norm())


@pytest.mark.parametrize("name", [*TOKEN_WISE, *OTHERS, "forces"])
def test_a_reference_pass_is_right_and_draws_the_same_numbers(name):
    def loss():
        torch.manual_seed(1)
        with torch.no_grad():
            return model(ids, ids), torch.rand(())

    model = Model(16, part=(TOKEN_WISE | OTHERS).get(name, Forces)).double()
    ids = tokens(3, 999)
    want = loss()
    with wrap(model):
        assert_same(loss(), want)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("make", [dict, SimpleNamespace])
def test_a_layer_hands_on_the_very_cache_that_it_was_given(make, mode):
    def entries(cache):
        return cache if make is dict else vars(cache)

    class Caching(Gated):
        def forward(self, x, cache):
            entries(cache)[str(id(self))] = self.up(x)
            return x + super().forward(x), cache

    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Caching(16) for _ in range(2))

        def forward(self, x, given):
            cache = given
            for layer in self.layers:
                x, cache = layer(x, cache)
                assert cache is given
            return sum(y.sin().mean() for y in (x, *entries(given).values()))

    def found():
        loss = partial(model, x, make(first=x))
        return gradients(model, loss) if torch.is_grad_enabled() else loss()

    model, x = Stack().double(), torch.randn(3, 999, 16).double()
    with mode():
        want = found()
        with wrap(model):
            assert_same(found(), want)


def test_a_reference_pass_is_tiled_and_evaluation_keeps_its_bits():
    @torch.no_grad()
    def hidden():
        with model.norm.register_forward_hook(lambda *x: found.append(x[2].sum(0))):
            return peak_bytes(lambda: model(ids, ids))

    model, ids, found = Model(32, words=17), tokens(4, 1024, words=17), []
    whole = hidden()
    model.eval()
    hidden()
    with wrap(model):
        assert hidden() >= whole
        assert torch.equal(found[2], found[1])
        model.train()
        assert hidden() < 0.6 * whole


class Columns(nn.Module):
    """Its weights have a column for each output, as those of GPT-2 have."""

    def __init__(self, width):
        super().__init__()
        self.up = nn.Parameter(torch.randn(width, 8 * width) / width)
        self.down = nn.Parameter(torch.randn(8 * width, width) / width)

    def forward(self, x):
        return (x @ self.up).tanh() @ self.down


@pytest.mark.parametrize("part", [Gated, Transposed, Columns])
def test_gradients_have_the_plain_strides(part):
    def strides():
        found = gradients(model, lambda: model(ids, ids))[1]
        return [g.stride() for g in found]

    model, ids = Model(16, part=part).double(), tokens(3, 333)
    want = strides()
    with wrap(model) as handle:
        assert strides() == want
        assert "parts tiled" in repr(handle)


def scanned(body, x, **options):
    return rc.scan(lambda x, _: (body(x), None), x, length=3, **options)[0]


def until_three(body, x, **options):
    def step(carry):
        return carry[0] + 1, body(carry[1])

    start = torch.zeros((), dtype=torch.int64), x
    return rc.while_loop(lambda c: c[0] < 3, step, start, max_steps=8, **options)[1]


@pytest.mark.slow
@pytest.mark.parametrize("memory", [None, rc.Budget("1GiB")], ids=str)
@pytest.mark.parametrize("loop", [scanned, until_three])
def test_a_wrapped_model_may_be_the_body_of_a_loop(loop, memory):
    def body(x):
        own = model(ids).softmax(-1) + logits.softmax(-1)
        return x + own[..., :16] * model.layers[0](x * gain).tanh()

    def loss(loop):
        nonlocal gain, logits
        gain, logits = model.norm.weight.exp(), model(ids)
        return loop(body, torch.ones(3, 333, 16).double()).square().mean()

    def plainly(body, x):
        for _ in range(3):
            x = body(x)
        return x

    model, ids = Model(16, depth=2).double(), tokens(3, 333)
    gain = logits = None
    want = gradients(model, lambda: loss(plainly))
    with wrap(model) as handle:
        got = gradients(model, lambda: loss(partial(loop, memory=memory)))
        assert "parts tiled" in repr(handle)
    assert_same(got, want)


class Quantised(Gated):
    """It runs on the signs of its weights, and then puts those back."""

    def forward(self, x):
        full = [p.data for p in self.parameters()]
        for p in self.parameters():
            p.data = p.data.sign() / 10
        y = super().forward(x)
        for p, data in zip(self.parameters(), full, strict=True):
            p.data = data
        return y


class Binary(nn.Linear):
    def forward(self, x):
        full = self.weight.detach().clone()
        self.weight.data.sign_().div_(10)
        y = super().forward(x)
        self.weight.data.copy_(full)
        return y


def binary(width):
    return nn.Sequential(Binary(width, 8 * width), nn.GELU(), Binary(8 * width, width))


@pytest.mark.parametrize("memory", [rc.Reverse(), rc.Checkpoint(1)], ids=str)
@pytest.mark.parametrize("part", [Quantised, binary])
def test_a_layer_may_swap_its_weights_and_put_them_back(part, memory):
    model, ids = Model(16, part=part).double(), tokens(3, 333)
    weights = copy.deepcopy(model.state_dict())
    want = gradients(model, lambda: model(ids, ids))
    with wrap(model, memory=memory) as handle:
        assert_same(gradients(model, lambda: model(ids, ids)), want)
        assert "parts tiled" in repr(handle)
    assert_same(model.state_dict(), weights, 0)


@pytest.mark.parametrize("memory", [rc.Reverse(), rc.Checkpoint(1)], ids=str)
def test_a_replay_runs_a_layer_to_its_end(memory):
    class Bracketed(Gated):
        def forward(self, x):
            depths.append(1)
            y = super().forward(x)
            depths.append(-1)
            return y

    model, ids, depths = Model(32, part=Bracketed), tokens(2, 512), []
    with wrap(model, memory=memory) as handle:
        model(ids, ids).backward()
        assert "parts tiled" in repr(handle)
    assert len(depths) >= 2 * 6
    assert sum(depths) == 0


LOOKS = {
    "norm": lambda y: y.detach().norm().item(),
    "no_grad": torch.no_grad()(lambda y: y.abs().max().item()),
    "numpy": lambda y: y.detach().cpu().numpy(),
}


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize(
    "when", [(0, None), (None, 0), (None, 1), (0, 1), (1, 0)], ids=str
)
def test_a_replay_may_look_at_other_tensors_than_its_forward(when, look):
    class Logging(Gated):
        def forward(self, x):
            wide = self.gate(x), self.up(x)
            if (which := when[len(passes)]) is not None:
                LOOKS[look](wide[which])
            return self.down(F.silu(wide[0]) * wide[1])

    def loss():
        passes.clear()
        value = model(ids, ids)
        passes.append("forward")
        return value

    model, ids, passes = Model(16, part=Logging).double(), tokens(3, 333), []
    want = gradients(model, loss)
    with wrap(model):
        assert_same(gradients(model, loss), want)


def test_a_tiled_part_that_ends_its_layer_is_evaluated_twice_in_all():
    def products():
        with Products() as counter:
            model(ids, ids).backward()
        return counter.total

    model, ids = Model(32), tokens(2, 512)
    model.checkpointed = True
    theirs = products()
    model.checkpointed = False
    with wrap(model, memory=rc.Reverse(on_drift="ignore")) as handle:
        assert products() <= theirs
        assert "parts tiled" in repr(handle)


def test_the_guard_sees_a_layer_whose_replay_stops_early():
    model, ids = Model(32), tokens(2, 512)
    sizes = itertools.count(9, 9)

    def spoil(x):  # One token, far from the elements that are sampled.
        factor = torch.ones_like(x)
        factor[1, 300, 0] += next(sizes)
        return x + (factor - 1)

    model.layers[1].drop = Apply(spoil)
    wrap(model)
    with pytest.raises(rc.ReconstructionError, match=r"Step 1 \(Block in layers\)"):
        model(ids, ids).backward()


def test_what_a_hook_takes_from_inside_a_part_is_right_after_a_step():
    def taken():
        seen = []
        with model.layers[0].mlp.gate.register_forward_hook(
            lambda *a: seen.append(a[2])
        ):
            torch.manual_seed(0)
            loss = model(ids, ids)
        loss = loss + seen[0].square().mean()
        return seen[0], torch.autograd.grad(loss, list(model.parameters()))

    model, ids = Model(16).double(), tokens(3, 333)
    want = taken()
    with wrap(model):
        got = taken()
    model.layers[0].mlp.gate.weight.data.add_(1)
    assert_same((got[0] + 0, got[1]), want)


@pytest.mark.parametrize("memory", [rc.Reverse(), rc.Budget("1GB")], ids=str)
def test_inside_checkpoints_of_the_users(memory):
    model, ids = Model(16).double(), tokens(3, 333)
    want = gradients(model, lambda: model(ids, ids))
    with wrap(model, memory=memory):
        whole = gradients(
            model, lambda: checkpoint(model, ids, ids, use_reentrant=False)
        )
        model.checkpointed = True
        assert_same((whole, gradients(model, lambda: model(ids, ids))), (want, want))


def test_second_derivatives():
    def derivatives():
        first = gradients(model, lambda: model(ids, ids), create_graph=True)[1]
        total = sum(g.square().sum() for g in first)
        return torch.autograd.grad(total, list(model.parameters()))

    model, ids = Model(16, depth=2).double(), tokens(3, 333)
    want = derivatives()
    with wrap(model):
        assert_same(derivatives(), want)


def test_a_chunked_module_is_a_child_with_the_same_keys():
    model, ids = Model(16).double(), tokens(3, 333)
    keys, want = list(model.state_dict()), gradients(model, lambda: model(ids, ids))
    whole = peak(model, ids)
    for layer in model.layers:
        layer.mlp = rc.chunked(layer.mlp, 8, axis=1)
    assert list(model.state_dict()) == keys
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(gradients(twin, lambda twin=twin: twin(ids, ids)), want)
        assert peak(twin, ids) < 0.7 * whole
    assert not model.eval().layers[0].mlp.down.training
    assert model.float().layers[0].mlp.down.weight.dtype == torch.float32


@pytest.mark.parametrize("assign", [False, True])
def test_a_chunked_module_beside_its_original_needs_no_keys_of_its_own(assign):
    stored = torch.nn.ModuleDict({"mlp": torch.nn.Linear(4, 4)})
    model, x = torch.nn.ModuleDict({"mlp": torch.nn.Linear(4, 4)}), torch.randn(6, 4)
    model["sliced"] = rc.chunked(model["mlp"], 2)
    with pytest.warns(RuntimeWarning, match="nothing under 'sliced.'"):
        model.load_state_dict(stored.state_dict(), assign=assign)
    torch.testing.assert_close(model["sliced"](x), stored["mlp"](x))

    alone = torch.nn.ModuleDict({"sliced": rc.chunked(torch.nn.Linear(4, 4), 2)})
    with pytest.raises(RuntimeError, match=r"Missing key.*sliced.weight"):
        alone.load_state_dict({})


class Normed(nn.Module):
    """As under DoRA, a wide product of other rows than the tokens is needed whole."""

    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(8 * width, width)

    def forward(self, x):
        norms = self.up(torch.eye(x.shape[-1], dtype=x.dtype)).detach().norm(dim=0)
        return self.down(F.dropout(self.up(x) / norms, 0.1))


def test_a_weights_norm_keeps_no_part_with_dropout_whole():
    model, ids = Model(32, depth=2, part=Normed).double(), tokens(2, 512)
    want = gradients(model, lambda: model(ids, ids))
    with wrap(model) as handle:
        assert_same(gradients(model, lambda: model(ids, ids)), want)
        assert "parts tiled" in repr(handle)
