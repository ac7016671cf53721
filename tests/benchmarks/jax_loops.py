"""JAX's loops with no options, beside the best that their users could write by hand."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import revcore as rc
from tests.benchmarks import simulation
from tests.benchmarks.measure import interleaved, relative_times, table


class Case(NamedTuple):
    """`make(is_ours)` gives a loss and its argument. `most` bounds the ratio of memory."""

    name: str
    make: Callable
    most: float = 1.05
    is_timed: bool = True


def nested(f, init, length):
    size = math.isqrt(length)

    def group(carry, _):
        return lax.scan(jax.checkpoint(f, prevent_cse=False), carry, length=size)

    return lax.scan(
        jax.checkpoint(group, prevent_cse=False), init, length=length // size
    )


def pair_forces(count, length, is_ours):
    start = jax.random.normal(jax.random.key(0), (count, 3)), jnp.zeros((count, 3))

    def loss(width):
        def energy(q):
            return jnp.exp(-jnp.sum((q[:, None] - q) ** 2, -1) / width).sum()

        def step(carry, _):
            q, v = carry
            v = v - 1e-4 * jax.grad(energy)(q)
            return (q + 1e-4 * v, v), None

        scan = rc.scan if is_ours else nested
        return jnp.sum(scan(step, start, length=length)[0][0] ** 2)

    return loss, jnp.float32(1)


def wave(length, is_ours):
    own = simulation.Wave(jnp, 96, length, 0.9)
    return partial(
        own.loss, simulation.ours if is_ours else simulation.two_levels
    ), own.speed


def weights_in_the_carry(is_ours):
    def loss(matrix):
        def step(carry, _):
            u, own = carry
            return (u + 0.01 * jnp.tanh((own if is_ours else matrix) @ u), own), None

        init = jnp.ones(256), matrix if is_ours else None
        return jnp.sum(rc.scan(step, init, length=1024)[0][0] ** 2)

    return loss, jnp.eye(256)


def written_trace(is_ours):
    from equinox.internal import while_loop

    theirs = partial(while_loop, kind="checkpointed", buffers=lambda carry: carry[2])

    def loss(speed):
        def body(carry):
            i, u, trace = carry
            u = u + speed * (jnp.roll(u, 1) - u) - 0.01 * u**3
            return i + 1, u, trace.at[i].set(u[:128])

        init = jnp.int32(0), jnp.sin(jnp.arange(256.0)), jnp.zeros((1024, 128))
        loop = rc.while_loop if is_ours else theirs
        return jnp.sum(loop(lambda c: c[0] < 1024, body, init, max_steps=1024)[2] ** 2)

    return loss, jnp.float32(0.1)


def stacked_layers(is_deep):
    def layer(w):
        return rc.Layer(lambda h: h + 0.1 * jnp.tanh(h @ w[0]) @ w[1])

    def loss(ws):
        x = jnp.ones((4096, 64))
        return rc.forward(rc.Repeat(layer, ws), x, memory=rc.Checkpoint(10)).sum()

    depth = 4000 if is_deep else 100
    return loss, [
        jax.ShapeDtypeStruct((depth, *s), "float32") for s in ((64, 128), (128, 64))
    ]


CASES = [
    Case("Pair forces of 64, 4,096 steps", partial(pair_forces, 64, 4096)),
    Case("Pair forces of 256, 400 steps", partial(pair_forces, 256, 400)),
    Case("The wave, 4,000 steps", partial(wave, 4000)),
    Case("The wave, 40,000 steps", partial(wave, 40_000)),
    Case("Weights in the carry", weights_in_the_carry),
    Case("A trace in a `while_loop`", written_trace, 1.5),
    Case("`Checkpoint(10)`, 4,000 layers", stacked_layers, is_timed=False),
]


def compiled(loss, argument, options=None):
    return jax.jit(jax.grad(loss)).lower(argument).compile(options)


def temporaries(loss, argument):
    options = (
        {"xla_backend_optimization_level": 0}
        if jax.default_backend() == "cpu"
        else None
    )
    return compiled(loss, argument, options).memory_analysis().temp_size_in_bytes


def report(seconds):
    memory, time = {}, {}
    for case in CASES:
        pairs = {"ours": case.make(True), "theirs": case.make(False)}
        sizes = [temporaries(*pair) for pair in pairs.values()]
        memory[case.name] = f"{sizes[0] / sizes[1]:.2f}"
        if case.is_timed:
            runs = {
                name: partial(compiled(*pair), pair[1]) for name, pair in pairs.items()
            }
            waited = {
                k: lambda f=f: jax.block_until_ready(f()) for k, f in runs.items()
            }
            time[case.name] = relative_times(interleaved(waited, seconds), "theirs")[
                "ours"
            ]
    table("JAX: the default against the best by hand", {"Memory": memory, "Time": time})
