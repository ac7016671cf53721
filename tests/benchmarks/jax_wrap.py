"""`revcore.jax.wrap`, beside the recipes that its users would write by hand."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax

import revcore as rc
from tests.benchmarks.jax_models import (
    GPT2,
    LLAMA,
    SMOL,
    bodies,
    clip,
    gpt2,
    llama,
    recurrent,
)
from tests.benchmarks.measure import interleaved, relative_times, table
from tests.harness.on_jax import UNOPTIMISED


class Case(NamedTuple):
    """`make(recipe)` gives a loss and what makes its arguments.

    `most` bounds the ratio of memory to the `rival` recipe. Time is taken on a `small`
    twin, against the recipe that is its `pace`.
    """

    name: str
    make: Callable
    rival: str
    most: float
    small: Callable | None = None
    pace: str = "hand"


def language_models(name, make, shape, unrolled):
    small = shape._replace(layers=2, batch=1, tokens=1024)
    yield Case(
        f"{name}, scanned",
        partial(make, shape, True),
        "remat",
        0.35,
        partial(make, small, True),
    )
    yield Case(
        f"{name}, {unrolled} layers unrolled",
        partial(make, shape._replace(layers=unrolled), False),
        "remat",
        0.35,
        partial(make, small, False),
    )


CASES = [
    *language_models("SmolLM2", llama, SMOL, 6),
    *language_models("GPT-2 in NNX", partial(gpt2, "nnx"), GPT2, 4),
    *language_models("GPT-2 in Linen", partial(gpt2, "linen"), GPT2, 4),
    Case("Llama 3 8B, scanned", partial(llama, LLAMA, True), "remat", 0.2),
    Case(
        "CLIP",
        partial(clip, 16384, 512),
        "plain",
        0.1,
        partial(clip, 8192, 512),
        "plain",
    ),
    Case("Bodies", partial(bodies, 4096, 256), "hand", 1.0, partial(bodies, 4096, 4)),
    Case(
        "`linen.RNN`",
        partial(recurrent, 4096),
        "remat",
        0.1,
        partial(recurrent, 4096),
        "plain",
    ),
]


def gradient(make, recipe):
    loss, arguments = make("plain" if recipe == "wrap" else recipe)
    loss = rc.jax.wrap(loss) if recipe == "wrap" else loss
    return jax.jit(jax.value_and_grad(loss)), arguments


def on_this_device(fn, arguments):
    options = UNOPTIMISED if jax.default_backend() == "cpu" else None
    return fn.lower(*arguments).compile(options)


def temporaries(case, recipe, compiled=on_this_device):
    fn, arguments = gradient(case.make, recipe)
    return compiled(fn, jax.eval_shape(arguments)).memory_analysis().temp_size_in_bytes


def memory(title, compiled=on_this_device):
    columns = {"plain": {}, "remat": {}, "hand": {}, "wrap": {}}
    for case in CASES:
        for recipe, column in columns.items():
            is_shown = recipe in ("wrap", case.rival) or recipe == case.pace == "hand"
            size = is_shown and temporaries(case, recipe, compiled) / 2**20
            column[case.name] = f"{size:,.{int(size < 100)}f}" if size else ""
        jax.clear_caches()
    table(title, columns)


def times(seconds):
    column = {}
    for case in filter(lambda case: case.small, CASES):
        runs = {}
        for recipe in "wrap", case.pace:
            fn, arguments = gradient(case.small, recipe)
            runs[recipe] = partial(
                lambda fn, own: jax.block_until_ready(fn(*own)),
                fn,
                jax.jit(arguments)(),
            )
        column[case.name] = relative_times(
            interleaved(runs, seconds, least=5), case.pace
        )["wrap"]
    table("`wrap` on JAX: time", {"Ratio": column})


def compiling():
    column = {}
    for name, is_scanned in {"scanned": True, "unrolled": False}.items():
        spent = []
        for recipe in "wrap", "hand":
            jax.clear_caches()
            fn, arguments = gradient(partial(llama, SMOL, is_scanned), recipe)
            arguments, start = jax.eval_shape(arguments), time.perf_counter()
            fn.lower(*arguments).compile()
            spent.append(time.perf_counter() - start)
        column[f"SmolLM2, 30 layers {name}"] = f"{spent[0] / spent[1]:.2f}"
    table("`wrap` on JAX: tracing and compiling", {"Against the hand recipe": column})


def report(seconds):
    memory("`wrap` on JAX: MiB")
    times(seconds)
    compiling()
