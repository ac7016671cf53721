"""`scan` and `while_loop` under JAX's transformations, beside `lax`'s own."""

from dataclasses import make_dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding

import revcore as rc
from revcore._base.backend import load
from revcore._base.state import streams_of
from tests.harness import assert_close
from tests.harness.on_jax import quick_compile
from tests.jax.replay.test_sharding import mesh

K, X = np.float32(0.8), np.array([0.1, 0.5, 1.0, 2.0], "float32")


def step(k, carry, t):
    x, key = carry
    key, own = jax.random.split(key)
    return (x + jnp.sin(k * x + t) / 4 + jax.random.uniform(own) / 8, key), x


def scanned(scan, k, x):
    (last, _), ys = scan(partial(step, k), (x, jax.random.key(0)), jnp.arange(10.0))
    return jnp.sum(last * jnp.sum(jnp.sin(ys), 0))


def ours_while(k, x):
    """Past its end the body is NaN, as an adaptive solver's may be."""
    body = lambda x: x + k * jnp.sqrt(3 - jnp.max(x)) / 2 + 0.1  # noqa: E731
    return jnp.sum(rc.while_loop(lambda x: jnp.max(x) < 3, body, x, max_steps=40) ** 2)


def plain_while(k, x):
    def masked(
        x, _
    ):  # Under `shard_map`, the backward of a `lax.cond` here would hang.
        going = jnp.max(x) < 3
        room = jnp.where(going, 3 - jnp.max(x), 1)
        return jnp.where(going, x + k * jnp.sqrt(room) / 2 + 0.1, x), None

    return jnp.sum(lax.scan(masked, x, length=40)[0] ** 2)


LOOPS = {
    "scan": partial(scanned, rc.scan),
    "slots": partial(scanned, partial(rc.scan, memory=rc.Checkpoint(3))),
    "inverse": partial(scanned, partial(rc.scan, inverse=lambda c, t, y: (y, c[1]))),
    "while_loop": ours_while,
}


def grad(f):
    return jax.grad(f, (0, 1))


def in_shards(f):
    specs = jax.P(), jax.P("x")
    return grad(
        jax.shard_map(
            lambda *a: lax.psum(f(*a), "x"),
            mesh=mesh(),
            in_specs=specs,
            out_specs=jax.P(),
        )
    )


TRANSFORMS = {
    "grad of jit": lambda f: grad(jax.jit(f)),
    "vmap of grad": lambda f: jax.vmap(grad(f), (None, 0)),
    "grad of vmap": lambda f: grad(lambda *a: jax.vmap(f, (None, 0))(*a).sum()),
    "jvp": lambda f: lambda *a: jax.jvp(f, a, a),
    "hessian": lambda f: jax.hessian(f, (0, 1)),
    "shard_map": in_shards,
    "automatic mesh": lambda f: (
        lambda k, x: grad(f)(
            k, lax.with_sharding_constraint(x, NamedSharding(mesh(), jax.P("x")))
        )
    ),
}


def agree(transform, name):
    plain = plain_while if name == "while_loop" else partial(scanned, lax.scan)
    got, want = (
        jax.jit(transform(f), compiler_options=quick_compile())(K, X)
        for f in (LOOPS[name], plain)
    )
    assert_close(*jax.device_get((got, want)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transformation(transform, name):
    agree(TRANSFORMS[transform], name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scan", "slots", "inverse"])
def test_reverse_mode_twice_inside_a_scan(name):
    def twice(f):
        def outer(k, x):
            return lax.scan(lambda x, _: (x * jnp.cos(f(k, x)), None), x, length=2)[
                0
            ].sum()

        return grad(lambda k, x: jax.grad(outer)(k, x))

    agree(twice, name)


@pytest.mark.parametrize("name", ["scan", "slots", "inverse"])
def test_a_scan_needs_no_callback(name):
    exported = jax.export.export(jax.jit(grad(LOOPS[name])))(
        K, X
    )  # That would refuse one.
    assert_close(exported.call(K, X), grad(partial(scanned, lax.scan))(K, X), 1e-5)


def test_weak_types_are_those_of_lax():
    def f(carry, x):
        return (carry[0] + x, carry[1] + 0.5, carry[2] + 1), x * carry[1]

    xs = jnp.ones(3, "bfloat16")
    got, want = (
        jax.tree.map(lambda x: (x.dtype, x.tolist()), scan(f, (0, 0.0, 0), xs))
        for scan in (rc.scan, lax.scan)
    )
    assert got == want


def test_a_module_in_the_body_keeps_its_state():
    norm, xs = nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0)), jnp.ones((3, 4, 2))
    rc.scan(partial(lambda norm, carry, x: (carry, norm(x)), norm), 0.0, xs)
    np.testing.assert_allclose(norm.mean[...], 1 - 0.5**3)


@pytest.mark.parametrize("name", ["scan", "slots", "inverse"])
def test_the_program_does_not_grow_with_the_length(name):
    def lines(length):
        def f(k):
            return (
                LOOPS[name]
                .args[0](partial(step, k), (X, jax.random.key(0)), jnp.ones(length))[1]
                .sum()
            )

        return jax.jit(jax.grad(f)).lower(K).as_text().count("\n")

    assert lines(100_000) <= 1.05 * lines(1000)


@pytest.mark.slow
@pytest.mark.parametrize(
    "memory",
    [rc.Checkpoint(), rc.Checkpoint(10), rc.Reverse(slots=10), rc.Budget("600kB")],
    ids=str,
)
def test_nested_repeats_take_the_memory_of_one_loop(memory):
    def loss(lengths, w):
        steps = rc.Bijection(
            lambda x: x + jnp.sin(w * jnp.tanh(w * x)) / 1000, lambda y: y
        )
        for length in lengths:
            steps = rc.Repeat(lambda _, steps=steps: steps, length=length)
        return rc.forward(steps, jnp.ones(1024), memory=memory).sum()

    flat, nested = (
        jax.jit(jax.grad(partial(loss, n))).lower(1.0).compile()
        for n in ([2500], [50, 50])
    )
    sizes = [program.memory_analysis().temp_size_in_bytes for program in (flat, nested)]
    assert sizes[1] <= (getattr(memory, "nbytes", None) or 1.25 * sizes[0])
    assert_close(nested(1.0), flat(1.0), 1e-4)


@pytest.mark.parametrize("name", ["scan", "slots", "inverse"])
def test_a_clock_in_the_carry_is_not_differentiated(name):
    def loss(scan, k):
        def f(carry, _):
            x, t = carry
            return (
                jnp.sin(k * x) + lax.while_loop(lambda t: t > 1, lambda t: t / 2, t),
                t + 0.7,
            ), x

        return scan(f, (X, 0.0), length=7)[0][0].sum()

    got, want = (
        jax.jit(jax.grad(partial(loss, scan)))(K)
        for scan in (LOOPS[name].args[0], lax.scan)
    )
    assert_close(got, want, 1e-5)


@pytest.mark.parametrize("rolled", [True, False], ids=["scan", "list"])
def test_a_hessian_does_not_trust_the_derivative_of_an_inverse(rolled):
    def loss(k):
        if not rolled:
            one = rc.Bijection(lambda x: k * x, lambda y: y / K)
            return jnp.sum(
                rc.forward([one] * 6, jnp.asarray(X), memory=rc.Reverse(slots=2))
            )
        return jnp.sum(
            rc.scan(
                lambda x, _: (k * x, None), X, length=6, inverse=lambda y, *_: y / K
            )[0]
        )

    assert_close(jax.jit(jax.hessian(loss))(K), 30 * K**4 * X.sum(), 1e-5)


def test_a_bad_guess_is_not_given_to_a_body_that_could_call_back():
    def loss(k, **options):
        def f(x, _):
            return rc.while_loop(
                lambda y: y < 1, lambda y: y + k, x / 2, max_steps=9
            ), None

        return rc.scan(f, 1.0, length=4, **options)[0]

    got = jax.grad(loss)(K, inverse=lambda x, *_: -100 * x)
    assert_close(got, jax.grad(loss)(K, memory=rc.Store()), 1e-6)


@pytest.mark.parametrize("result", [0, 1], ids=["carry", "outputs"])
def test_a_scan_of_wide_layers_takes_no_more_than_checkpointing_each(result):
    def layer(x, w):
        y = jnp.tanh(jnp.sin(x @ w)) @ w.T / 128
        return (jnp.sin(x), y.sum()) if result else (x + y, None)

    def compiled(scan, body):
        gradient = jax.grad(lambda w: jnp.sum(scan(body, x, w)[result] ** 2))
        return jax.jit(gradient).lower(w).compile()

    x = jax.random.normal(jax.random.key(0), (512, 8))
    w = jax.random.normal(jax.random.key(1), (24, 8, 128))
    ours, theirs = compiled(rc.scan, layer), compiled(lax.scan, jax.checkpoint(layer))
    sizes = [one.memory_analysis().temp_size_in_bytes for one in (ours, theirs)]
    assert sizes[0] <= 1.05 * sizes[1]
    assert_close(ours(w), theirs(w), 1e-5)


def test_shards_that_stop_apart_all_join_the_backwards_sums():
    x = np.array([-4.0, -3.0, 2.9, 5.0], "float32")
    got, want = (jax.jit(in_shards(f)) for f in (ours_while, plain_while))
    lines = got.lower(K, x).compile().as_text().splitlines()
    sums = [line for line in lines if " all-reduce(" in line]
    assert sums
    assert not any("/cond/branch" in line for line in sums)
    assert_close(*jax.device_get((got(K, x), want(K, x))), 1e-4)


def test_dataclasses_with_the_same_fields_are_told_apart():
    structures = [
        streams_of(load("jax"), jax.tree_util.register_dataclass(kind)(X, X)).structure
        for kind in (make_dataclass(name, ["q", "p"]) for name in ("One", "Other"))
    ]
    assert structures[0] != structures[1]
