"""Train a Flax NNX transformer on the words of Python's own documentation.

The model knows nothing of revcore. One line, `rc.jax.wrap(loss)`, recomputes its layers,
and makes its logits and its attention in tiles.
"""

import argparse
import re
from pydoc_data.topics import topics

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import revcore as rc

WIDTH = 64


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norms = nnx.List([nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2)])
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.norms[0](x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.norms[1](x)))))


class Model(nnx.Module):
    def __init__(self, words, tokens, layers, rngs):
        self.words = nnx.Embed(words, WIDTH, rngs=rngs)
        self.places = nnx.Embed(tokens, WIDTH, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(rngs) for _ in range(layers)))
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)

    def __call__(self, ids):
        x = self.words(ids) + self.places(jnp.arange(ids.shape[1]))
        return self.words.attend(self.norm(self.blocks(x)))


def loss(model, ids):
    logits = model(ids[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


def trainer(loss):
    @nnx.jit
    def train(model, optimiser, ids):
        value, gradients = nnx.value_and_grad(loss)(model, ids)
        optimiser.update(model, gradients)
        return value

    return train


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args(argv)

    text = re.findall(r"\w+|\S", " ".join(topics.values()).lower())
    words, ids = np.unique(text, return_inverse=True)
    rng = np.random.default_rng(0)

    def batch():
        starts = rng.integers(len(ids) - args.tokens, size=(2, 1))
        return jnp.asarray(ids[starts + np.arange(args.tokens + 1)])

    model = Model(len(words), args.tokens, args.layers, nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    wrapped = rc.jax.wrap(loss)
    plain, train = (
        trainer(fn).lower(model, optimiser, batch()).compile() for fn in (loss, wrapped)
    )
    sizes = [
        step.memory_analysis().temp_size_in_bytes / 2**20 for step in (plain, train)
    ]
    print(wrapped)
    print("A step takes {:.0f} MiB without `wrap`, and {:.0f} with it.".format(*sizes))
    losses = [float(train(model, optimiser, batch())) for _ in range(args.steps)]
    print(f"loss {losses[0]:.2f} -> {losses[-1]:.2f}")
    return losses[0], losses[-1], *sizes


if __name__ == "__main__":
    main()
