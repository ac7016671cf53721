"""A lazy tensor is a tensor: what the drawn programs of `test_programs.py` cannot show."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.dlpack import from_dlpack, to_dlpack

from revcore.torch import wrap
from tests.torch.wrap.models import Model, assert_same, gradients, tokens

WAYS = {
    "last position": lambda z: z[:, -1].topk(1).values[:, 0],
    "one row": lambda z: torch.stack([row[-1].max() for row in z]),
    "all rows": lambda z: z.amax(-1)[:, -1],
    "gathered": lambda z: z.gather(-1, z.argmax(-1, True))[:, -1, 0],
    "masked": lambda z: z[:, -1:][torch.ones(len(z), 1, dtype=bool)].amax(1),
    "transposed": lambda z: z.transpose(0, 2).amax(0)[-1],
    "copied": lambda z: z[:, -2:].clone().sort(-1).values[:, -1, -1],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_read_has_the_bits_of_the_whole(dtype):
    model = Model(256, 4000, 1, part=lambda _: nn.Identity()).to(dtype)
    with wrap(model) as handle:
        logits = (model(tokens(8, 33)) / 0.7).detach()
        found = {name: way(logits) for name, way in WAYS.items()}
        assert "never made whole" in repr(handle)
        with pytest.warns(RuntimeWarning, match="logits whole"):
            whole = from_dlpack(to_dlpack(logits)).amax(-1)[:, -1]
    torch.testing.assert_close(found, dict.fromkeys(WAYS, whole), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*logits whole")
@pytest.mark.parametrize("k", [1, 5])
def test_a_top_k_filter_keeps_k_words(k):
    wrap(model := Model(256, 4000, 1, part=lambda _: nn.Identity()))
    logits = model(tokens(8, 33))[:, -1]
    logits[logits < logits.topk(k).values[:, -1:]] = -torch.inf
    assert logits.isfinite().sum(-1).tolist() == [k] * 8


def on_output(attach):
    def register(module, hook):
        return module.register_forward_hook(lambda _, x, y: attach(y, hook) and None)

    return register


def negated(gradients):
    return tuple(g if g is None else -g for g in gradients)


HOOKS = {
    "module": lambda m, note: m.register_backward_hook(
        lambda _, inputs, outputs: note(outputs) or negated(inputs)
    ),
    "full": lambda m, note: m.register_full_backward_hook(
        lambda _, inputs, outputs: note(outputs) or negated(inputs)
    ),
    "full, before": lambda m, note: m.register_full_backward_pre_hook(
        lambda _, outputs: note(outputs) or negated(outputs)
    ),
    "tensor": on_output(lambda y, note: y.register_hook(lambda g: note([g]) or -g)),
    "node, before": on_output(
        lambda y, note: y.grad_fn.register_prehook(lambda gs: note(gs) or negated(gs))
    ),
    "node, after": on_output(
        lambda y, note: y.grad_fn.register_hook(lambda gs, _: note(gs) or negated(gs))
    ),
    "several tensors": on_output(
        lambda y, note: torch.autograd.graph.register_multi_grad_hook([y], note)
    ),
    "weight": lambda m, note: m.weight.register_hook(lambda g: note([g]) or -g),
    "accumulated": lambda m, note: m.weight.register_post_accumulate_grad_hook(
        lambda weight: note([weight.grad])
    ),
}


@pytest.mark.filterwarnings("ignore:.*non-full backward hook")
@pytest.mark.parametrize("place", ["head", "layers.1.mlp.gate", "layers.1.mlp.down"])
@pytest.mark.parametrize("kind", HOOKS)
def test_every_kind_of_hook_runs_once(kind, place):
    def step(prepare):
        model, ids, calls = Model(16, depth=2).double(), tokens(3, 333), []
        HOOKS[kind](model.get_submodule(place), lambda gs: calls.append(gs[0].clone()))
        prepare(model)
        model(ids, ids).backward()
        return calls, [p.grad for p in model.parameters()]

    got = step(wrap)
    assert len(got[0]) == 1
    assert_same(got, step(lambda model: None))


def as_data(z):
    x = torch.zeros((), dtype=z.dtype)
    x.data = z
    return x


def with_other_data(z):
    z.data = z.data.flip(0)
    return z


def reshaped_in_place(z):
    z.unsqueeze_(0).transpose_(1, 2).squeeze_(0)
    return z


USES = {
    "as data": as_data,
    "with other data": with_other_data,
    "parameter": lambda z: nn.Parameter(z.detach()),
    "capsule": lambda z: from_dlpack(to_dlpack(z.detach())),
    "dlpack": lambda z: torch.from_dlpack(z.detach()[1:]),
    "channels last": lambda z: z[None].to(memory_format=torch.channels_last),
    "strided": lambda z: z.as_strided((5, 7), (3, 11), 2),
    "other dtype": lambda z: z.detach().view(torch.int64).view(z.dtype),
    "out": lambda z: torch.sin(z.detach(), out=z.detach()),
    "reshaped in place": reshaped_in_place,
    "func.grad": lambda z: torch.func.grad(lambda y: y.sin().sum())(z.detach()),
    "random like": lambda z: torch.rand_like(z[0].T),
    "vmap": lambda z: torch.vmap(torch.sin)(z),
    "printed": lambda z: z * (1 + len(repr(z)) % 7 / 7),
}


@pytest.mark.parametrize("name", USES)
def test_uses_that_need_a_real_tensor(name):
    model, ids = Model().double(), tokens()

    def outcome():
        seen = []

        def loss():
            y = USES[name](z := model(ids))
            seen.extend([y.detach().clone(), torch.tensor(y.stride())])
            return F.cross_entropy(z.flatten(0, 1), ids.flatten()) + y.sin().sum()

        return gradients(model, loss), seen

    want = outcome()
    with wrap(model):
        assert_same(outcome(), want)


def test_a_reshape_in_place_after_retain_grad_is_refused_by_name():
    wrap(model := Model())
    (logits := model(tokens())).retain_grad()
    with pytest.raises(RuntimeError, match="Call `unsqueeze`"):
        logits.unsqueeze_(0)


def test_a_weight_that_numpy_already_holds_is_copied():
    with torch.device("cpu"):
        model, ids = Model().double(), tokens(3, 333)
        array = model.head.weight.detach().numpy()
        torch.manual_seed(0)
        want = model(ids)
        with wrap(model) as handle:
            torch.manual_seed(0)
            logits = model(ids)
            array[:] = 0
            assert_same(logits.amax(-1), want.amax(-1))
            assert "the weight is copied" in repr(handle)
        assert not model.head.weight.any()
