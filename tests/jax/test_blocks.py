"""Blocks under JAX's transformations, and with Flax modules."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

import revcore as rc
from revcore import blocks
from tests.conformance.blocks.models import TOLERANCE, bend, exact_gradients, values
from tests.conformance.models import normal
from tests.harness import assert_close

(W,), (X,) = normal(0, (3, 3), scale=0.2), normal(1, (4, 3))


def unrolled_inverse(f, y):
    return jax.lax.fori_loop(0, 60, lambda _, x: y - f(x), y)


def test_an_eager_inverse_raises_too(on_jax):
    with on_jax.raises_drift("did not converge"):
        rc.inverse(blocks.residual(lambda x: 3 * x), jnp.asarray(X)).block_until_ready()


def test_second_derivatives_of_the_inverse_under_vmap(on_jax):
    def curvature(invert, w, ys):
        def loss(w):
            return jnp.sin(jax.vmap(partial(invert, partial(bend, w)))(ys)).sum()

        return jax.grad(lambda w: jnp.sum(jax.grad(loss)(w) ** 2))(w)

    def ours(f, y):
        return rc.inverse(blocks.residual(f), y, memory=rc.Store())

    got, want = (
        values(on_jax, partial(curvature, invert), *on_jax.arrays((W, X)))
        for invert in (ours, unrolled_inverse)
    )
    assert_close(got, want, TOLERANCE["float64"])


def test_a_residual_that_fails_with_nan_can_be_exported(on_jax):
    def loss(w):
        steps = blocks.residual(partial(bend, w), on_failure="nan")
        return rc.forward(
            steps, jnp.asarray(X), memory=rc.Reverse(on_drift="nan")
        ).sum()

    exported = jax.export.export(jax.jit(jax.grad(loss)))(jnp.asarray(W))
    assert "custom_call" not in exported.mlir_module()


class Flow(nnx.Module):
    def __init__(self):
        self.log_scale, self.shift = (nnx.Param(jnp.asarray(w)) for w in W[:2])
        self.factors = nnx.Param(jnp.asarray(W))
        self.order = nnx.Variable(jnp.array([1, 2, 0]))
        self.weight = nnx.Param(jnp.asarray(W))
        self.dropout = nnx.Dropout(0.25, rngs=nnx.Rngs(0))

    def branch(self, x):
        return self.dropout(bend(self.weight[...], x))

    def steps(self):
        return [
            blocks.actnorm(self.log_scale, self.shift),
            blocks.lu_linear(self.factors, self.order),
            blocks.residual(self.branch),
        ]


def test_nnx_variables_and_dropout(on_jax):
    def plain(model, x):
        x, factors = (
            x * jnp.exp(model.log_scale[...]) + model.shift[...],
            model.factors[...],
        )
        upper = jnp.triu(factors, 1) + jnp.diag(jnp.exp(jnp.diag(factors)))
        x = (x @ upper.T @ (jnp.tril(factors, -1) + jnp.eye(3)).T)[:, [1, 2, 0]]
        return x + model.branch(x)

    def step(run, x):
        model = Flow()
        gradients = nnx.grad(lambda model: jnp.sin(run(model, x)).sum())(model)
        return jax.tree.leaves(gradients), model.dropout.rngs.count[...]

    got, want = (
        values(on_jax, partial(step, run), on_jax.arrays(X))
        for run in (lambda model, x: rc.forward(model.steps(), x), plain)
    )
    assert_close(got, want, TOLERANCE["float64"])


def test_the_inverse_draws_one_mask_from_an_nnx_module(on_jax):
    def round_trip(x):
        there, back = Flow(), Flow()
        y = rc.forward(there.steps(), x)
        return rc.inverse(back.steps(), y), back.dropout.rngs.count[...]

    got, count = values(on_jax, round_trip, on_jax.arrays(X))
    assert_close(got, X, TOLERANCE["float64"])
    assert count == 1


def test_the_inverse_of_a_linen_module_from_init_on(on_jax):
    class Undo(nn.Module):
        @nn.compact
        def __call__(self, y):
            small = nn.initializers.normal(0.1)
            return rc.inverse(blocks.residual(nn.Dense(3, kernel_init=small)), y)

    def run(y):
        variables = Undo().init(jax.random.key(0), y)
        return Undo().apply(variables, y), variables["params"]["Dense_0"]["kernel"]

    x, kernel = values(on_jax, run, on_jax.arrays(X, "float32"))
    assert_close(x + x @ kernel, np.float32(X), TOLERANCE["float32"])


def test_a_flow_written_for_one_example_and_vmapped(on_jax):
    """Actnorm's log-determinant is the same for all examples, so `vmap` leaves it be."""

    def loss(w, xs):
        steps = blocks.actnorm(w[0], w[1])
        z, log_det, _ = jax.vmap(partial(rc.run, steps, batch_dims=0))(xs)
        return jnp.sin(z).sum() + log_det.sum()

    def plain(w, xs):
        return np.sin(xs * np.exp(w[0]) + w[1]).sum() + len(xs) * w[0].sum()

    got = on_jax.gradients(loss, *on_jax.arrays((W, X)))
    assert_close(got, exact_gradients(plain, W, X), TOLERANCE["float64"])
