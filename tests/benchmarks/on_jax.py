"""revcore beside a plain scan, and `jax.checkpoint` in one."""

import itertools
import math
import statistics
from functools import partial

import jax
import jax.numpy as jnp

import revcore as rc
from tests.benchmarks.measure import interleaved, ratio, relative_times, table, verdict
from tests.harness import relative_error

REMAT = "`jax.checkpoint`"


def norm(x):
    return jax.nn.standardize(x)


def attention(w, x):
    heads = max(4, x.shape[-1] // 128)
    qkv = jnp.unstack((norm(x) @ w[0]).reshape(*x.shape[:2], 3, heads, -1), axis=2)
    flash = jax.default_backend() == "gpu" and x.dtype == jnp.bfloat16
    mixed = jax.nn.dot_product_attention(
        *qkv, is_causal=True, implementation="cudnn" if flash else None
    )
    return mixed.reshape(x.shape) @ w[1]


def mlp(w, x):
    return jax.nn.gelu(norm(x) @ w[0]) @ w[1]


def conv(w, x):
    layout = "NDHWC", "DHWIO", "NDHWC"
    return jax.lax.conv_general_dilated(
        jax.nn.leaky_relu(norm(x)), w[0], (1, 1, 1), "SAME", dimension_numbers=layout
    )


def tiny(w, x):
    return jnp.tanh(x @ w[0])


def transformer(layers, shape):
    d = shape[-1]
    return (
        (attention, mlp),
        [[(d, 3 * d), (d, d)], [(d, 4 * d), (4 * d, d)]],
        layers,
        shape,
    )


CONVOLUTIONS = (conv, conv), [[(3, 3, 3, 16, 16)]] * 2, 4, (8, 8, 8, 8, 16)
TINY = (tiny, tiny), [[(32, 32)]] * 2, 100, (64, 32)
# For each: the model whose memory is measured, the one that is timed, and the ratio to
# the time of `jax.checkpoint` that revcore should keep within.
SMALL = {
    "Transformer": (transformer(16, (8, 256, 64)), transformer(8, (8, 128, 256)), 1.05),
    "Transformer, bfloat16": (
        (*transformer(16, (8, 256, 64)), "bfloat16"),
        (*transformer(4, (8, 128, 128)), "bfloat16"),
        1.05,
    ),
    "3-D convolutions": (CONVOLUTIONS, CONVOLUTIONS, 1.05),
    "Tiny steps": (TINY, TINY, 1.2),
}
LARGE_TRANSFORMER = (*transformer(12, (32, 2048, 1024)), "bfloat16")
LARGE_CONVOLUTIONS = (
    (conv, conv),
    [[(3, 3, 3, 64, 64)]] * 2,
    12,
    (8, 64, 64, 64, 64),
    "bfloat16",
)
LARGE = {
    "Transformer, bfloat16": (LARGE_TRANSFORMER, LARGE_TRANSFORMER, 1.05),
    "3-D convolutions, bfloat16": (LARGE_CONVOLUTIONS, LARGE_CONVOLUTIONS, 1.05),
    "Tiny steps": SMALL["Tiny steps"],
}
WORKLOADS = {"cpu": SMALL, "device": LARGE}
release = jax.clear_caches


def compiled(branches, shapes, layers, shape, dtype="float32", only=None):
    """Each contender's gradient, and their arguments."""
    keys, (f, g) = map(jax.random.key, itertools.count()), branches

    def normal(shape, scale=1.0):
        return (scale * jax.random.normal(next(keys), shape)).astype(dtype)

    ws = [
        [normal((layers, *s), 0.5 / math.prod(s[:-1]) ** 0.5) for s in own]
        for own in shapes
    ]
    args = ws, normal(shape)

    def layer(state, w):
        a = state[0] + f(w[0], state[1])
        return (a, state[1] + g(w[1], a)), None

    def ours(ws, state, cut=lambda f: f, **options):
        steps = rc.Repeat(
            lambda w: rc.alternate([cut(partial(f, w[0])), cut(partial(g, w[1]))]), ws
        )
        return rc.forward(steps, state, **options)

    runs = {
        "plain scan": lambda ws, state: jax.lax.scan(layer, state, ws)[0],
        REMAT: lambda ws, state: jax.lax.scan(
            jax.checkpoint(layer, prevent_cse=False), state, ws
        )[0],
        "revcore, `exact=False`": partial(ours, exact=False),
        "revcore": ours,
        "revcore, 8 chunks": partial(ours, cut=partial(rc.chunked, chunks=8)),
    }

    def loss(run, ws, x):
        return jnp.mean(jnp.add(*run(ws, (x, x))) ** 2)

    return {
        name: jax.jit(jax.grad(partial(loss, run))).lower(*args).compile()
        for name, run in runs.items()
        if only in (None, name)
    }, args


def compare(title, for_memory, for_time, most_time, seconds):
    programs, args = compiled(*for_memory)
    peaks = {
        name: f.memory_analysis().temp_size_in_bytes / args[1].nbytes
        for name, f in programs.items()
    }
    if for_time != for_memory:
        programs, args = compiled(*for_time)
    wide = jax.tree.map(lambda x: x.astype("float32"), args)
    want = compiled(*for_time[:4], only=REMAT)[0][REMAT](*wide)
    errors = {name: relative_error(f(*args), want) for name, f in programs.items()}
    assert max(errors.values()) < max(1e-2, 5 * errors["plain scan"]), errors
    times = interleaved(
        {
            name: lambda f=f: jax.block_until_ready(f(*args))
            for name, f in programs.items()
        },
        seconds,
    )
    columns = {
        "Time against plain": relative_times(times, "plain scan"),
        "Peak, in streams": {name: f"{peak:.1f}" for name, peak in peaks.items()},
        "Gradient error": {name: f"{error:.0e}" for name, error in errors.items()},
    }
    table(f"JAX: {title}", columns)
    print(
        f"\nA plain step takes {1000 * statistics.median(times['plain scan']):.0f} ms.\n"
    )
    verdict(
        "Time against `jax.checkpoint`",
        ratio(times, "revcore", [REMAT]),
        most_time,
    )


def depths(layers):
    """MiB at each depth, for a smaller transformer."""
    peaks = {}
    for depth in layers:
        programs = list(compiled(*transformer(depth, (2, 128, 64)))[0].items())
        peaks[depth] = {
            name: f.memory_analysis().temp_size_in_bytes / 2**20
            for name, f in programs
            if "," not in name
        }
    return peaks
