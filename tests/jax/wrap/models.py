"""Small losses with wide parts, and ways to compare them with and without `wrap`."""

import jax
import jax.numpy as jnp
import numpy as np

import revcore as rc
from tests.harness import assert_close
from tests.harness.on_jax import quick_compile


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape) / 2, "float32")


X, WEIGHTS = (
    normal(0, 12, 4),
    [(normal(i, 4, 32), normal(i + 9, 32, 4)) for i in (1, 2, 3)],
)


def layer(x, w, activation=jnp.tanh):
    """It mixes its rows at the end, so that each layer is a region of its own."""
    x += activation(x @ w[0]) @ w[1] / 4
    return jnp.sin(x + x.max(0) / 4)


def deep(weights, x=X, layer=layer):
    for w in weights:
        x = layer(x, w)
    return jnp.sum(x * x)


def compiled(fn):
    return jax.jit(fn, compiler_options=quick_compile())


def same(fn, *args, under=jax.value_and_grad, tolerance=1e-5, **options):
    """What `wrap` reports, once it has given what `fn` gives."""
    wrapped = rc.jax.wrap(fn, **options)
    got, want = (compiled(under(f))(*args) for f in (wrapped, fn))
    assert_close(got, want, tolerance)
    return repr(wrapped)
