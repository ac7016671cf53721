"""A Llama on JAX with grouped queries and padding, run whole beside `jax.checkpoint`."""

import statistics
from functools import partial

import jax
import jax.numpy as jnp

import revcore as rc
from tests.benchmarks.jax_models import Shape, llama, through
from tests.benchmarks.measure import interleaved, relative_times, table
from tests.harness import relative_error

# The large one is that of Llama 3.2 1B.
SIZES = {
    "cpu": Shape(4, 128, 512, 4, 1, 4096, 2, 256),
    "device": Shape(16, 2048, 8192, 32, 8, 128256, 4, 2048, "bfloat16"),
}
REMAT, WRAP = "`jax.checkpoint`", "`rc.jax.wrap`"


def padded_loss(shape, recipe, weights, ids, lengths):
    """The mean loss of the next word, over the first `lengths` words of each row."""
    (embedding,), layers = weights
    is_real = jnp.arange(shape.tokens) < lengths[:, None]

    def norm(x, gain=0):
        return jax.nn.standardize(x.astype("float32")).astype(x.dtype) * (1 + gain)

    def layer(x, w):
        h, size = norm(x, w["gains"][0]), shape.width // shape.heads
        qkv = ((h @ w[name]).reshape(*ids.shape, -1, size) for name in "qkv")
        mask = is_real[:, None, None]
        mixed = jax.nn.dot_product_attention(*qkv, mask=mask, is_causal=True)
        x += mixed.reshape(x.shape) @ w["o"]
        h = norm(x, w["gains"][1])
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]

    x = norm(through(recipe, True, layer, embedding[ids], layers))
    scores = jax.nn.log_softmax((x @ embedding.T).astype("float32"))[:, :-1]
    picked = jnp.take_along_axis(scores, ids[:, 1:, None], -1)[..., 0]
    return -picked.mean(where=is_real[:, 1:])


def compare(size, seconds):
    shape = SIZES[size]
    lengths = jnp.linspace(shape.tokens, shape.tokens // 2, shape.batch, dtype=int)
    args = *jax.jit(llama(shape, True, "plain")[1])(), lengths

    def compiled(loss):
        return jax.jit(jax.grad(loss)).lower(*args).compile()

    def peak(name):
        return programs[name].memory_analysis().temp_size_in_bytes

    plain = partial(padded_loss, shape, "plain")
    programs = {
        REMAT: compiled(partial(padded_loss, shape, "remat")),
        WRAP: compiled(rc.jax.wrap(plain)),
    }
    budget = rc.Budget((peak(REMAT) + peak(WRAP)) // 2)
    programs["The same, a `Budget` between the two"] = compiled(
        rc.jax.wrap(plain, memory=budget)
    )
    want = jax.device_get(programs[REMAT](*args))
    errors = {name: relative_error(f(*args), want) for name, f in programs.items()}
    assert max(errors.values()) < max(1e-4, 4 * jnp.finfo(shape.dtype).eps), errors
    steps = {
        n: lambda f=f: jax.block_until_ready(f(*args)) for n, f in programs.items()
    }
    times = interleaved(steps, seconds)
    columns = {
        "Time against `jax.checkpoint`": relative_times(times, REMAT),
        "Peak, MiB": {name: f"{peak(name) / 2**20:,.0f}" for name in programs},
        "Gradient error": {name: f"{error:.0e}" for name, error in errors.items()},
    }
    table("JAX: Llama, padded", columns)
    print(f"\nThe first takes {1000 * statistics.median(times[REMAT]):.0f} ms.")
