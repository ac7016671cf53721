"""What XLA:GPU makes of a gradient, read from the compiled program."""

import re
from collections import Counter
from functools import partial

import pytest

import revcore as rc
from tests.benchmarks import jax_wrap
from tests.jax.gpu.models import (
    BRANCHES,
    OFFLOADING,
    ROUTES,
    arguments,
    compiled_for_gpu,
    each,
    gradient_of,
    layers,
    plain,
    scanned,
    states_held,
)

pytestmark = pytest.mark.compilers


def products(text):
    """Of the forward's loop and of the backward's: how each product is computed."""
    found = {False: Counter(), True: Counter()}
    for line in text.splitlines():
        where = re.search(
            r'op_name="([^"]*while/body[^"]*/(dot_general|conv_\w+))"', line
        )
        how = re.search(
            r'custom_call_target="(__cu[\w$]+)"|"kind":"(__triton\w*gemm\w*)"', line
        )
        if where and how and not re.search("record_of|projections", where[1]):
            result = re.search(r"= \(?(\w+\[[\d,]*\])", line)[1]
            extras = re.findall(r'"(?:epilogue|activation_mode)":"(\w+)"', line)
            found["transpose(" in where[1]][how[0], result, *extras] += 1
    return found[False], found[True]


@each("route", ROUTES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@each(("f", "shapes"), BRANCHES)
def test_a_replay_makes_the_forwards_library_calls(f, shapes, dtype, route):
    gradient = gradient_of(partial(scanned, rc.Reverse(on_drift="nan"), f))
    compiled = compiled_for_gpu(gradient, arguments(shapes, dtype), route)
    forward, backward = products(compiled.as_text())
    assert forward.total() >= 2
    assert not forward - backward


def test_memory_is_flat_in_depth():
    f, shapes = BRANCHES["gelu"]

    def peak(run, depth):
        args = arguments(shapes, "bfloat16", depth)
        return states_held(compiled_for_gpu(gradient_of(run), args), args[1])[0]

    ours = partial(scanned, rc.Reverse(on_drift="nan"), f)
    assert peak(ours, 40) < 1.05 * peak(ours, 4) < peak(partial(plain, f), 4)


@each(("gradient", "least"), OFFLOADING)
def test_offload_reaches_the_host_and_frees_the_card(gradient, least):
    args = layers()
    (card, host), (without, _) = (
        states_held(compiled_for_gpu(partial(gradient, offload), args), args[1])
        for offload in ("host", None)
    )
    assert host >= least
    assert card < without


def test_a_wrapped_llama_takes_a_fifth_of_what_remat_takes():
    (case,) = (case for case in jax_wrap.CASES if case.name.startswith("Llama"))
    ours, theirs = (
        jax_wrap.temporaries(case, recipe, compiled_for_gpu)
        for recipe in ("wrap", "remat")
    )
    assert ours <= case.most * theirs
