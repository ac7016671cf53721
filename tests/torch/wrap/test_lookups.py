"""An embedding's gradient is as large as its table, so it is made after the layers'."""

import pytest
import torch
from torch import nn

from revcore.torch import wrap
from tests.harness.on_torch import peak_bytes
from tests.torch.wrap.models import Block, assert_same, gradients, tokens

WORDS = 80_000


class Encoder(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(WORDS, 32, **options)
        self.layers = nn.ModuleList(Block(32) for _ in range(3))

    def forward(self, ids):
        x = self.embed(ids)
        x *= 2
        for layer in self.layers:
            x = layer(x)
        return x.mean(1)


def similarity(model, ids):
    return (model(ids) * model(ids.flip(0) // 2)).sum()


@pytest.mark.parametrize("options", [{}, {"padding_idx": 0}, {"sparse": True}], ids=str)
@pytest.mark.parametrize("create_graph", [False, True])
def test_two_forwards_give_the_plain_gradients(options, create_graph):
    def found():
        loss, own, draw = gradients(
            model, lambda: similarity(model, ids), create_graph=create_graph
        )
        return loss, [x.to_dense() for x in own], [x.layout for x in own], draw

    model, ids = Encoder(**options).double(), tokens(2, 64, WORDS)
    loss, want, layouts, draw = found()
    with wrap(model):
        got = found()
    assert got[2] == layouts
    assert_same((got[0], got[1], got[3]), (loss, want, draw))


def test_it_does_not_wait_while_an_earlier_forward_is_replayed():
    def peak(is_trained):
        model.embed.weight.requires_grad_(is_trained)
        return peak_bytes(lambda: similarity(model, ids).backward())

    model, ids = Encoder(), tokens(16, 1024, WORDS)
    table = model.embed.weight.nbytes
    model.embed.weight.grad = torch.zeros_like(model.embed.weight)
    with wrap(model):
        frozen = peak(is_trained=False)
        assert frozen > 2 * table  # So the layers set the peak.
        assert peak(is_trained=True) < frozen + table / 8


def test_the_order_of_the_backward_does_not_depend_on_the_batch():
    """Or the ranks of a sharded model would gather different weights at once."""

    def order(length):
        def note(module, _, y):
            count = len(hooked)
            y.register_hook(lambda _: ran.append(count))
            hooked.append(module)

        model, hooked, ran = Encoder(), [], []
        model.embed = nn.Embedding(64, 32)
        for module in model.embed, model.layers[0]:
            module.register_forward_hook(note)
        with wrap(model):
            similarity(model, tokens(2, length, 64)).backward()
        return ran

    assert order(4) == order(999) == [3, 1, 2, 0]


@pytest.mark.parametrize("forwards", [1, 3])
def test_the_hooks_of_the_weights_run_in_the_plain_order(forwards):
    class Positioned(Encoder):
        def __init__(self):
            super().__init__()
            self.scale, self.place = nn.Linear(1, 32), nn.Embedding(64, 32)

        def forward(self, ids):
            x = self.scale(ids[..., None] / WORDS) + self.embed(ids)
            x = x + self.place(torch.arange(ids.shape[1]))
            for layer in self.layers:
                x = layer(x)
            return x.mean()

    def order():
        ran.clear()
        sum(model(tokens(2, 16, WORDS) + i) for i in range(forwards)).backward()
        return list(ran)

    model, ran = Positioned(), []
    for name in "scale", "embed", "place":
        getattr(model, name).weight.register_hook(lambda _, x=name: ran.append(x))
    want = order()
    with wrap(model):
        assert order() == want == ["place", "embed", "scale"]
