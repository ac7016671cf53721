"""What takes a real card, and XLA's autotuner."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

import revcore as rc
from tests.harness import relative_error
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
    unrolled,
)

pytestmark = pytest.mark.gpu


@each("route", ROUTES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@each(("f", "shapes"), BRANCHES)
@pytest.mark.parametrize("form", [scanned, unrolled])
def test_a_replay_has_the_forwards_bits(form, f, shapes, dtype, route):
    # The guard's own sums may be taken in another order. A changed bit shows above that.
    runs = partial(form, rc.Reverse(tolerance=1e-6), f), partial(plain, f)
    got, want = (
        compiled_for_gpu(gradient_of(run), args, route)(*args)
        for args in [arguments(shapes, dtype)]
        for run in runs
    )
    # Products in float32 are TF32's by default, which rounds as float16 does.
    eps = max(float(jnp.finfo(kind).eps) for kind in (dtype, "float16"))
    assert relative_error(got, want) < 8 * eps


@each(("gradient", "least"), OFFLOADING)
def test_offloaded_states_come_back(gradient, least):
    ws, x = layers()
    want = jax.jit(partial(gradient, None))(ws, x)
    error = relative_error(jax.jit(partial(gradient, "host"))(ws, x), want)
    assert error < 4 * float(jnp.finfo(x.dtype).eps)
