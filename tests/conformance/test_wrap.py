"""One language model, wrapped on Torch and on JAX, has the same gradients."""

import numpy as np
import pytest

import revcore as rc
from tests.harness import assert_close

WIDTH, WORDS, TOKENS, DEPTH = 32, 4096, 1024, 3


def block(xp, x, up, down):
    return x + xp.tanh(x @ up) @ down


@pytest.mark.slow
def test_torch_and_jax_agree(on_torch, on_jax):
    import optax
    import torch
    from torch import nn

    rng = np.random.default_rng(0)
    shapes = [(WORDS, WIDTH), *[(WIDTH, 16 * WIDTH), (16 * WIDTH, WIDTH)] * DEPTH]
    weights = [rng.normal(size=shape).astype("float32") / 16 for shape in shapes]
    ids = rng.integers(WORDS, size=TOKENS)

    class Block(nn.Module):
        def __init__(self, own):
            super().__init__()
            self.own = nn.ParameterList(own)

        def forward(self, x):
            return block(torch, x, *self.own)

    class Model(nn.Module):
        def __init__(self, table, *rest):
            super().__init__()
            self.embed = nn.Embedding.from_pretrained(table, freeze=False)
            self.layers = nn.ModuleList(
                Block(rest[i : i + 2]) for i in range(0, 2 * DEPTH, 2)
            )

        def forward(self, ids):
            x = self.embed(ids)
            for layer in self.layers:
                x = layer(x)
            logits = nn.functional.linear(x, self.embed.weight)
            return nn.functional.cross_entropy(logits[:-1], ids[1:])

    @rc.jax.wrap
    def loss(table, *rest):
        x = table[ids]
        for i in range(0, 2 * DEPTH, 2):
            x = block(on_jax.xp, x, *rest[i : i + 2])
        logits = (x @ table.T)[:-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[1:]).mean()

    model = Model(
        *(torch.asarray(w, device=torch.get_default_device()) for w in weights)
    )
    with rc.torch.wrap(model):
        model(torch.asarray(ids)).backward()
    want = tuple(p.grad.cpu().numpy() for p in model.parameters())
    assert_close(on_jax.gradients(loss, *on_jax.arrays(weights, "float32")), want, 1e-5)
    assert f"Tiled f32[{TOKENS},{WORDS}]" in repr(loss)
