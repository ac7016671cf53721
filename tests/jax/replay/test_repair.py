"""Repairs under JAX's transformations. Only some examples and shards drift."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import revcore as rc
from tests.harness import assert_close

DAMPING = np.array([1.0, 0.99, 0.3, 1e-3], "float32")
X = np.linspace(0.5, 2.0, 4, dtype="float32")


def step(damping, state):
    x, v = state
    v = damping * v - jnp.sin(x) / 4
    return x + v / 4, v


def unstep(damping, state):
    x, v = state
    return x - v / 4, (v + jnp.sin(x - v / 4) / 4) / damping


def plain(length, damping, x):
    last, _ = jax.lax.scan(lambda s, _: (step(damping, s), None), (x, x), length=length)
    return jnp.sum(last[0])


def repaired(length, damping, x):
    one = rc.Bijection(lambda s: step(damping, s), lambda s: unstep(damping, s))
    steps = rc.Repeat(lambda _: one, length=length) if length > 5 else [one] * length
    return jnp.sum(rc.forward(steps, (x, x), memory=rc.Reverse(slots=3))[0])


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((jax.device_count(),), ("d",), axis_types=(kind,))


def gradient(f):
    return jax.grad(f, (0, 1))


def in_shards(f, *args):
    total = jax.shard_map(
        lambda *own: jax.lax.psum(f(*own), "d"),
        mesh=mesh(),
        in_specs=P("d"),
        out_specs=P(),
    )
    return jax.jit(gradient(total))(*args)


def sharded(kind, f, *args):
    with jax.set_mesh(own := mesh(kind)):
        return jax.jit(gradient(f))(*jax.device_put(args, NamedSharding(own, P("d"))))


TRANSFORMS = {
    "vmap of grad": lambda f, *args: jax.jit(jax.vmap(gradient(f)))(*args),
    "grad of vmap": lambda f, *args: jax.jit(
        gradient(lambda *a: jax.vmap(f)(*a).sum())
    )(*args),
    "shard_map": in_shards,
    "automatic mesh": lambda *args: sharded(AxisType.Auto, *args),
    "explicit mesh": lambda *args: sharded(AxisType.Explicit, *args),
    "hessian": lambda f, *args: jax.jit(jax.hessian(f, 1))(*args),
}


@pytest.mark.slow
@pytest.mark.parametrize("length", [4, 30], ids=["list", "Repeat"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_repair_is_right_under_each_transformation(name, length):
    got, want = (
        jax.device_get(TRANSFORMS[name](lambda *a, f=f: f(length, *a), DAMPING, X))
        for f in (repaired, plain)
    )
    assert_close(got, want, 1e-4)


@pytest.mark.parametrize("length", [4, 30], ids=["list", "Repeat"])
def test_a_repair_needs_no_callback(length):
    program = jax.jit(gradient(lambda *args: repaired(length, *args)))
    platforms = "cpu", "cuda", "tpu"  # Exporting refuses a callback.
    exported = jax.export.export(program, platforms=platforms)(DAMPING, X)
    want = gradient(lambda *args: plain(length, *args))(DAMPING, X)
    assert_close(exported.call(DAMPING, X), want, 1e-4)


def test_nor_do_couplings_under_the_defaults():
    def loss(x):
        return rc.forward(rc.alternate([jnp.sin, jnp.cos]), (x, x))[0].sum()

    exported = jax.export.export(jax.jit(jax.grad(loss)))(X)
    assert_close(exported.call(X), 1 + np.cos(X), 1e-6)


@pytest.mark.parametrize(
    "hidden",
    [
        jax.checkpoint,
        lambda f: lambda x: jax.lax.map(f, x),
        lambda f: lambda x: jax.lax.cond(x.sum() > 0, f, jnp.sin, x),
    ],
    ids=["checkpoint", "map", "cond"],
)
def test_a_kink_is_found_inside_other_code(hidden):
    kicks = jnp.linspace(1, 5, 16) / 3
    branches = [jnp.zeros_like, hidden(lambda a: jax.nn.relu(a - 1)), lambda b: kicks]

    def loss(x, **options):
        return rc.forward(rc.alternate(branches), (x, x), exact=False, **options)[
            1
        ].sum()

    got = jax.jit(jax.grad(loss))(jnp.ones(16))
    assert_close(got, jax.grad(loss)(jnp.ones(16), memory=rc.Store()), 1e-6)
