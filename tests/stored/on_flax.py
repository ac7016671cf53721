"""An NNX container and a Linen one, each with every kind of part."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import linen, nnx

import revcore as rc
from tests.stored import functions as f
from tests.stored.objects import X


def nnx_container(seed):
    rngs = nnx.Rngs(seed)
    return rc.flax.Sequential(
        rc.alternate([nnx.Linear(2, 2, rngs=rngs), nnx.Linear(2, 2, rngs=rngs)]),
        rc.Coupling(partial(f.gated, nnx.Param(rngs.normal((2,)))), update=0),
        split_axis=-1,
    )


def linen_container():
    dense = partial(linen.Dense, 2, kernel_init=linen.initializers.ones)
    return rc.flax.LinenSequential(
        [
            rc.alternate([dense(), rc.chunked(dense(), 2)]),
            rc.Repeat(rc.alternate, [dense(), dense()], length=2),
        ],
        memory=rc.Checkpoint(),
        split_axis=-1,
    )


def by_path(tree):
    name = partial(jax.tree_util.keystr, simple=True, separator="/")
    return {name(path): x for path, x in jax.tree.leaves_with_path(tree)}


def from_paths(like, arrays):
    assert list(by_path(like)) == list(arrays)
    return jax.tree.structure(like).unflatten(map(jnp.asarray, arrays.values()))


def outputs(apply, variables):
    y, pull = jax.vjp(lambda v: apply(v, jnp.asarray(X, "float32")), variables)
    return [y, *jax.tree.leaves(pull(jnp.cos(y)))]


def nnx_outputs(model):
    return outputs(lambda model, x: model(x), model)
