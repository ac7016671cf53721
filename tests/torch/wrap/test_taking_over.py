"""What a model may have had done to it already, and modes besides training."""

import copy
import inspect
import pickle
import types
from functools import partial, update_wrapper

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import revcore as rc
from revcore.torch import wrap
from tests.benchmarks import settings
from tests.harness.on_torch import peak_bytes
from tests.torch.models import count_calls
from tests.torch.wrap.models import (
    Block,
    Logits,
    Model,
    Products,
    assert_same,
    gradients,
    peak,
    tokens,
)


def llama():
    torch.manual_seed(0)
    return settings.language_model(num_hidden_layers=3).double().train()


def cost(model, loss):
    """The multiplications of a step, and its peak."""
    with Products() as products:
        loss().backward()
    return products.total, peak(model, None, lambda *_: loss())


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("is_before", [True, False])
def test_hugging_faces_checkpointing_changes_nothing(is_before, is_reentrant):
    model, ids = llama(), tokens(2, 256)
    enable = partial(
        model.activation_checkpointing_enable, {"use_reentrant": is_reentrant}
    )

    def loss():
        return model(ids, labels=ids).loss

    with wrap(model):
        want, alone = gradients(model, loss), cost(model, loss)
    if is_before:
        enable()
    with wrap(model):
        if not is_before:
            enable()
        assert_same(gradients(model, loss), want)
        assert cost(model, loss) == pytest.approx(alone, rel=0.01)
    assert model.model.layers[0]._gradient_checkpointing_func.func is checkpoint
    assert (
        cost(model, loss)[1]
        < 0.6 * cost(plain := llama(), lambda: plain(ids).logits.sum())[1]
    )


def offloading(fn, *args):
    with torch.autograd.graph.save_on_cpu():
        return checkpoint(fn, *args, use_reentrant=False)


SELECTIVE = partial(
    checkpoint,
    use_reentrant=False,
    context_fn=partial(create_selective_checkpoint_contexts, []),
)


@pytest.mark.parametrize("own", [offloading, SELECTIVE], ids=["offload", "selective"])
def test_checkpointing_that_does_more_is_left_to_do_so(own):
    model, ids = llama(), tokens(2, 256)
    want = gradients(model, lambda: model(ids).logits.sin().sum())
    model._set_gradient_checkpointing(gradient_checkpointing_func=own)
    with wrap(model) as handle, Products() as products:
        assert_same(gradients(model, lambda: model(ids).logits.sin().sum()), want)
        assert "the model's own checkpointing" in repr(handle)
    assert products.total < 4.4 * 512 * sum(p.numel() for p in model.parameters())


class Checkpointing(Model):
    def forward(self, ids, options):
        x = self.embed(ids)
        for layer in self.layers:
            x = checkpoint(layer, x, **options) if options else layer(x)
        return F.cross_entropy(self.head(x).mT, ids)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_around_each_layer_adds_no_evaluation(is_reentrant):
    model, ids = Checkpointing(16).double(), tokens(4, 512)
    calls, found = count_calls(*(layer.mix for layer in model.layers)), []
    with wrap(model):
        for options in {}, {"use_reentrant": is_reentrant}:
            torch.manual_seed(1)
            calls.clear()
            used = peak(model, ids, lambda *_, options=options: model(ids, options))
            found.append((used, len(calls), [p.grad for p in model.parameters()]))
    alone, both = found
    assert both[0] <= 0.7 * peak(model, ids, lambda *_: model(ids, options))
    assert both[1] == alone[1] == 2 * 3
    assert_same(both[2], alone[2])


def scaled(self, ids, labels=None):
    return Model.forward(self, ids, labels) * 2


@pytest.mark.parametrize(
    "bind",
    [
        partial(types.MethodType, scaled),
        lambda model: update_wrapper(partial(scaled, model), model.forward),
    ],
    ids=["method", "partial"],
)
def test_a_forward_on_the_instance_is_seen_and_given_back(bind):
    model, ids = Model().double(), tokens()
    model.forward = own = bind(model)
    want = gradients(model, lambda: model.forward(ids, ids))
    with wrap(model):
        assert inspect.signature(model.forward) == inspect.signature(own)
        for each in model, copy.deepcopy(model):
            with Logits(101, 24) as logits:
                assert_same(gradients(each, partial(each.forward, ids, ids)), want)
            assert not logits.were_made
    assert model.forward == own


def test_a_pickle_with_a_forward_on_the_instance_needs_no_revcore():
    model = Model()
    model.forward = partial(scaled, model)
    with wrap(model):
        assert b"revcore" not in pickle.dumps(model)


@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.no_grad, torch.inference_mode]
)
def test_the_head_is_lazy_in_evaluation_with_or_without_a_graph(mode):
    model, ids = Model(16, 4096).eval(), tokens(2, 256, 4096)
    with mode():
        want = model(ids, ids), model(ids).argmax(-1), model(ids).detach().numpy()
        with wrap(model) as handle:
            assert peak_bytes(lambda: model(ids, ids)) < 0.5 * 512 * 4096 * 4
            assert "never made whole" in repr(handle)
            assert_same((model(ids, ids), model(ids).argmax(-1)), want[:2], 1e-5)
            if not torch.is_grad_enabled():  # Making them whole is then no news.
                assert_same(model(ids).numpy(), want[2], 1e-5)


def test_slices_of_the_logits_go_into_buffers_in_inference_mode():
    def program():
        logits, buffer = model(ids), torch.zeros(2, 4096)
        buffer[:] = logits[:, -1]
        buffer[:, :256] += logits[..., 3]
        buffer[0].copy_(logits[1, 0])
        return buffer

    model, ids = Model(16, 4096).eval(), tokens(2, 256, 4096)
    with torch.inference_mode():
        want = program()
        with wrap(model):
            assert_same(program(), want, 1e-5)


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.embed, self.encoder = nn.Embedding(101, 8), nn.TransformerEncoder(layer, 2)

    def forward(self, ids):
        padding = torch.arange(11) > torch.arange(3)[:, None] + 5
        return self.encoder(self.embed(ids), src_key_padding_mask=padding).mean(1)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("part", ["", "encoder"])
def test_torchs_encoder_still_drops_padding_in_evaluation(part):
    model = Pooling().eval()
    with torch.no_grad():
        want = model(tokens())
        with wrap(model.get_submodule(part)):
            assert_same(model(tokens()), want, 0)


def test_a_teacher_that_is_updated_keeps_its_old_scores():
    model, ids = Model(16, 4096).eval(), tokens(2, 256, 4096)
    with torch.no_grad():
        want = model(ids).logsumexp(-1)
        with wrap(model):
            logits = model(ids)
            torch._foreach_mul_(list(model.parameters()), 0.5)
            assert_same(logits.logsumexp(-1), want, 1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_decoding_and_tracing_get_ordinary_logits():
    model, ids = Model(16, 4096).eval(), tokens(2, 256, 4096)
    with wrap(model), torch.no_grad():
        assert type(model(ids.view(-1, 1))) is torch.Tensor
        traced = torch.jit.trace(model, ids, check_trace=False)
        assert_same(traced(ids // 2).amax(-1), model(ids // 2).amax(-1), 1e-5)


def test_a_sequential_is_a_model_if_it_has_a_head_or_holds_one():
    blocks, ids = [Block(16) for _ in range(3)], tokens(4, 256)
    whole = nn.Sequential(nn.Embedding(101, 16), *blocks, nn.Linear(16, 101)).double()
    for model in whole, nn.Sequential(Model(16), nn.Tanh()).double():
        loss = lambda model=model: model(ids).logsumexp(-1).sum()  # noqa: E731
        want = gradients(model, loss)
        with wrap(model) as handle:
            assert_same(gradients(model, loss), want)
            assert "3 x Block; token-wise parts tiled" in repr(handle)
            assert "never made whole" in repr(handle)
    with wrap(nn.Sequential(*blocks)) as handle:
        assert repr(handle).startswith("layers")


class Magnitude(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(101))

    def forward(self, scores):
        return self.weight * scores


class Adapted(nn.Linear):
    """A head that files its adapter by name, as PEFT's DoRA does."""

    def __init__(self):
        super().__init__(8, 101)
        self.adapters = nn.ModuleDict({"default": Magnitude()})

    def forward(self, x):
        scores = torch.einsum("btd,vd->btv", x, self.weight)
        return scores + self.adapters["default"](scores)


def test_an_adapter_on_a_head_that_is_an_einsum():
    model, ids = Model(), tokens()
    model.head = Adapted()
    want = gradients(model.double(), lambda: model(ids, ids))
    with wrap(model), Logits(101, 24) as logits:
        assert_same(gradients(model, lambda: model(ids, ids)), want)
    assert not logits.were_made


@pytest.mark.filterwarnings("ignore:A budget of .* may be too small")
@pytest.mark.parametrize(
    "name", ["LoRA with dropout", "Attention by hand", "CLIP's loss"]
)
def test_a_budget_takes_any_size_that_the_default_fits_in(name):
    model, loss = settings.SETTINGS[name].build(False)
    with wrap(model.train()):
        default, want = settings.step(model, loss)
    for size in default, 2 * default:
        with wrap(model, memory=rc.Budget(size)):
            used, got = settings.step(model, loss)
        assert used <= 1.05 * size
        assert (got - want).norm() <= 1e-5 * want.norm()
