"""Strategies that keep their states in JAX's host memory space."""

from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import revcore as rc
from tests.conformance.models import mlp, normal, weights
from tests.harness import ROUNDING, assert_close
from tests.harness.stores import files

SHAPE = (37, 6)  # No weight has an axis of 37.
STATE = 4 * SHAPE[0] * SHAPE[1]

STRATEGIES = {
    "Reverse": rc.Reverse,
    "Checkpoint": rc.Checkpoint,
    "Checkpoint(3)": partial(rc.Checkpoint, 3),
    "Budget": partial(rc.Budget, 40 * STATE),
}
strategies = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)


def listed(ws):
    return [rc.Layer(partial(mlp, jnp, w)) for w in ws]


def repeated(ws):
    xs = [jnp.stack(column) for column in zip(*ws, strict=True)]
    return rc.Repeat(lambda w: rc.Layer(partial(mlp, jnp, w)), xs)


forms = pytest.mark.parametrize("form", [listed, repeated])


def inputs(depth):
    return jax.tree.map(jnp.float32, (weights(depth), *normal(7, SHAPE)))


def residual_states(form, memory, depth):
    """How many states' worth the forward leaves on the host, and on the device."""

    def pullback(ws, x):
        return jax.vjp(lambda ws, x: rc.forward(form(ws), x, memory=memory), ws, x)[1]

    sizes = Counter()
    for aval in jax.make_jaxpr(pullback)(*inputs(depth)).out_avals:
        on_host = aval.memory_space == jax.memory.Space.Host
        assert SHAPE[0] in aval.shape or not on_host, "a weight was offloaded"
        sizes[on_host] += (SHAPE[0] in aval.shape) * aval.size / np.prod(SHAPE)
    return sizes[True], sizes[False]


@forms
def test_device_residuals_are_flat_in_depth(form):
    assert residual_states(form, rc.Reverse(), 9) == (0, 9)
    for depth in (3, 9):
        assert residual_states(form, rc.Reverse(offload="host"), depth) == (depth, 0)


@pytest.mark.slow
@forms
@strategies
def test_every_strategy_honours_the_option(form, strategy):
    assert residual_states(form, strategy(offload="host"), 9)[0] > 0


@pytest.mark.slow
def test_eager_gradients_match_the_plain_loop():
    def loss(ws, x):
        return rc.forward(listed(ws), x, memory=rc.Reverse(offload="host")).sum()

    args = inputs(2)
    want = jax.jit(jax.grad(lambda ws, x: mlp(jnp, ws[1], mlp(jnp, ws[0], x)).sum()))
    assert_close(jax.grad(loss)(*args), want(*args), ROUNDING["float32"])


@strategies
def test_a_folder_is_refused_even_with_no_gradient(strategy, tmp_path):
    ws, x = inputs(2)
    with pytest.raises(ValueError, match="cannot be a folder for a strategy on JAX"):
        rc.forward(listed(ws), x, memory=strategy(offload=tmp_path))
    assert not files(tmp_path)
