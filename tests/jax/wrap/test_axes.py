"""Each rule gives the tiles that slicing the whole result gives."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from revcore_jax import _private
from revcore_jax._trace.graph import flatten
from revcore_jax._trace.primitives import ELEMENTWISE
from revcore_jax._wrap.axes import RULES, Tile, as_sums, axes_of
from revcore_jax._wrap.proof import Goal, Unproven, prove
from revcore_jax._wrap.tiles import Loop
from tests.jax.wrap.models import compiled, normal

X = normal(0, 5, 2, 5)
KEY, PICKS = jax.random.key(1), np.array([4, 0, 7, 2, 2])
KEYS = jax.random.split(KEY, 5)


def window(reduce, start, x):
    return lax.reduce_window(x, start, reduce, (1, 1, 2), (1, 1, 1), "SAME")


# With each function, the number of ways to cut its result into five rows or five terms.
CASES = {
    "elementwise": (lambda x: jnp.where(x > 0, x * x[:1, :, :1], 2.0), 2),
    "iota": (lambda x: jnp.tril(x.reshape(10, 5)), 2),
    "transpose": (lambda x: x.transpose(1, 2, 0), 2),
    "broadcast": (lambda x: jnp.broadcast_to(x[:, :1, 0], (3, 5, 5)), 2),
    "merged": (lambda x: x.reshape(5, 10), 2),
    "mixed up": (lambda x: x.reshape(2, 5, 5), 1),
    "shifted": (lambda x: jnp.concatenate([x, x], 2).reshape(10, 10).T[3:8], 1),
    "offset": (lambda x: jnp.arange(7.0)[2:, None] * x[0, 0], 2),
    "strided": (lambda x: x.reshape(5, 10)[:, ::2], 1),
    "sum": (lambda x: x.sum(0), 2),
    "reductions": (
        lambda x: x.max(1) + x.min(1) + x.prod(1) + x.argmax(1) + x.argmin(1),
        2,
    ),
    "flags": (lambda x: (x > 0).any(0) ^ (x > 0).all(0), 1),
    "product": (lambda x: lax.dot_general(x, x, (((2,), (0,)), ((1,), (1,)))), 3),
    "batched product": (lambda x: jnp.einsum("ijk,ilk->ijl", x, x), 2),
    "running": (
        lambda x: sum(
            f(x, axis=2)
            for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)
        ),
        1,
    ),
    "sort": (lambda x: jnp.sort(x, 0), 1),
    "top_k": (lambda x: lax.top_k(x, 5)[1], 1),
    "reverse": (lambda x: x[::-1], 1),
    "pad": (lambda x: lax.pad(x, 1.0, [(1, -1, 0), (1, 0, 0), (0, 0, 0)]), 1),
    "split": (lambda x: jnp.split(x, 2, 1)[1], 2),
    "stack": (lambda x: jnp.stack([*jnp.unstack(x, axis=1)] * 2 + [x[:, 0]], 1), 2),
    "tile": (lambda x: jnp.tile(x, (2, 1, 1)), 1),
    "dynamic": (
        lambda x: lax.dynamic_update_slice(
            x, lax.dynamic_slice(x, (1, 1, 3), (5, 1, 2)), (2, 0, 1)
        ),
        1,
    ),
    "windows": (
        lambda x: (
            window(lax.add, 0.0, x)
            + window(lax.max, -np.inf, x)
            + window(lax.min, np.inf, x)
        ),
        1,
    ),
    "convolution": (lambda x: lax.conv(x, x[:, :, :3], [1], "SAME"), 1),
    "lookup": (lambda x: x[PICKS], 3),
    "along": (lambda x: jnp.take_along_axis(x[:, 0], PICKS[:, None], 1), 2),
    "points": (
        lambda x: x[:, 0].at[PICKS, PICKS[::-1]].get(mode="fill", fill_value=9),
        3,
    ),
    "diagonal": (lambda x: jnp.diag(x[:, 0]), 3),
    "bits": (lambda x: jax.random.bits(KEY, (2, 10, 5), "uint16"), 3),
    "keys": (lambda x: jax.vmap(partial(jax.random.normal, shape=(5, 2)))(KEYS), 2),
    "custom": (lambda x: jax.nn.relu(x) * jax.nn.softplus(x), 2),
}


def graph_of(fn):
    return flatten(*_private.without_constants(jax.make_jaxpr(fn)(X)))


@pytest.mark.parametrize("name", CASES)
def test_tiles_make_the_whole(name):
    fn, ways = CASES[name]
    graph = graph_of(fn)
    (result,), loops = graph.outputs, []
    goals = [Goal(result, axis) for axis in axes_of(result.shape, 5)]
    goals += (Goal(result, None, own) for own in as_sums(graph.makers[result], 5))
    for goal in goals:
        try:
            # Three tiles of two rows, one of which is a repeat.
            loops.append(
                Loop(prove(graph, [goal]), Tile(5, 3, 2), 40 * (len(loops) % 2))
            )
        except Unproven:
            continue

    def both(x):
        given = (
            [x if v.literal is None else v.literal for v, _ in loop.proof.inputs]
            for loop in loops
        )
        return fn(x), [
            loop(*map(jnp.asarray, own))[0]
            for loop, own in zip(loops, given, strict=True)
        ]

    want, tiled = compiled(both)(X)
    for got in tiled:
        np.testing.assert_allclose(got, want, 1e-5, 1e-6, strict=True)
    assert len(tiled) == ways


def test_every_rule_has_a_case():
    seen = {op.name for fn, _ in CASES.values() for op in graph_of(fn).ops}
    assert set(RULES) - ELEMENTWISE - seen == {"reshard", "sharding_constraint"}
