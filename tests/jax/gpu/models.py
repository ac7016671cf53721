"""What only XLA's GPU compiler shows, with its autotuner and a real card."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import revcore as rc
from tests.harness import relative_error

pytestmark = pytest.mark.gpu

WIDTH = 256
SHAPE = (8, 256, WIDTH)


def norm(x):
    return jax.nn.standardize(x.astype("float32")).astype(x.dtype)


def dense(activation, w, x):
    return activation(norm(x) @ w[0] + w[1]) @ w[2] + w[3]


def swiglu(w, x):
    return (jax.nn.silu(norm(x) @ w[0]) * (norm(x) @ w[1])) @ w[2]


def convolutions(w, x):
    conv = partial(
        lax.conv_general_dilated,
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    hidden = jax.nn.relu(conv(x.reshape(8, 32, 32, 64), w[0]) + w[1])
    return conv(hidden, w[2]).reshape(x.shape)


def attention(w, x):
    qkv = jnp.unstack((norm(x) @ w[0]).reshape(*x.shape[:2], 3, 4, -1), axis=2)
    mixed = jax.nn.dot_product_attention(*qkv, is_causal=True)
    return mixed.reshape(x.shape) @ w[1]


UP, DOWN, KERNEL = (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH), (3, 3, 64, 64)
BRANCHES = {
    "gelu": (partial(dense, jax.nn.gelu), [UP, UP[1:], DOWN, DOWN[1:]]),
    "relu": (partial(dense, jax.nn.relu), [UP, UP[1:], DOWN, DOWN[1:]]),
    "swiglu": (swiglu, [UP, UP, DOWN]),
    "convolutions": (convolutions, [KERNEL, (64,), KERNEL]),
    "attention": (attention, [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH)]),
}
ROUTES = {"tuned": {}, "cublas": {"xla_gpu_enable_triton_gemm": False}}


def normal(seed, shape, dtype, scale=1.0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape) * scale, dtype)


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("f", "shapes"), BRANCHES.values(), ids=BRANCHES)
@pytest.mark.parametrize("form", ["scan", "list"])
def test_a_replay_has_the_forwards_bits(form, f, shapes, dtype, route):
    ws = [
        normal(i, (3, 2, *s), dtype, 0.3 / np.prod(s[:-1]) ** 0.5)
        for i, s in enumerate(shapes)
    ]

    def branches(w):
        return [partial(f, [each[side] for each in w]) for side in range(2)]

    def reversible(ws, x):
        # The guard's own sums may be taken in another order. One changed bit shows above.
        memory = rc.Reverse(tolerance=1e-6)
        steps = rc.Repeat(lambda w: rc.alternate(branches(w)), ws)
        if form == "list":
            steps = [rc.alternate(branches(w)) for w in zip(*ws, strict=True)]
        return rc.forward(steps, (x, x), memory=memory)

    def plain(ws, x):
        def layer(state, w):
            f, g = branches(w)
            a = state[0] + f(state[1])
            return (a, state[1] + g(a)), None

        return lax.scan(layer, (x, x), ws)[0]

    def gradient(run):
        def loss(ws, x):
            return jnp.mean(jnp.multiply(*run(ws, x)).astype("float32"))

        compiled = jax.jit(jax.grad(loss), compiler_options=route)
        return compiled(ws, normal(9, SHAPE, dtype))

    # Products in float32 are TF32's by default, which rounds as float16 does.
    eps = max(float(jnp.finfo(kind).eps) for kind in (dtype, "float16"))
    assert relative_error(gradient(reversible), gradient(plain)) < 8 * eps


def layer(w, x):
    return jnp.tanh(x @ w)


def listed(memory, ws, x):
    return rc.forward([rc.Layer(partial(layer, w)) for w in ws], x, memory=memory)


def repeated(memory, ws, x):
    steps = rc.Repeat(lambda w: rc.Layer(partial(layer, w)), ws)
    return rc.forward(steps, x, memory=memory)


def plain_loss(ws, x):
    for w in ws:
        x = layer(w, x)
    return x.astype("float32").sum()


def states_held(gradient, depth):
    """On the card and on the host, once the gradient is shown to be right."""
    ws = normal(0, (depth, WIDTH, WIDTH), "bfloat16", WIDTH**-0.5)
    x = normal(1, (2**15, WIDTH), "bfloat16")
    compiled = jax.jit(gradient).lower(ws, x).compile()
    want = jax.jit(jax.grad(plain_loss))(ws, x)
    assert relative_error(compiled(ws, x), want) < 4 * float(jnp.finfo(x.dtype).eps)
    sizes = compiled.memory_analysis()
    return sizes.temp_size_in_bytes / x.nbytes, sizes.host_temp_size_in_bytes / x.nbytes


@pytest.mark.parametrize("form", [listed, repeated])
def test_offloaded_states_reach_the_host(form):
    def gradient(ws, x):
        memory = rc.Reverse(offload="host")
        return jax.grad(lambda ws: form(memory, ws, x).astype("float32").sum())(ws)

    card, host = states_held(gradient, 32)
    assert card < 12
    assert host >= 31


@pytest.mark.parametrize("form", [listed, repeated])
@pytest.mark.parametrize("slots", [None, 3])
def test_offloaded_checkpoints_reach_the_host(form, slots):
    def gradient(ws, x):
        memory = rc.Checkpoint(slots, offload="host")
        return jax.grad(lambda ws: form(memory, ws, x).astype("float32").sum())(ws)

    assert states_held(gradient, 16)[1] >= 2


def test_a_tape_inside_jit_reaches_the_host():
    def gradient(ws, x):
        return rc.record(lambda ws: plain_loss(ws, x), ws, offload="host").backward()[0]

    card, host = states_held(gradient, 32)
    assert card < 16
    assert host >= 31
