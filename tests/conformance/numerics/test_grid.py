"""Exact segments give the backward, bit for bit, what the forward saw."""

from fractions import Fraction
from functools import partial

import numpy as np
import pytest

import revcore as rc
from tests.conformance.models import (
    ALTERNATE,
    mlp,
    normal,
    score,
    stacked,
    two_streams,
    weights,
)
from tests.harness import ROUNDING, assert_close

DTYPES = ["float16", "bfloat16", "float32", "float64"]


def branch_inputs(backend, dtype, depth, **options):
    """The bytes that each branch saw in the forward, and in its replay."""
    xp, log = backend.xp, []
    small = tuple(0.02 * x for x in two_streams())
    xs, state = backend.arrays((stacked(weights(depth)), small), dtype)

    def body(pair):
        return rc.alternate(backend.spy(partial(mlp, xp, w), log) for w in pair)

    def loss(xs):
        return score(xp, rc.forward(rc.Repeat(body, xs), state, **options))

    backend.gradients(loss, xs, optimised=True)
    assert len(log) == 2 * depth
    assert all(np.isfinite(x).all() for x in log[:depth])
    seen = [x.tobytes() for x in log]
    return seen[:depth], seen[depth:][::-1]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_rebuilt_inputs_are_bit_identical_at_depth_1000(backend, dtype):
    forward, replayed = branch_inputs(backend, dtype, 1000)
    assert forward == replayed


@pytest.mark.slow
def test_faint_values_spoil_no_bit(backend):
    """A softmax adds tails that are far below the last bit of an ordinary stream."""
    xp, log = backend.xp, []
    ws, x = backend.arrays(normal(3, (30, 2, 32, 32), (64, 32)), "float32")

    def softmax(w, x):
        weights = xp.exp(x @ w / 2)
        return weights / xp.sum(weights, axis=1, keepdims=True)

    def body(w):
        f = backend.spy(lambda x: xp.tanh(x @ w[0]) / 4, log)
        return rc.alternate([f, partial(softmax, w[1])])

    def loss(ws):
        return score(xp, rc.forward(rc.Repeat(body, ws), (x, x)))

    backend.gradients(loss, ws, optimised=True)
    assert {x.tobytes() for x in log[30:]} == {x.tobytes() for x in log[:30]}


def test_subtraction_fails_that_law(backend):
    unguarded = rc.Reverse(on_drift="ignore")
    forward, replayed = branch_inputs(
        backend, "float32", 20, exact=False, memory=unguarded
    )
    assert forward != replayed


@pytest.mark.parametrize(("dtype", "bits"), [("float32", 32), ("float64", 64)])
def test_sums_are_exact_over_the_documented_range(backend, dtype, bits):
    """Against rational arithmetic, with a huge term that comes and goes."""
    rng = np.random.default_rng(0)
    terms = (rng.normal(size=(6, 200)) * 2.0 ** rng.integers(-40, 3, (6, 200))).astype(
        dtype
    )
    terms[0, :4] = np.array([0.5, 1.5, -0.5, -2.5]) * 2.0**-bits  # Ties.
    two_floats = backend.name == "jax" and dtype == "float32"
    huge = 2.0 ** (16 if two_floats else 20) - 64
    terms[1], terms[4] = huge, -huge
    x, *values = backend.arrays(list(terms), dtype)
    steps = [rc.Coupling(partial(lambda v: v, v), update=0, reads=[]) for v in values]
    (got,) = backend.numpy(rc.forward(steps, (x,), exact=2.0**-bits))
    exact = [
        sum(round(Fraction(float(t)) * 2**bits) for t in column) for column in terms.T
    ]
    want = np.array([float(Fraction(n, 2**bits)) for n in exact]).astype(dtype)
    # The sum is exact. Reading it rounds each of at most two planes once.
    np.testing.assert_array_max_ulp(got, want, maxulp=1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_nan_and_infinity_propagate(backend, dtype):
    special = np.array([np.nan, np.inf, -np.inf, 1.0])
    a, b = backend.arrays((special, special[::-1].copy()), dtype)
    steps = rc.alternate([lambda x: x, backend.xp.ones_like])
    got = backend.numpy(rc.forward(steps, (a, b)))
    np.testing.assert_array_equal(got[0], [np.nan, np.nan, np.nan, np.nan])
    np.testing.assert_array_equal(got[1], [2.0, -np.inf, np.inf, np.nan])


@pytest.mark.parametrize(("size", "word"), [(1e-9, "too little"), (1e9, "beyond")])
def test_a_stream_that_does_not_fit_a_chosen_grid_warns_with_one_that_fits(
    backend, size, word
):
    a, b = backend.arrays([size * x for x in normal(0, 50, 50)], "float32")
    steps = rc.alternate([lambda x: 0.5 * x] * 2)
    with pytest.warns(RuntimeWarning, match=word) as caught:
        rc.forward(steps, (a, b), exact=2.0**-32)
    assert caught[0].filename == __file__
    power = int(str(caught[0].message).split("exact=2.0**")[1].split("`")[0])
    got = rc.forward(steps, (a, b), exact=2.0**power)  # Warnings are errors.
    want = a + 0.5 * b, b + 0.5 * (a + 0.5 * b)
    assert_close(backend.numpy(got), backend.numpy(want), ROUNDING["float32"])


@pytest.mark.slow
def test_a_stream_of_zeros_fits_any_grid(backend):
    (w, (x, _)), xp = ALTERNATE.inputs(backend), backend.xp
    state = x, xp.zeros_like(x)
    want = backend.gradients(ALTERNATE.plain_loss(xp), w, state)
    for exact in (True, False):
        got = backend.gradients(ALTERNATE.loss(xp, exact=exact), w, state)
        assert_close(got, want, ROUNDING["float64"])


def test_a_resolution_sets_the_grid(backend):
    state = backend.arrays((np.array([1.3, 700.0]), np.array([0.1, 900.0])), "float32")
    got = rc.forward(rc.Coupling(lambda x: x / 8 + 0.3, update=0), state, exact=2.0**-8)
    want = (
        np.round(np.array([1.3, 700]) * 256)
        + np.round(np.array([26 / 2048 + 0.3, 112.8]) * 256)
    ) / 256
    np.testing.assert_array_equal(backend.numpy(got[0]), want)


def test_rearranging_alone_does_not_round(backend):
    (x,) = backend.arrays([np.array([1e-30, 1e30])], "float32")
    flip = partial(backend.xp.flip, axis=0)
    got = rc.forward(rc.Rearrange(flip, flip), x)
    assert_close(backend.numpy(got), backend.numpy(x)[::-1], 0)
