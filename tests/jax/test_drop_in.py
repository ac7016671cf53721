"""Whatever works with `lax.scan` and `lax.while_loop` works with ours."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import revcore as rc
from tests.benchmarks import jax_loops
from tests.harness import assert_close
from tests.harness.on_jax import quick_compile
from tests.harness.stores import python

STRATEGIES = None, rc.Checkpoint(2), rc.Reverse(), rc.Checkpoint(3, on_drift="nan")


class Box:
    """A pytree whose keys are plain strings."""

    def __init__(self, value):
        self.value = value


jax.tree_util.register_pytree_with_keys(
    Box, lambda box: ([("value", box.value)], None), lambda _, children: Box(*children)
)

# Each part of a carry: its first value, and its next from that, the state and the count.
PARTS = {
    "clock": (lambda w: 0.5, lambda old, h, i: old + 0.25),
    "weights": (lambda w: Box(2 * w), lambda old, h, i: old),
    "trace": (lambda w: jnp.zeros((7, 3)), lambda old, h, i: old.at[i].set(h)),
    "decayed trace": (lambda w: jnp.ones((7, 3)), lambda old, h, i: old * h),
    "sum": (lambda w: 0, lambda old, h, i: old + h.sum()),
    "key": (lambda w: jax.random.key(0), lambda old, h, i: jax.random.split(old)[0]),
}


def drawn_loop(kind, length, names, reverse, memory, is_ours, w):
    def step(carry, x):
        i, h, parts = carry
        gain = parts["weights"].value if "weights" in parts else w
        h = jnp.sin(h * gain + x + parts.get("clock", 0))
        if "key" in parts:
            h = h * jax.random.uniform(parts["key"], h.shape)
        return (i + 1, h, {k: PARTS[k][1](old, h, i) for k, old in parts.items()}), h[0]

    init = 0, jnp.cos(w), {name: PARTS[name][0](w) for name in names}
    xs = jnp.arange(length)[:, None] * w
    if kind == "scan":
        scan = partial(rc.scan, memory=memory) if is_ours else lax.scan
        last, ys = scan(lambda c, x: step(c, x + xs.sum()), init, xs, reverse=reverse)
    elif is_ours:
        body = lambda c: step(c, w)[0]  # noqa: E731
        last = rc.while_loop(
            lambda c: c[0] < length, body, init, max_steps=9, memory=memory
        )
        ys = 0.0
    else:
        last, ys = lax.scan(lambda c, _: step(c, w), init, length=length)[0], 0.0
    floats = [
        x
        for x in jax.tree.leaves((last, ys))
        if jnp.issubdtype(jnp.result_type(x), jnp.floating)
    ]
    return w * sum(jnp.sin(x).sum() for x in floats)


TRANSFORMS = {
    "grad": lambda f: jax.grad(lambda w: f(w).sum()),
    "jvp": lambda f: lambda w: jax.jvp(f, (w,), (jnp.cos(w),))[1],
    "linearize": lambda f: lambda w: jax.linearize(f, w)[1](jnp.cos(w)),
    "vmap": lambda f: lambda w: jax.vmap(f)(jnp.stack([w, w / 2])).sum(0),
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda w: lax.scan(lambda c, _: (f(c) / 9, None), w, length=2)[0],
}


@pytest.mark.slow
@settings(max_examples=20)
@given(
    kind=st.sampled_from(["scan", "while_loop"]),
    length=st.integers(0, 7),
    names=st.sets(st.sampled_from(sorted(PARTS)), max_size=4).map(sorted),
    reverse=st.booleans(),
    memory=st.sampled_from(STRATEGIES),
    transforms=st.lists(
        st.sampled_from(sorted(TRANSFORMS)), min_size=1, max_size=3, unique=True
    ),
)
def test_drawn_loops_under_drawn_transforms(
    kind, length, names, reverse, memory, transforms
):
    def result(is_ours):
        fn = partial(drawn_loop, kind, length, names, reverse, memory, is_ours)
        for name in transforms:
            fn = TRANSFORMS[name](fn)
        return jax.jit(fn, compiler_options=quick_compile())(
            jnp.array([0.3, -0.5, 0.8])
        )

    assert_close(result(True), result(False), 1e-4)


def test_python_scalars_outside_jit():
    def last(scan, x):
        return scan(lambda c, _: (jnp.sin(c), None), x, length=5)[0]

    def doubled(x):
        return rc.while_loop(lambda c: c < 5, lambda c: 2 * c, x, max_steps=9)

    assert_close(*(jax.grad(partial(last, s))(1.1) for s in (rc.scan, lax.scan)), 1e-6)
    assert jax.grad(doubled)(1.1) == 8


def test_the_body_sees_values_under_disable_jit():
    with jax.disable_jit():
        total, _ = rc.scan(
            lambda c, x: (c + x if x > 1 else c, None), 0, jnp.arange(4.0)
        )
        count = rc.while_loop(lambda c: c < 5, lambda c: int(c) + 2, 0, max_steps=2**29)
    assert (total, count) == (5, 6)


@pytest.mark.parametrize("memory", STRATEGIES[:3], ids=str)
def test_a_linear_loop_is_transposed(memory):
    def transposed(scan):
        def smooth(v):
            last, ys = scan(
                lambda c, x: (x * c + jnp.roll(c, 1), c), v, jnp.arange(7.0)
            )
            return last + ys.sum(0)

        return jax.linear_transpose(smooth, jnp.ones(3))(jnp.arange(3.0))

    assert_close(
        transposed(partial(rc.scan, memory=memory)), transposed(lax.scan), 1e-6
    )


def test_a_batch_of_loops_with_a_clock_inside_a_scan():
    """The outer scan splits off what is constant, as `linear_transpose` does."""

    def gradient(scan):
        def step(carry, x):
            t, c = carry
            return (t + 0.5, jnp.cos(t + x) * lax.pmean(c, "batch") + c), None

        def inner(v):
            return scan(step, (jnp.float32(0), v), jnp.arange(7.0))[0][1]

        def loss(w):
            def outer(carry, _):
                v, total = carry
                v = jax.vmap(inner, axis_name="batch")(v)
                return (v, total + w * v.sum()), None

            return lax.scan(outer, (jnp.eye(3), 0.0), length=2)[0][1]

        return jax.jit(jax.value_and_grad(loss))(2.0)

    assert_close(gradient(rc.scan), gradient(lax.scan), 1e-5)


@pytest.mark.parametrize("memory", STRATEGIES[:3], ids=str)
def test_weights_in_host_memory(memory):
    def layer(x, w):
        return jnp.tanh(x @ jax.device_put(w, jax.memory.Space.Device)), None

    def gradient(scan):
        ws = jax.device_put(jnp.full((5, 4, 4), 0.1), jax.memory.Space.Host)
        return jax.jit(jax.grad(lambda ws: scan(layer, jnp.ones(4), ws)[0].sum()))(ws)

    np.testing.assert_allclose(
        gradient(partial(rc.scan, memory=memory)), gradient(lax.scan), 1e-5
    )


def test_what_depends_on_no_example_is_not_batched():
    def one(w, h, count):
        def body(carry):
            i, h, w = carry
            return i + 1, jnp.tanh(w @ h), w

        _, h, w = rc.while_loop(lambda c: c[0] < count, body, (0, h, w), max_steps=9)
        (h, time), times = rc.scan(
            lambda c, _: ((c[0] * c[1], c[1] + 1), c[1]), (h, 1.0), length=3
        )
        return (w, time, times), h

    batched = jax.vmap(one, in_axes=(None, 0, 0), out_axes=(None, 0))
    (w, time, times), h = batched(jnp.eye(3), jnp.ones((2, 3)), jnp.arange(2))
    assert (w.shape, time, times.tolist()) == ((3, 3), 4, [1, 2, 3])
    np.testing.assert_allclose(h[:, 0], [6, 6 * math.tanh(1)], 1e-6)


@pytest.mark.parametrize(
    "twice",
    [
        lambda f, x: lax.fori_loop(0, 2, lambda _, y: f(y), x),
        lambda f, x: lax.cond(x < 9, lambda y: f(f(y)), lambda y: y, x),
        lambda f, x: jax.checkpoint(f)(f(x)),
    ],
    ids=["fori_loop", "cond", "checkpoint"],
)
def test_a_shard_that_has_stopped_poisons_no_gradient(twice):
    levels = np.linspace(0.3, 2, jax.device_count(), dtype="float32")

    def drain(rate, level, twice=twice):
        return twice(lambda y: y - rate * jnp.sqrt(level) - 0.05, level)

    def plain(rate):
        total = 0
        for level in levels:
            while level > 0:
                level = drain(rate, level, lambda f, x: f(f(x)))
            total += level
        return total

    def shard(rate, own):
        return rc.while_loop(
            lambda h: h > 0, partial(drain, rate), own[0], max_steps=64
        )[None]

    mesh = jax.make_mesh(
        (len(levels),), ("d",), axis_types=(jax.sharding.AxisType.Auto,)
    )
    sharded = jax.shard_map(
        shard, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d")
    )
    got = jax.jit(jax.grad(lambda rate: sharded(rate, levels).sum()))(0.2)
    np.testing.assert_allclose(got, jax.grad(plain)(0.2), 1e-4)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "grad"])
def test_an_eager_call_is_compiled_once_and_is_never_stale(transform, caplog):
    power = 2

    def step(x, _):
        return x**power, None

    def result(x):
        return transform(lambda x: rc.scan(step, x, length=2)[0])(jnp.float32(x))

    result(1.5)
    with jax.log_compiles():
        again = result(2)
    assert not [record for record in caplog.records if "Compiling" in record.message]
    power = 3
    assert (again, result(2)) == ((32, 2304) if transform is jax.grad else (16, 512))


@pytest.mark.slow
def test_linen_needs_no_nnx():
    code = "import sys; sys.modules['flax.nnx'] = None; import revcore as rc; "
    result = python("-c", code + "print(rc.flax.LinenSequential.__name__)")
    assert result.stdout.split() == ["LinenSequential"], result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("case", jax_loops.CASES, ids=lambda case: case.name)
def test_the_default_never_loses(case):
    ours, theirs = (
        jax_loops.temporaries(*case.make(is_ours)) for is_ours in (True, False)
    )
    assert ours <= case.most * theirs


@pytest.mark.parametrize("memory", STRATEGIES[:2], ids=str)
def test_keys_among_the_outputs(memory):
    def loss(scan, x):
        def step(carry, _):
            key = jax.random.split(carry[0])[0]
            return (key, carry[1] * jax.random.uniform(key)), key

        (_, x), keys = scan(step, (jax.random.key(0), x), length=7)
        return x * jax.random.uniform(keys[3])

    ours, theirs = (
        jax.jit(jax.grad(partial(loss, scan)))(1.0)
        for scan in (partial(rc.scan, memory=memory), lax.scan)
    )
    assert_close(ours, theirs, 1e-6)


def test_constants_stay_inside_a_loop_that_is_compiled_before_it_is_differentiated():
    def loss(x):
        def step(x, _):
            inner = lambda x, i: (jnp.sin(x) * jnp.cos(i * jnp.arange(256.0)), None)  # noqa: E731
            return lax.scan(jax.checkpoint(inner), x, jnp.arange(200.0))[0], None

        return rc.scan(step, x, length=4, memory=rc.Checkpoint(2, offload="host"))[
            0
        ].sum()

    inside, outside = (
        jax_loops.temporaries(f, jnp.ones(256)) for f in (jax.jit(loss), loss)
    )
    assert inside <= 1.05 * outside


def test_an_eager_call_sees_changes_inside_calls_and_rules():
    def result(scan, table, factor):
        rule = jax.custom_vjp(lambda x: x)
        rule.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))
        step = lambda x, _: (rule(jax.jit(lambda x: x * table)(x)), None)  # noqa: E731
        return jax.grad(lambda x: scan(step, x, length=2)[0].sum())(jnp.ones(99))

    for size, factor in (1, 1), (2, 1), (2, 3):
        table = np.full(99, size, "float32")
        assert result(rc.scan, table, factor)[0] == (size * factor) ** 2


@pytest.mark.parametrize("memory", STRATEGIES[:3], ids=str)
def test_weak_types_stay_weak(memory):
    def types(scan):
        return jax.make_jaxpr(lambda: scan(lambda c, _: (c + 1.0, c), 0.0, length=5))()

    assert types(partial(rc.scan, memory=memory)).out_avals == types(lax.scan).out_avals


def test_layers_that_are_compiled_first_keep_no_copy_of_their_weights():
    def loss(ws):
        step = lambda x, w: (jnp.tanh(x @ w), None)  # noqa: E731
        return rc.scan(step, jnp.ones(64), ws, memory=rc.Reverse())[0].sum()

    ws = jnp.ones((50, 64, 64))
    assert jax_loops.temporaries(jax.jit(loss), ws) < ws.nbytes / 4
