"""Train a reversible Flax NNX model, with dropout and BatchNorm, using Optax.

`Sequential` owns the blocks. Their statistics and their RNG counts advance once a step,
as they would in a plain loop.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import revcore as rc
from revcore.flax import Sequential

WIDTH = 32


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return 0.1 * self.dropout(nnx.relu(self.norm(self.linear(x))))


def in_a_list(layers, rngs):
    """Two blocks a layer, each compiled by itself."""
    return rc.alternate([Block(rngs) for _ in range(2 * layers)])


def under_repeat(layers, rngs):
    """Two blocks whose variables are stacked over the layers, compiled once."""
    stack = nnx.vmap(lambda key: Block(nnx.Rngs(key)))
    pair = [stack(jax.random.split(rngs(), layers)) for _ in range(2)]
    return rc.Repeat(rc.alternate, pair)


class Model(nnx.Module):
    def __init__(self, build, layers, rngs):
        self.stem = nnx.Linear(2, WIDTH, rngs=rngs)
        self.body = Sequential(build(layers, rngs))
        self.head = nnx.Linear(WIDTH, 1, rngs=rngs)

    def __call__(self, x):
        x = self.stem(x)
        a, b = self.body(x, x)
        return self.head(a + b)[:, 0]


def error(model, x):
    """No linear model can fit this target."""
    return jnp.mean((model(x) - jnp.abs(x[:, 0]) + jnp.abs(x[:, 1])) ** 2)


@nnx.jit
def train(model, optimiser, x):
    loss, gradients = nnx.value_and_grad(error)(model, x)
    optimiser.update(model, gradients)
    return loss


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--repeat", action="store_true", help="scan stacked blocks")
    args = parser.parse_args(argv)

    rngs = nnx.Rngs(0)
    model = Model(under_repeat if args.repeat else in_a_list, args.layers, rngs)
    optimiser = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    losses = [
        float(train(model, optimiser, rngs.normal((128, 2)))) for _ in range(args.steps)
    ]
    model.eval()
    held_out = float(nnx.jit(error)(model, rngs.normal((128, 2))))
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, held out {held_out:.3f}")
    return losses[0], held_out


if __name__ == "__main__":
    main()
