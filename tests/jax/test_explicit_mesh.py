"""On an explicit mesh, each public function gives what it does on one device."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import revcore as rc
from revcore import blocks, ops
from tests.conformance.models import normal
from tests.harness import assert_close
from tests.harness.on_jax import quick_compile
from tests.jax.replay.test_sharding import mesh

pytestmark = pytest.mark.slow
X, W = (x.astype("float32") for x in normal(0, (8, 4, 4), (4,), scale=0.5))


def bend(w, x):
    return jnp.tanh(w * x) / 2


def couplings(w, cut=lambda f: f):
    return rc.Repeat(lambda _: rc.alternate([cut(partial(bend, w))] * 2), length=5)


def step(w, x, t):
    return x + t * bend(w, x), x[:, 0]


def scanned(w, x, **options):
    last, ys = rc.scan(partial(step, w), x, jnp.arange(7.0) / 7, **options)
    return last, ys


def taped(w, x):
    tape = rc.record(bend, w, x)
    return jax.lax.stop_gradient(tape.backward(x)), w * x


def flow(step, state):
    return rc.run(step, state)[:2], rc.inverse(step, rc.forward(step, state))


CALLS = {
    **{
        f"forward, {memory}": lambda w, x, memory=memory: rc.forward(
            couplings(w), (x, x), memory=memory
        )
        for memory in (rc.Checkpoint(2), rc.Reverse(every=3), rc.Budget("1MB"))
    },
    **{
        f"{chunks} chunks along {axis}": lambda w, x, axis=axis, chunks=chunks: (
            rc.forward(
                couplings(w, partial(rc.chunked, chunks=chunks, axis=axis)), (x, x)
            ),
            rc.chunked(partial(bend, w), chunks, axis=axis)(x),
        )
        for axis, chunks in ((0, 2), (0, 3), (1, 2))
    },
    "scan": scanned,
    "scan, slots": partial(scanned, memory=rc.Checkpoint(2)),
    "scan, inverse": partial(scanned, inverse=lambda x, t, y: x),
    "while_loop": lambda w, x: rc.while_loop(
        lambda x: jnp.sum(x * x) < 60, lambda x: 1.1 * x + bend(w, x), x, max_steps=30
    ),
    "record": taped,
    "Rule": lambda w, x: rc.Rule(lambda x: (x * x, x), lambda x, g, _: (2 * x * g,))(
        w * x
    ),
    "HostRule": lambda w, x: rc.HostRule(
        lambda x: (x * x, x), lambda x, g, _: (2 * x * g,), out_like=lambda x: x
    )(w * x),
    "affine": lambda w, x: flow(
        rc.alternate([lambda x: (bend(w, x), x)] * 2, rc.affine), (x, x)
    ),
    "actnorm": lambda w, x: flow(blocks.actnorm(w, w, axis=-1), x),
    "lu_linear": lambda w, x: flow(
        blocks.lu_linear(*blocks.lu_init(jnp.eye(4) + w / 4), axis=-1), x
    ),
    "rearrangements": lambda w, x: flow(
        [
            blocks.squeeze(axis=1, dims=1),
            blocks.permute([7, 6, 5, 4, 3, 2, 1, 0], axis=1),
            blocks.split(axis=1),
            couplings(w[0]),
            blocks.join(axis=1),
            blocks.unsqueeze(axis=1, dims=1),
        ],
        x,
    ),
    "residual": lambda w, x: flow(blocks.residual(partial(bend, w), log_det=True), x),
    "momentum": lambda w, x: flow(blocks.momentum([partial(bend, w)] * 2), (x, x)),
    "leapfrog": lambda w, x: flow(
        blocks.leapfrog(partial(bend, w), 0.1, length=3), (x, x)
    ),
    "leaky_relu": lambda w, x: ops.leaky_relu(w * x),
    "scale_where": lambda w, x: ops.scale_where(w * x, x > 0, 1 + w),
    "batch_norm_leaky_relu": lambda w, x: ops.batch_norm_leaky_relu(w * x, 1 + w, w),
}


def gradients(call, x):
    def loss(w, x):
        return sum(jnp.sum(jnp.sin(y)) for y in jax.tree.leaves(call(w, x)))

    return jax.device_get(
        jax.jit(jax.grad(loss, (0, 1)), compiler_options=quick_compile())(W, x)
    )


@pytest.mark.parametrize(
    "name",
    [
        # These two are made of couplings, which the others have too.
        pytest.param(
            name, marks=[pytest.mark.exhaustive] * (name in ("leapfrog", "momentum"))
        )
        for name in CALLS
    ],
)
def test_a_call_on_examples_that_are_sharded(name):
    want = gradients(CALLS[name], X)
    with jax.set_mesh(mesh(AxisType.Explicit)):
        assert_close(gradients(CALLS[name], jax.device_put(X, jax.P("x"))), want, 1e-4)


def test_check_and_plan():
    with jax.set_mesh(mesh(AxisType.Explicit)):
        x = jax.device_put(X, jax.P("x"))
        assert rc.check(couplings(jnp.asarray(W)), (x, x)).ok
        assert rc.plan(couplings(jnp.asarray(W)), (x, x)).peak > X.nbytes / 4


def test_a_head_keeps_its_sharding():
    with jax.set_mesh(mesh(AxisType.Explicit)):
        x = jax.device_put(X, jax.P("x"))
        y = rc.chunked(jnp.sin, 2)(x)
    assert jax.typeof(y) == jax.typeof(x)
    np.testing.assert_allclose(y, np.sin(X), rtol=1e-5)
