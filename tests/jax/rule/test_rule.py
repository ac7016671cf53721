"""Rules under JAX's transformations, and what XLA makes of those that overwrite."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import revcore as rc
from revcore import ops
from revcore.ops import _pieces
from tests.conformance.models import normal
from tests.conformance.rule.test_rule import B, Gain, W, X, dense, plain_dense
from tests.harness import ROUNDING, assert_close
from tests.harness.on_jax import quick_compile


def scanned(f):
    """The carry starts out with no derivative, and gains one."""
    return lambda x, b: jax.lax.scan(lambda h, _: (f(h, b), None), jnp.asarray(X), x)[0]


def summed(f):
    return lambda *args: jnp.sin(f(*args)).sum()


def both(f):
    return jax.grad(summed(f), (0, 1))


TRANSFORMS = {
    "grad of jit": lambda f: both(jax.jit(f)),
    "grad of scan": lambda f: both(scanned(f)),
    "grad of checkpoint": lambda f: both(jax.checkpoint(f)),
    "grad of vmap": lambda f: lambda x, b: both(jax.vmap(f, (None, 0)))(x, x),
    "vmap of grad": lambda f: lambda x, b: jax.vmap(both(f), (None, 0))(x, x),
    "jacrev": lambda f: jax.jacrev(f, 1),
    "hessian": lambda f: jax.hessian(summed(f), 1),
}


def assert_same_under(transform, ours, plain, args):
    got, want = (
        jax.jit(transform(f), compiler_options=quick_compile())(*args)
        for f in (ours, plain)
    )
    assert_close(got, want, ROUNDING["float64"])


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(on_jax, name):
    ours, plain = (
        lambda x, b, f=f: f(x, {"w": jnp.asarray(W), "b": [b]})
        for f in (dense(jnp), partial(plain_dense, jnp))
    )
    assert_same_under(TRANSFORMS[name], ours, plain, on_jax.arrays((X, B)))


def test_objects_and_python_numbers_reach_the_backward_as_they_are():
    gain = Gain(1.5)

    def backward(residuals, g, needs):
        assert residuals["gain"] is gain
        assert type(residuals["shape"][0]) is int
        return g * gain.value

    rule = rc.Rule(lambda x: (x * 1.5, {"gain": gain, "shape": (2,)}), backward)
    with jax.checking_leaks():
        assert jax.grad(jax.jit(rule))(2.0) == jax.grad(rule)(2.0) == 1.5


def test_registered_containers_and_keys_are_arguments():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Affine:
        scale: object
        shift: object

    def forward(p, key):
        noise = jax.random.normal(key)
        return p.scale * noise + p.shift, key

    def backward(key, g, needs):
        assert needs == (Affine(True, True), False)
        return Affine(g * jax.random.normal(key), g), None

    key = jax.random.key(0)
    got = jax.grad(jax.jit(rc.Rule(forward, backward)))(Affine(1.0, 2.0), key)
    assert got == Affine(jax.random.normal(key), 1.0)
    with pytest.raises(TypeError, match=r"a tuple of 2 for argument 0.*Affine"):
        jax.grad(rc.Rule(forward, lambda k, g, n: ((g, g), None)))(got, key)


def test_rules_under_shard_map(on_jax):
    mesh = jax.make_mesh(
        (min(2, jax.device_count()),), ("i",), (jax.sharding.AxisType.Auto,)
    )

    def sharded(f):
        return both(
            jax.shard_map(f, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i"))
        )

    assert_same_under(
        sharded,
        lambda x, b: ops.leaky_relu(ops.scale_where(x, x > 0, b), 0.1),
        lambda x, b: jnp.where(x > 0, jax.nn.leaky_relu(x * b, 0.1), 0.1 * x),
        on_jax.arrays((W, B)),
    )
    product = rc.HostRule(
        lambda x, b: (x * b, (x, b)),
        lambda kept, g, needs: (g * kept[1], (g * kept[0]).sum(0)),
        out_like=lambda x, b: x,
    )
    assert_same_under(sharded, product, jnp.multiply, on_jax.arrays((W, B)))


def triple(x):
    x *= 3
    return x, None


TRIPLE = rc.Rule(triple, lambda _, g, needs: triple(g)[0], overwrites=[0])
ODD = (jnp.arange(256) % 2 == 1)[:, None]
IN_PLACE = {
    "rule": lambda x, w: TRIPLE(x),
    "scale_where": lambda x, w: ops.scale_where(x, ODD, 2.0),
    "leaky_relu": lambda x, w: ops.leaky_relu(x),
    "learned factor": lambda x, w: ops.scale_where(x, ODD, w[:, None]),
    "batch norm": lambda x, w: ops.batch_norm_leaky_relu(x, w, w)[0],
    "given statistics": lambda x, w: ops.batch_norm_leaky_relu(
        x, w, w, statistics=(w, w)
    )[0],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_PLACE)
def test_xla_reuses_both_buffers_at_one_gibibyte(name):
    def forward(x, w):
        return IN_PLACE[name](x, w)

    def backward(cotangent, pull):
        return pull(cotangent)

    x, w = jax.ShapeDtypeStruct((2**10, 256, 2**10), "float32"), jnp.ones(256)
    pull = jax.eval_shape(lambda x, w: jax.vjp(forward, x, w)[1], x, w)
    for one_pass, other in [(forward, w), (backward, pull)]:
        plan = jax.jit(one_pass, donate_argnums=0).lower(x, other).compile()
        assert plan.memory_analysis().alias_size_in_bytes == 2**30
        assert plan.memory_analysis().temp_size_in_bytes <= 0.1 * 2**30


def test_sums_in_uneven_slices_are_right_to_second_order(on_jax, monkeypatch):
    monkeypatch.setattr(_pieces, "_SMALLEST", 1)

    def penalty(norm):
        return both(lambda x, w: jax.grad(summed(norm), 1)(x, w))

    assert_same_under(
        penalty,
        lambda x, w: ops.batch_norm_leaky_relu(x, w, w, slope=1)[0],
        lambda x, w: (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5) * w + w,
        on_jax.arrays((*normal(0, (131, 4)), B)),
    )


def test_batch_norm_keeps_one_large_array_and_is_nan_for_a_zero_weight():
    x = jnp.asarray(X, "float32")
    norm = jax.jit(lambda x, w: ops.batch_norm_leaky_relu(x, w, w)[0])
    y, pull = jax.vjp(norm, x, jnp.arange(4.0))
    assert [r.shape for r in jax.tree.leaves(pull)].count(x.shape) == 1
    assert jnp.isnan(pull(y)[1]).tolist() == [True, False, False, False]


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["direct", "jitted"])
def test_an_output_that_vmap_does_not_batch_counts_once(on_jax, inner):
    def plain(x, b):
        return x * b, b * b

    def backward(kept, g, needs):
        return g[0] * kept[1], g[0] * kept[0] + 2 * kept[1] * g[1]

    def transform(f):
        return both(lambda x, b: jnp.add(*jax.vmap(inner(f), (0, None))(x, b)))

    rule = rc.Rule(lambda x, b: (plain(x, b), (x, b)), backward)
    assert_same_under(transform, rule, plain, on_jax.arrays((X, B)))


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["eager", "jitted"])
def test_a_kept_output_is_the_output_and_no_copy(inner):
    y, pull = jax.vjp(inner(ops.leaky_relu), jnp.asarray(X, "float32"))
    (kept,) = jax.tree.leaves(pull)
    assert kept.unsafe_buffer_pointer() == y.unsafe_buffer_pointer()


ROUNDED = rc.Rule(
    lambda x, w: (jnp.round(w * x), (x, w)), lambda r, g, _: (g * r[1], g * r[0])
)


def straight_through(x, w):
    return w * x + jax.lax.stop_gradient(jnp.round(w * x) - w * x)


@pytest.mark.parametrize(
    "second",
    [
        lambda f: jax.hessian(f, (0, 1)),
        lambda f: jax.jacrev(jax.grad(f, (0, 1)), (0, 1)),
        lambda f: jax.jacfwd(
            lambda x, w: jax.vmap(jax.grad(f), (0, None))(x * jnp.arange(3), w), (0, 1)
        ),
    ],
    ids=["forward over reverse", "reverse twice", "through vmap"],
)
def test_a_hessian_through_a_scan_follows_the_backward(second):
    def loss(fn, x, w):
        return jax.lax.scan(lambda x, _: (3 * jnp.sin(fn(x, w)), None), x, length=3)[0]

    got, want = (
        jax.jit(second(lambda x, w, fn=fn: loss(fn, x, w)))(1.3, 0.9)
        for fn in (ROUNDED, straight_through)
    )
    assert_close(got, want, 1e-5)


def test_a_backward_that_cannot_be_transposed_leaves_it_to_a_sound_forward():
    def backward(x, g, needs):
        count = jax.lax.while_loop(
            lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + g * x), (0, 0 * g)
        )
        return (count[1],)

    square = rc.Rule(lambda x: (x * x, x), backward)
    assert jax.hessian(lambda x: square(x) ** 2)(2.0) == 48
