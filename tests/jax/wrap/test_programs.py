"""Drawn programs give the same values and gradients with `wrap` as without."""

import os

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import revcore as rc
from tests.jax.wrap.models import normal, same


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.01, 0.02) + 1e-3,))

# Each takes a wide matrix and a key, and gives another.
WIDE = {
    "relu": lambda h, _: jax.nn.relu(h),
    "softmax": lambda h, _: 4 * jax.nn.softmax(h),
    "down the rows": lambda h, _: 4 * jax.nn.softmax(h, 0),
    "centred": lambda h, _: h - h.mean(),
    "dropout": lambda h, key: h * jax.random.bernoulli(key, 0.7, h.shape),
    "causal": lambda h, _: jnp.tril(h, 3),
    "shifted": lambda h, _: jnp.pad(h[1:] * h[:-1], [(1, 0), (0, 0)]),
    "gated": lambda h, _: jnp.tile(jnp.prod(h.reshape(len(h), 2, -1), 1), 2),
    "running": lambda h, _: jnp.cumsum(h, 1) / 8,
    "clipped": lambda h, _: clipped(h),
    "detached": lambda h, _: h * lax.stop_gradient(h),
    "transposed": lambda h, _: jnp.sin(h.T).T,
    "named": lambda h, _: jax.checkpoint(jax.jit(jnp.tanh))(h),
}
# Each takes a wide matrix and its weight, and gives a narrow one.
NARROW = {
    "product": lambda h, w: h @ w.T / 8,
    "summary": lambda h, _: jnp.stack([h.mean(1), h.max(1), h[:, 3]], 1),
    "picked": lambda h, _: h[jnp.arange(len(h)), jnp.arange(len(h)) % 5][:, None],
    "both ways": lambda h, w: h.mean(1)[:, None] + w @ h.mean(0) / 8,
    "next row": lambda h, _: jnp.pad(jax.nn.logsumexp(h[1:], 1), (0, 1))[:, None] / 4,
}
AROUND = {
    "once": lambda f, x: f(x),
    "scan": lambda f, x: lax.scan(lambda x, _: (f(x), None), x, length=3)[0],
    "cond": lambda f, x: lax.cond(x[0, 0] < 9, f, jnp.cos, x),
    "policy": lambda f, x: jax.checkpoint(
        f, policy=jax.checkpoint_policies.dots_saveable
    )(x),
    "vmap": lambda f, x: jax.vmap(f)(jnp.stack([x, 1 - x])).mean(0),
    "grad": lambda f, x: jax.grad(lambda x: jnp.sum(f(x) ** 2))(x) / 4,
    "skip": lambda f, x: f(x) * x.mean(0),
}


def names(table):
    return st.sampled_from(sorted(table))


@pytest.mark.slow
@pytest.mark.usefixtures("_small_is_large")
@settings(max_examples=int(os.environ.get("REVCORE_PROGRAMS", 16)))
@given(
    rows=st.sampled_from([7, 16, 21]),
    layers=st.lists(
        st.tuples(st.lists(names(WIDE), max_size=3), names(NARROW), names(AROUND)),
        min_size=1,
        max_size=3,
    ),
    memory=st.sampled_from([None, rc.Checkpoint(2), rc.Reverse(offload="host")]),
)
def test_drawn_programs(rows, layers, memory):
    def loss(arguments):
        x, weights = arguments
        for i, (wide, narrow, around) in enumerate(layers):

            def f(x, w=weights[i], wide=wide, narrow=narrow, i=i):
                h = x @ w
                for name in wide:
                    h = WIDE[name](h, jax.random.key(i))
                return jnp.sin(x + NARROW[narrow](h, w))

            x = AROUND[around](f, x)
        return jnp.sum(jnp.sin(x + 1))

    arguments = normal(0, rows, 3), [normal(i + 1, 3, 40) for i in range(len(layers))]
    same(loss, arguments, memory=memory, tolerance=1e-4)
