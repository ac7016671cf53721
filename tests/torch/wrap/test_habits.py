"""What training scripts do with outputs and activations works as on the plain model."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import revcore as rc

WORDS = 200


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.act, self.down = (
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
        )

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


class Model(nn.Module):
    def __init__(self, width=32, make=Block):
        super().__init__()
        self.table, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS)
        self.layers = nn.ModuleList(make(width) for _ in range(3))

    def forward(self, ids):
        x = self.table(ids)
        for layer in self.layers:
            x = self.call(layer, x)
        return self.head(x)

    def call(self, layer, x):
        return layer(x)


def step(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(1)


def a_backward_from_the_logits(model, ids):
    (z := model(ids)).backward(torch.ones(z.shape))
    return [p.grad for p in model.parameters()]


def numpys_keywords(model, ids):
    z = model(ids)
    return z.chunk(2, axis=-1), z.topk(2, axis=1)[0], torch.flatten(input=z, end_dim=1)


def parts_that_overlap(model, ids):
    return model(ids).tensor_split([10, 5], 1)


def a_change_of_shape_in_place(model, ids):
    (z := model(ids).detach().clone()).unsqueeze_(0)
    (y := model(ids) * 2).unsqueeze_(0)
    return z.ndim, y.ndim


def writes_through_views(model, ids):
    z = model(ids).detach()
    z[torch.tensor(1)] *= 2
    row = z[torch.tensor(2)]
    row *= 3
    return z


def an_operand_that_changes_unseen(model, ids):
    z = model(ids) + (bias := torch.ones(*ids.shape, 1))
    bias.data.zero_()
    return z


def metrics_in_inference_mode(model, ids):
    z = model(ids)
    with torch.inference_mode():
        return z.softmax(-1).amax(-1)


def copies_that_are_read_after_the_step(model, ids):
    z = model(ids)
    copies = z.clone().detach(), z.detach().to(copy=True)
    step(model)
    return copies


def an_activation_that_is_logged_after_the_step(model, ids):
    log = {}
    model.layers[1].act.register_forward_hook(
        lambda _, args, y: log.update(y=y.detach())
    )
    model(ids).logsumexp(-1).sum().backward()
    step(model)
    return log["y"]


def views_of_a_transpose(model, ids):
    z = model(ids).transpose(1, 2)
    return z.contiguous().view(len(ids), -1), z.log_softmax(1).view(len(ids), -1)


@pytest.mark.parametrize(
    "habit",
    [
        a_backward_from_the_logits,
        numpys_keywords,
        parts_that_overlap,
        a_change_of_shape_in_place,
        writes_through_views,
        an_operand_that_changes_unseen,
        metrics_in_inference_mode,
        copies_that_are_read_after_the_step,
        an_activation_that_is_logged_after_the_step,
        views_of_a_transpose,
    ],
)
@pytest.mark.filterwarnings("ignore:.*logits whole")
def test_like_the_plain_model(habit):
    results = []
    for is_wrapped in (True, False):
        torch.manual_seed(0)
        model, ids = Model().double(), torch.randint(WORDS, (4, 512))
        handle = is_wrapped and rc.torch.wrap(model)
        results.append(habit(model, ids))
        assert not handle or "token-wise parts tiled" in repr(handle)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("make", [torch.jit.script, torch.fx.symbolic_trace])
def test_layers_that_are_scripted_or_traced(make):
    with warnings.catch_warnings(action="ignore"):  # Scripting is deprecated.
        model, ids = (
            Model(8, lambda width: make(Block(width))),
            torch.randint(WORDS, (2, 8)),
        )

    def gradients():
        return torch.autograd.grad(
            model(ids).logsumexp(-1).sum(), list(model.parameters())
        )

    want = gradients()
    assert len(rc.torch.wrap(model).layers) == 3
    torch.testing.assert_close(gradients(), want)


def test_a_loop_that_goes_round_its_layers_calls_is_told():
    model = Model()
    model.call = lambda layer, x: layer.forward(x)
    rc.torch.wrap(model)
    with pytest.warns(RuntimeWarning, match="called none of its wrapped layers"):
        model(torch.randint(WORDS, (2, 8)))


def test_layers_that_run_without_gradients_are_not_taken_for_uncalled():
    model = Model()
    model.call = lambda layer, x: checkpoint(layer, x, use_reentrant=True)
    rc.torch.wrap(model)
    with warnings.catch_warnings(action="error"):
        model(torch.randint(WORDS, (2, 8))).sum().backward()
    assert all(p.grad is not None for p in model.parameters())


def test_the_output_of_a_sequential_outlasts_a_step():
    model, ids = (
        nn.Sequential(nn.Embedding(WORDS, 8), Block(8), nn.Linear(8, WORDS)),
        torch.arange(WORDS),
    )
    want = model(ids)
    rc.torch.wrap(model)
    got = model(ids)
    step(model)
    assert got.equal(want)
