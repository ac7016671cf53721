"""Forward mode, keys, Python scalars and strict promotion, under every strategy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import revcore as rc
from tests.conformance.models import CASES, REPEAT, case_name
from tests.harness import ROUNDING, assert_close
from tests.harness.on_jax import quick_compile

pytestmark = pytest.mark.slow
STRATEGIES = {
    "Reverse": rc.Reverse(),
    "offload": rc.Reverse(offload="host"),
    "Checkpoint(4)": rc.Checkpoint(4),
    "Budget": rc.Budget("1MiB"),
}
strategies = pytest.mark.parametrize("memory", STRATEGIES.values(), ids=STRATEGIES)


def compiled(fn, *args):
    return jax.jit(fn, compiler_options=quick_compile())(*args)


def slope(loss, args):
    return compiled(lambda a: jax.jvp(loss, a, jax.tree.map(jnp.cos, a)), args)


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_jvp_of_every_kind_of_step(on_jax, case):
    args = case.inputs(on_jax)
    want = slope(case.plain_loss(jnp), args)
    assert_close(slope(case.loss(jnp), args), want, ROUNDING["float64"])


def loop(memory, w, x):
    steps = rc.Repeat(lambda w: rc.alternate([lambda x: jnp.sin(w * x)] * 2), w)
    return rc.forward(steps, (x, x), memory=memory)[1]


def plain_loop(ws, x):
    a = b = x
    for w in ws:
        a = a + jnp.sin(w * b)
        b = b + jnp.sin(w * a)
    return b


def loop_inputs(on_jax, dtype="float64"):
    return on_jax.arrays((np.linspace(0.1, 0.5, 5), np.linspace(-1, 1, 3)), dtype)


@strategies
@pytest.mark.parametrize(
    "transform",
    [
        partial(jax.jacfwd, argnums=(0, 1)),
        lambda f: jax.jacfwd(jax.jacfwd(f)),
        lambda f: jax.jacrev(jax.jacfwd(f)),
        jax.hessian,
    ],
    ids=["jacfwd", "twice", "reverse over forward", "hessian"],
)
def test_forward_mode(on_jax, memory, transform):
    args = loop_inputs(on_jax)
    got = compiled(transform(partial(loop, memory)), *args)
    assert_close(got, compiled(transform(plain_loop), *args), ROUNDING["float64"])


@strategies
def test_forward_mode_in_eager_code_and_outside_jit_and_scan(on_jax, memory):
    w, x = loop_inputs(on_jax)

    def twice(f, x):
        return jax.lax.scan(lambda x, _: (f(w, x), None), x, length=2)[0]

    for wrap in (lambda f: partial(f, w), lambda f: jax.jit(partial(twice, f))):
        got, want = (
            jax.jvp(wrap(f), (x,), (x + 2,))
            for f in (partial(loop, memory), plain_loop)
        )
        assert_close(got, want, ROUNDING["float64"])


def test_forward_mode_takes_memory_that_is_flat_in_depth():
    def peak(depth):
        x = jnp.ones(2**14)
        push = jax.jit(lambda w: jax.jvp(partial(loop, rc.Reverse(), x=x), (w,), (w,)))
        return (
            push.lower(jnp.ones(depth)).compile().memory_analysis().temp_size_in_bytes
        )

    assert peak(100) < 1.05 * peak(10)


@strategies
def test_a_python_scalar_as_cotangent(on_jax, memory):
    w, _ = loop_inputs(on_jax, "float32")
    got, want = (
        jax.vjp(f, w, jnp.float32(0.3))[1](1.0)
        for f in (partial(loop, memory), plain_loop)
    )
    assert_close(got, want, ROUNDING["float32"])


@strategies
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_strict_promotion(on_jax, memory, dtype):
    args, loss = REPEAT.inputs(on_jax, dtype), REPEAT.loss(jnp, memory=memory)
    with jax.numpy_dtype_promotion("strict"):
        strict = jax.eval_shape(jax.grad(loss), *args)
    assert strict == jax.eval_shape(lambda w: w, args[0])


@strategies
def test_keys_and_counters_travel_in_the_state(on_jax, memory):
    (ws, x), make = loop_inputs(on_jax), jax.random.key

    def noise(w, key, n):
        return w * jax.random.normal(jax.random.fold_in(key, n), (3,))

    def next_key(state):
        return state | {"key": jax.random.split(state["key"])[0]}

    def body(w):
        return [
            rc.Coupling(partial(noise, w), update="x", reads=["key", "n"]),
            rc.Coupling(lambda: jnp.int32(1), update="n", reads=[]),
        ]

    def loss(ws):
        state = {"x": x, "key": make(0), "n": jnp.int32(0)}
        steps = [rc.Repeat(body, ws), rc.Layer(next_key)] * 2
        return jnp.sin(rc.forward(steps, state, memory=memory)["x"]).sum()

    def plain(ws):
        keys = jnp.stack([make(0)] * 5 + [jax.random.split(make(0))[0]] * 5)
        terms = jax.vmap(noise)(jnp.tile(ws, 2), keys, jnp.arange(10, dtype="int32"))
        return jnp.sin(x + terms.sum(0)).sum()

    want = on_jax.gradients(plain, ws)
    assert_close(on_jax.gradients(loss, ws), want, ROUNDING["float64"])


X = np.linspace(0.0, 1.0, 4, dtype="float32")


def coupled(a, b):
    return rc.forward(rc.Coupling(jnp.sin, update=0), (a, b))


def test_linearize_under_reverse():
    _, push = jax.linearize(lambda x: coupled(x, x)[0], jnp.asarray(X))
    np.testing.assert_allclose(push(jnp.ones(4)), 1 + np.cos(X), rtol=1e-6)


def test_an_output_that_vmap_need_not_batch():
    x = jnp.asarray(X)
    _, b = jax.vmap(coupled, (0, None), (0, None))(jnp.stack([x, x]), x)
    np.testing.assert_allclose(b, X)
