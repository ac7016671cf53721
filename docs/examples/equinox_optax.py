"""Train a reversible Equinox model, with dropout, using Optax.

Equinox modules are pytrees and are pure, so they need no container: stack them, and
their keys, in the `xs` of a `Repeat`.
"""

import argparse
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import revcore as rc

WIDTH = 32


class Block(eqx.Module):
    linear: eqx.nn.Linear
    dropout: eqx.nn.Dropout

    def __init__(self, key):
        self.linear = eqx.nn.Linear(WIDTH, WIDTH, key=key)
        self.dropout = eqx.nn.Dropout(0.1)

    def __call__(self, x, *, key):
        return 0.1 * self.dropout(jax.nn.relu(self.linear(x)), key=key)


def layer(xs):
    pair, keys = xs
    return rc.alternate([partial(f, key=k) for f, k in zip(pair, keys, strict=True)])


class Model(eqx.Module):
    stem: eqx.nn.Linear
    pair: list[Block]
    head: eqx.nn.Linear
    layers: int = eqx.field(static=True)

    def __init__(self, layers, key):
        first, last, *keys = jax.random.split(key, 4)
        self.stem = eqx.nn.Linear(2, WIDTH, key=first)
        self.pair = [eqx.filter_vmap(Block)(jax.random.split(k, layers)) for k in keys]
        self.head = eqx.nn.Linear(WIDTH, "scalar", key=last)
        self.layers = layers

    def __call__(self, x, key):
        """One example, as is usual in Equinox."""
        keys = jax.random.split(key, (self.layers, 2))
        x = self.stem(x)
        a, b = rc.forward(rc.Repeat(layer, (self.pair, keys)), (x, x))
        return self.head(a + b)


def error(model, key):
    """On a new batch. No linear model can fit this target."""
    data, dropout = jax.random.split(key)
    x = jax.random.normal(data, (128, 2))
    prediction = jax.vmap(model)(x, jax.random.split(dropout, len(x)))
    return jnp.mean((prediction - jnp.abs(x[:, 0]) + jnp.abs(x[:, 1])) ** 2)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args(argv)

    first, last, *keys = jax.random.split(jax.random.key(0), 2 + args.steps)
    model, optimiser = Model(args.layers, first), optax.adam(1e-2)
    moments = optimiser.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def train(model, moments, key):
        loss, gradients = eqx.filter_value_and_grad(error)(model, key)
        updates, moments = optimiser.update(gradients, moments)
        return eqx.apply_updates(model, updates), moments, loss

    losses = []
    for key in keys:
        model, moments, loss = train(model, moments, key)
        losses.append(float(loss))
    held_out = float(eqx.filter_jit(error)(eqx.nn.inference_mode(model), last))
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, held out {held_out:.3f}")
    return losses[0], held_out


if __name__ == "__main__":
    main()
