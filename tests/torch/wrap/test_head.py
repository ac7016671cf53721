"""The lazy head, against the same model unwrapped."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import revcore as rc
from revcore.torch import wrap
from tests.torch.wrap.models import Logits, Model, assert_same, gradients, peak, tokens

WORDS = 101


def flat(loss, **options):
    return lambda z, y: loss(z.reshape(-1, WORDS), y.flatten(), **options).sum()


def ignoring(y):
    return y.masked_fill(y % 3 == 0, -100)


def weights(z):
    return torch.linspace(0.5, 2, WORDS, dtype=z.dtype)


def picked(z, y):
    return z.gather(-1, y[..., None])[..., 0]


def preference(z, y):
    scores = (picked(z[:, :-1].log_softmax(-1), y[:, 1:]) * (y[:, 1:] > 9)).sum(-1)
    return -F.logsigmoid(0.1 * (scores[0] - scores[1])) + 0 * z.detach()[y > 9].mean()


def smoothed_as_trainer_does(z, y):
    scores = -F.log_softmax(z[..., :-1, :].contiguous(), dim=-1)
    every = scores.sum(dim=-1, keepdim=True, dtype=torch.float64)
    return scores.gather(dim=-1, index=y[:, 1:, None]).mean() + every.mean() / WORDS


def entropy(z, y):
    parts = [F.log_softmax(part, -1) for part in z.view(-1, WORDS).split(7, dim=0)]
    return torch.cat([-(part.exp() * part).sum(-1) for part in parts]).mean()


def in_place(z, y):
    z /= 3
    z.mul_(2).masked_fill_(torch.arange(WORDS) == 100, -1e4).tanh_()
    return flat(F.cross_entropy)(z, y.clamp(max=99))


def written_under_a_view(z, y):
    view = z.view(-1, WORDS)
    z.mul_(3)
    return F.cross_entropy(view, y.flatten())


def distilled(z, y):
    teacher = (z.detach() * weights(z)).softmax(-1)
    return F.kl_div((z / 2).log_softmax(-1), teacher, reduction="batchmean")


def jensen_shannon(z, y):
    own, other = z.log_softmax(-1), (z.detach() * weights(z)).log_softmax(-1)
    mixture = torch.stack([own, other]).logsumexp(0)
    return sum(
        F.kl_div(mixture, x, reduction="batchmean", log_target=True)
        for x in (own, other)
    )


def reverse_kl(z, y):
    teacher = (z.detach() * weights(z)).log_softmax(-1)
    return F.kl_div(teacher, z.log_softmax(-1), reduction="sum", log_target=True)


def some_scores_written(z, y):
    z[..., 99:] = -1e4
    z[..., [3, 5]] = 0.5
    z[:, :-1] /= 0.7
    z[..., 7] += 1
    return flat(F.cross_entropy)(z, y % 99)


def stacked_heads(z, y):
    heads = torch.stack([z, z.tanh(), z / 2], 1)
    return F.cross_entropy(heads[:, 1:].flatten(0, 2), y.repeat(1, 2).flatten())


def categorical(z, y):
    policy = torch.distributions.Categorical(logits=z)
    return policy.log_prob(y).mean() + policy.entropy().mean()


def contrastive(z, y):
    scores = z.flatten(0, 1)
    by_column = F.cross_entropy(scores.T, torch.arange(WORDS) % len(scores))
    return F.cross_entropy(scores, y.flatten()) + by_column


def accuracy(z, y):
    with torch.no_grad():
        right = (z.argmax(-1) == y).sum() + z.topk(3).indices.sum() + z.isnan().any()
    return z.max(-1).values.sum() * right + z.max() + torch.min(z, 2)[0].sum()


TILED = {
    "mean": flat(F.cross_entropy),
    "ignored": lambda z, y: flat(F.cross_entropy)(z, ignoring(y)),
    "other ignored": flat(F.cross_entropy, ignore_index=7, reduction="sum"),
    "none": lambda z, y: (
        F.cross_entropy(z.mT, ignoring(y), reduction="none").sin().sum()
    ),
    "smoothing": lambda z, y: flat(F.cross_entropy, label_smoothing=0.2)(
        z, ignoring(y)
    ),
    "weights": lambda z, y: flat(F.cross_entropy, weight=weights(z))(z, ignoring(y)),
    "module": lambda z, y: nn.CrossEntropyLoss()(z.permute(0, 2, 1), y),
    "soft": lambda z, y: F.cross_entropy(
        z.flatten(0, 1), z.detach().flatten(0, 1).sin().softmax(1)
    ),
    "nll": lambda z, y: F.nll_loss(z.transpose(1, 2).log_softmax(1), ignoring(y)),
    "capped": lambda z, y: flat(F.cross_entropy)(torch.tanh(z / 2), y),
    "scaled": lambda z, y: flat(F.cross_entropy)(
        1 - z * weights(z) * y[..., None] / 99, y
    ),
    "vocabulary": lambda z, y: F.cross_entropy(z[1, :, :90], y[1] % 90),
    "masked rows": lambda z, y: F.cross_entropy(z[y > 9], y[y > 9]),
    "last token": lambda z, y: F.cross_entropy(
        z[torch.arange(3), y[:, 1] % 11], y[:, 0]
    ),
    "indexed": lambda z, y: z.flatten(0, 1)[torch.arange(33), y.flatten()].sum(),
    "by example": lambda z, y: sum(
        picked(a, b).sum() - a.logsumexp(-1).sum() for a, b in zip(z, y, strict=True)
    ),
    "z-loss": lambda z, y: (z - z.logsumexp(-1, keepdim=True)).square().mean(),
    "some words": lambda z, y: (
        z[..., [1, 2]].cumsum(1).sum() + z[:, 1:, :9].prod(1).sum()
    ),
    "divisor": lambda z, y: torch.div(1.0, z[:, -1] + 9).cumsum(-1).sum(),
    "added to a tensor": lambda z, y: (
        torch.zeros(3, WORDS, dtype=z.dtype).add_(z[:, -1]).sin().sum()
    ),
    "one word": lambda z, y: z[..., 3].sin().sum(),
    "one row": lambda z, y: z[0, -1].cumsum(0).sum() * z[1, 2].tolist()[5],
    "listed rows": lambda z, y: z[[0, 2]].logsumexp(-1).sum() + z[:, [1]].std(),
    "mse": lambda z, y: F.mse_loss(z, z.detach().cos()),
    "cat": lambda z, y: torch.cat([z, z]).sin().sum(),
    "twice": lambda z, y: flat(F.cross_entropy)(z, y) * picked(z, y).mean(),
    **{
        f.__name__: f
        for f in (
            preference,
            smoothed_as_trainer_does,
            entropy,
            in_place,
            written_under_a_view,
            distilled,
            jensen_shannon,
            reverse_kl,
            some_scores_written,
            stacked_heads,
            categorical,
            contrastive,
            accuracy,
        )
    },
}


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * ctx.saved_tensors[0] ** 2 * g


def written_through_a_view(z, y):
    early = z * 2
    view = z[:, 1:]
    view.div_(3)
    z[..., 5] = 0
    return Cube.apply(z).sum() + Cube.apply(view).mean() + early.sin().sum()


WHOLE = {
    "cumsum": lambda z, y: z.cumsum(1).sin().sum(),
    "across rows": lambda z, y: z.softmax(1).square().sum() + z.sum(0).sin().sum(),
    "Function": lambda z, y: Cube.apply(z.mT / 2).sum(),
    "dropout": lambda z, y: F.dropout(z).sum(),  # Its mask is.
    "broadcast": lambda z, y: (
        (z[:, :1] * z).sum() + (z[:1] + z.new_ones(3, 1, 1)).sum()
    ),
    "flat": lambda z, y: z.view(-1)[::7].sum(),
    "checkpoint": lambda z, y: checkpoint(TILED["capped"], z, y, use_reentrant=False),
    "view of a row": lambda z, y: z[0, 1].unfold(0, 2, 2).mul_(2).sum() + z.sin().sum(),
    "through a view": written_through_a_view,
}


@pytest.mark.parametrize("name", [*TILED, *WHOLE])
def test_losses_and_gradients(name):
    model, ids = Model(depth=2).double(), tokens()

    def loss():
        return (TILED | WHOLE)[name](model(ids), ids)

    want = gradients(model, loss)
    with wrap(model), Logits(WORDS, 24) as logits:
        assert_same(gradients(model, loss), want)
    assert logits.were_made == (name in WHOLE)


def test_a_mean_of_stacked_scores_in_16_bits_does_not_overflow():
    model, ids = Model().half(), tokens()

    def least():
        z = model(ids).masked_fill(
            torch.arange(WORDS) > 90, torch.finfo(torch.half).min
        )
        return torch.stack([z, z]).mean(0).amin(-1)

    want = least()
    with wrap(model):
        assert_same(least(), want, 0)


def test_a_trained_value_may_be_written_to_one_word_twice():
    model, ids = Model().double(), tokens()

    def loss():
        z = model(ids)
        z[..., [3, 3, 5]] = model.norm.bias[0]
        return z.logsumexp(-1).sum()

    want = gradients(model, loss)
    with wrap(model):
        assert_same(gradients(model, loss), want)


def test_every_label_ignored():
    model, ids = Model(), tokens()
    want = gradients(model, lambda: model(ids, ids * 0 - 100))
    with wrap(model):
        got = gradients(model, lambda: model(ids, ids * 0 - 100))
    assert got[0].isnan()
    assert want[0].isnan()
    assert_same(got[1], want[1])


@pytest.mark.on_cpu("a bad index kills a CUDA context")
def test_a_label_out_of_range_is_an_error():
    with (
        torch.device("cpu"),
        wrap(model := Model()),
        pytest.raises(IndexError, match="Target 101 is out of bounds"),
    ):
        model(tokens(), tokens() + WORDS)


@pytest.mark.parametrize("name", ["mean", "smoothing", "preference"])
def test_second_derivatives_repeated_backwards_and_batches(name):
    model, ids = Model(depth=2).double(), tokens()

    def derivatives():
        torch.manual_seed(1)
        loss, w = TILED[name](model(ids), ids), model.head.weight
        grad = partial(torch.autograd.grad, loss, w, retain_graph=True)
        found = [
            grad(),
            grad(),
            grad(torch.tensor([1.0, 2]).to(w), is_grads_batched=True),
        ]
        (first,) = grad(create_graph=True)
        return found, torch.autograd.grad(
            first.square().sum(), list(model.parameters())
        )

    want = derivatives()
    with wrap(model):
        assert_same(derivatives(), want)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_are_as_accurate_as_without_tiles(dtype, autocast):
    model, ids = Model(16, depth=2), tokens(4, 256)

    def error(model):
        def loss():
            with torch.autocast(ids.device.type, dtype, autocast):
                return 1024 * flat(F.cross_entropy)(model(ids).float(), ids)

        got = gradients(model, loss)[1][-2]
        assert got.dtype == model.head.weight.dtype
        return (got / 1024 - want).norm()

    for layer in model.layers:
        layer.drop.p = 0
    want = gradients(model, lambda: model(ids, ids))[1][-2]
    model = model if autocast else model.to(dtype)
    plain = error(model)
    with wrap(model) as handle:
        # Each tile's product is rounded, and then their sum: twice, however many tiles.
        assert error(model) <= 2**0.5 * plain
        assert "never made whole" in repr(handle)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.drop = base.requires_grad_(False), nn.Dropout(0.3)
        self.a, self.b = nn.Linear(8, 2, False), nn.Linear(2, WORDS, False)

    def forward(self, x):
        result = self.base(x)
        return (result + self.b(self.a(self.drop(x))) * 2).to(result.dtype)


class Functional(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


@pytest.mark.parametrize("head", [Adapted, lambda _: Functional(8, WORDS)])
def test_heads_with_adapters_hooks_or_no_linear_layer(head):
    model, ids, calls = Model(), tokens(), []
    model.head = head(model.head)
    model.double().head.register_forward_hook(
        lambda _, x, z: calls.append(0) or z * 1.5
    )
    want = gradients(model, lambda: model(ids, ids))
    with wrap(model), Logits(WORDS, 24) as logits:
        assert_same(gradients(model, lambda: model(ids, ids)), want)
    assert (len(calls), logits.were_made) == (2, False)


READS = {
    "argmax": lambda z: z.argmax(-1),
    "numpy": lambda z: torch.as_tensor(z.detach().cpu().numpy()),
    "tolist": lambda z: torch.tensor(z[0, :2].tolist()),
    "clone": lambda z: z.detach().clone(),
    "pickle": lambda z: pickle.loads(pickle.dumps(z.detach())),
    "deepcopy": lambda z: copy.deepcopy(z.data),
    "Function": lambda z: Cube.apply(z).sum(0),
}


def written_through_data(model):
    model.head.weight.data.mul_(0.5)


def written_through_numpy(model):
    model.head.weight.detach().numpy()[:] = 0


def rebound(model):
    for p in model.parameters():
        p.data = torch.ones_like(p)


def freed_and_refilled(model):
    storage = model.head.weight.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    storage.resize_(size)
    nn.init.ones_(model.head.weight)


CHANGES = {
    "none": lambda model: None,
    "step": lambda model: torch.optim.AdamW(model.parameters(), 0.1).step(),
    "fused": lambda model: torch.optim.AdamW(
        model.parameters(), 0.1, fused=True
    ).step(),
    "data": written_through_data,
    "numpy": pytest.param(written_through_numpy, marks=pytest.mark.on_cpu("NumPy")),
    "rebound": rebound,
    "freed": freed_and_refilled,
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_logits_can_be_read_whatever_has_become_of_the_weights(change, name):
    def read(wrapped):
        with torch.device("cpu" if change is written_through_numpy else ids.device):
            model, own = Model().double(), tokens()
            if wrapped:
                wrap(model)
            logits = model(own)
            TILED["mean"](logits, own).backward()
            change(model)
            return READS[name](logits), list(model.parameters())

    ids = tokens()
    assert_same(read(True), read(False), 1e-9)  # Adam divides by small gradients.


@pytest.mark.parametrize("way", ["retain_grad", "grad", "inputs", "hook"])
@pytest.mark.parametrize("name", ["mean", "smoothing", "preference", "twice"])
def test_the_gradient_of_the_logits_can_be_asked_for_after_the_loss(name, way):
    def asked():
        torch.manual_seed(0)
        model.zero_grad()
        loss, seen = TILED[name](logits := model(ids), ids), []
        if way == "grad":
            return torch.autograd.grad(loss, [logits, model.head.weight])
        if way == "retain_grad":
            logits.retain_grad()
        if way == "hook":
            logits.register_hook(lambda g: seen.append(g) or 0.1 * g)
        loss.backward(inputs=[logits] if way == "inputs" else None)
        return seen or logits.grad, [p.grad for p in model.parameters()]

    model, ids = Model().double(), tokens()
    want = asked()
    with wrap(model) as handle:
        assert_same(asked(), want)
        assert "made whole for `" in repr(handle)


def test_making_large_logits_whole_is_said():
    handle = wrap(model := Model(words=4096))
    with pytest.warns(RuntimeWarning, match="`cumsum` needs .* logits whole.*1.00 MiB"):
        model(tokens(1, 64)).cumsum(1)
    assert "made whole for `cumsum`" in repr(handle)


def test_small_logits_are_lazy_in_evaluation_only_if_they_have_a_backward():
    want = (model := Model().eval())(tokens())
    handle = wrap(model)
    with torch.no_grad():
        assert type(model(tokens())) is torch.Tensor
    got = model(tokens()).logsumexp(-1)
    assert "never made whole" in repr(handle)
    torch.testing.assert_close(got, want.logsumexp(-1))


@pytest.mark.parametrize("tied", [False, True])
def test_memory_is_a_fraction_of_checkpointings(tied):
    model, ids = Model(32, 4096, 6, tied=tied), tokens(2, 512)
    model.checkpointed = True
    theirs = peak(model, ids)
    model.checkpointed = False
    with wrap(model), warnings.catch_warnings(action="error"):
        assert peak(model, ids) < 0.1 * theirs


def test_store_switches_all_off():
    wrap(model := Model(), memory=rc.Store())
    assert type(model(tokens())) is torch.Tensor
