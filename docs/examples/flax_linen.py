"""Train a reversible Flax Linen model, with dropout and BatchNorm, using Optax.

`init` and `apply` are the usual ones. Under `Repeat`, `init` stacks each module in `xs`
over the passes, and each pass draws its own dropout mask.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

import revcore as rc
from revcore.flax import LinenSequential

WIDTH = 32


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(WIDTH, use_bias=False)(x)
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
        return 0.1 * nn.Dropout(0.1, deterministic=not train)(nn.relu(x))


class Model(nn.Module):
    layers: int
    repeat: bool

    @nn.compact
    def __call__(self, x, train):
        if self.repeat:
            steps = rc.Repeat(rc.alternate, [Block(), Block()], length=self.layers)
        else:
            steps = rc.alternate([Block() for _ in range(2 * self.layers)])
        x = nn.Dense(WIDTH)(x)
        a, b = LinenSequential(steps)(x, x, train=train)
        return nn.Dense(1)(a + b)[:, 0]


def error(prediction, x):
    """No linear model can fit this target."""
    return jnp.mean((prediction - jnp.abs(x[:, 0]) + jnp.abs(x[:, 1])) ** 2)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--repeat", action="store_true", help="scan stacked blocks")
    args = parser.parse_args(argv)

    model, optimiser = Model(args.layers, args.repeat), optax.adam(1e-2)
    first, last, *keys = jax.random.split(jax.random.key(0), 2 + args.steps)
    unseen = jax.random.normal(last, (128, 2))
    variables = jax.jit(lambda key: model.init(key, unseen, train=False))(first)
    params, statistics = variables.pop("params"), variables
    moments = optimiser.init(params)

    def objective(params, statistics, key):
        data, dropout = jax.random.split(key)
        x = jax.random.normal(data, (128, 2))
        prediction, statistics = model.apply(
            {"params": params, **statistics},
            x,
            train=True,
            rngs={"dropout": dropout},
            mutable=["batch_stats"],
        )
        return error(prediction, x), statistics

    @jax.jit
    def train(params, statistics, moments, key):
        differentiate = jax.value_and_grad(objective, has_aux=True)
        (loss, statistics), gradients = differentiate(params, statistics, key)
        updates, moments = optimiser.update(gradients, moments)
        return optax.apply_updates(params, updates), statistics, moments, loss

    losses = []
    for key in keys:
        params, statistics, moments, loss = train(params, statistics, moments, key)
        losses.append(float(loss))
    evaluate = jax.jit(lambda v: error(model.apply(v, unseen, train=False), unseen))
    held_out = float(evaluate({"params": params, **statistics}))
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, held out {held_out:.3f}")
    return losses[0], held_out


if __name__ == "__main__":
    main()
