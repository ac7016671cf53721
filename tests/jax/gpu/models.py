"""Programs of sizes that XLA:GPU gives to its libraries, and a way to compile them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import topologies

import revcore as rc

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


def each(name, table):
    return pytest.mark.parametrize(name, table.values(), ids=table)


def branches(f, w):
    return [partial(f, [pair[side] for pair in w]) for side in range(2)]


def scanned(memory, f, ws, x):
    steps = rc.Repeat(lambda w: rc.alternate(branches(f, w)), ws)
    return rc.forward(steps, (x, x), memory=memory)


def unrolled(memory, f, ws, x):
    steps = [rc.alternate(branches(f, w)) for w in zip(*ws, strict=True)]
    return rc.forward(steps, (x, x), memory=memory)


def plain(f, ws, x, around=lambda layer: layer):
    def layer(state, w):
        first, second = branches(f, w)
        a = state[0] + first(state[1])
        return (a, state[1] + second(a)), None

    return lax.scan(around(layer), (x, x), ws)[0]


def gradient_of(run):
    return jax.grad(lambda *args: jnp.multiply(*run(*args)).astype("float32").mean())


def arguments(shapes, dtype, depth=3):
    ws = [
        normal(i, (depth, 2, *s), dtype, 0.3 / np.prod(s[:-1]) ** 0.5)
        for i, s in enumerate(shapes)
    ]
    return ws, normal(9, SHAPE, dtype)


def layer(w, x):
    return jnp.tanh(x @ w)


def plain_stack(ws, x):
    for w in ws:
        x = layer(w, x)
    return x


def plain_loss(ws, x):
    return plain_stack(ws, x).astype("float32").sum()


def listed(ws):
    return [rc.Layer(partial(layer, w)) for w in ws]


def repeated(ws):
    return rc.Repeat(lambda w: rc.Layer(partial(layer, w)), ws)


def offloaded(form, strategy, offload, ws, x):
    memory = strategy(offload=offload, on_drift="nan")
    return jax.grad(
        lambda ws: rc.forward(form(ws), x, memory=memory).astype("float32").sum()
    )(ws)


def taped(offload, ws, x):
    """A tape frees the card between its passes, here for a second model."""
    tape = rc.record(lambda ws: plain_stack(ws, x), ws, offload=offload)
    return tape.backward(jax.grad(plain_loss, 1)(ws, tape.output))[0]


# Gradients, and how many of 24 layers' states each must put on the host.
OFFLOADING = {
    **{
        f"{form.__name__}, {name}": (partial(offloaded, form, strategy), least)
        for form in (listed, repeated)
        for name, strategy, least in [
            ("Reverse", rc.Reverse, 23),
            ("Checkpoint", rc.Checkpoint, 3),
            ("3 slots", partial(rc.Checkpoint, 3), 2),
        ]
    },
    "tape": (taped, 23),
}


def layers(depth=24):
    ws = normal(0, (depth, WIDTH, WIDTH), "bfloat16", WIDTH**-0.5)
    return ws, normal(1, (2**15, WIDTH), "bfloat16")


H100 = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3352 * 10**9,
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
}


def compiled_for_gpu(fn, args, options=None):
    """For the card at hand, or with none for an H100, untuned and with no callback."""
    if jax.default_backend() != "gpu":
        card = " ".join(f"{name}: {value}" for name, value in H100.items())
        config = (
            f'gpu_device_info {{{card}}} platform_name: "CUDA" '
            'dnn_version_info {major: 9 minor: 10} device_description_str: "NVIDIA H100"'
        )
        (device,) = topologies.get_topology_desc(
            platform="cuda", target_config=config, topology="1x1x1"
        ).devices
        there = jax.sharding.SingleDeviceSharding(device)
        args = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), args
        )
    return jax.jit(fn).lower(*args).compile(options)


def states_held(compiled, x):
    """On the card and on the host."""
    sizes = compiled.memory_analysis()
    return sizes.temp_size_in_bytes / x.nbytes, sizes.host_temp_size_in_bytes / x.nbytes
