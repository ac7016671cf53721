"""The in-place ops equal their textbook formulas, to second order."""

from functools import partial

import numpy as np
import pytest

import revcore as rc
from revcore import ops
from revcore.ops import _pieces
from tests.conformance.models import normal, plain_couplings, score
from tests.harness import ROUNDING, assert_close

X, FACTOR, BIAS, MEAN = normal(0, (5, 3, 7), (3, 1), (3,), (3,))
WEIGHT, VARIANCE = np.array([1.3, -0.7, 0.4]), np.array([0.5, 1.0, 2.0])
MASK = np.random.default_rng(0).random((5, 1, 7)) < 0.5


def plain_leaky_relu(xp, x, slope):
    return xp.where(x > 0, x, slope * x)


def plain_batch_norm(xp, x, weight, bias, statistics=None, slope=0.1):
    mean, variance = statistics or (xp.mean(x, axis=(0, 2)), xp.var(x, axis=(0, 2)))
    h = (x - mean[:, None]) / xp.sqrt(variance[:, None] + 1e-5)
    z = h * weight[:, None] + bias[:, None]
    return plain_leaky_relu(xp, z, slope), (mean, variance)


def flat(result):
    return result[0], *result[1]


# Name: the op, its formula, and their floating arguments besides `x`.
CASES = {
    "scale_where by a number": (
        lambda c, x: ops.scale_where(x, c, 2.5),
        lambda xp, c, x: xp.where(c, 2.5 * x, x),
        (),
    ),
    "scale_where by zero": (
        lambda c, x: ops.scale_where(x, c[0, 0], 0),
        lambda xp, c, x: xp.where(c[0, 0], 0 * x, x),
        (),
    ),
    "scale_where by an array": (
        lambda c, x, f: ops.scale_where(x, c, f),
        lambda xp, c, x, f: xp.where(c, f * x, x),
        (FACTOR,),
    ),
    "leaky_relu": (
        lambda c, x: ops.leaky_relu(x, 0.2),
        lambda xp, c, x: plain_leaky_relu(xp, x, 0.2),
        (),
    ),
    "batch norm": (
        lambda c, *a: flat(ops.batch_norm_leaky_relu(*a, slope=0.1)),
        lambda xp, c, *a: flat(plain_batch_norm(xp, *a)),
        (WEIGHT, BIAS),
    ),
    "batch norm with given statistics": (
        lambda c, x, w, b, s: flat(
            ops.batch_norm_leaky_relu(x, w, b, slope=0.1, axis=-2, statistics=s)
        ),
        lambda xp, c, *a: flat(plain_batch_norm(xp, *a)),
        (WEIGHT, BIAS, (MEAN, VARIANCE)),
    ),
}
cases = pytest.mark.parametrize("case", CASES)


@pytest.fixture
def tiny_pieces(monkeypatch):
    """So that these small arrays are cut along every axis, and unevenly."""
    monkeypatch.setattr(_pieces, "_SMALLEST", 4)


def functions(backend, case, dtype="float64"):
    op, plain, others = CASES[case]
    mask, *args = backend.arrays((MASK, X, *others), dtype)
    return (lambda x, *a: op(mask, x * 1, *a)), partial(plain, backend.xp, mask), args


@cases
@pytest.mark.parametrize("dtype", ROUNDING)
def test_gradients_match_the_formula(backend, case, dtype, tiny_pieces):
    op, plain, args = functions(backend, case, dtype)
    got, want = (
        backend.gradients(lambda *a, fn=fn: score(backend.xp, fn(*a)), *args)
        for fn in (op, plain)
    )
    assert_close(got, want, ROUNDING[dtype])


@cases
def test_values_match_the_formula_in_numpy(backend, case, tiny_pieces):
    op, _, args = functions(backend, case)
    want = CASES[case][1](np, MASK, X, *CASES[case][2])
    assert_close(backend.numpy(op(*args)), want, ROUNDING["float64"])


@cases
def test_second_derivatives_match_the_formula(backend, case):
    xp, (op, plain, args) = backend.xp, functions(backend, case)

    def penalty(fn, x, *others):
        return xp.sum(backend.grad(lambda x: score(xp, fn(x, *others)))(x) ** 2)

    got, want = (backend.gradients(partial(penalty, fn), *args) for fn in (op, plain))
    assert_close(got, want, ROUNDING["float64"])


def test_half_precision_keeps_its_dtype_and_sums_in_float32(backend):
    xp, data = backend.xp, normal(1, (64, 3, 64))[0] + 30
    x = backend.arrays(data, "bfloat16")
    exact, (weight, bias) = backend.numpy(x), backend.arrays((WEIGHT, BIAS), "float32")
    y, statistics = ops.batch_norm_leaky_relu(x, weight, bias, slope=0.1)
    want, wanted_statistics = plain_batch_norm(np, exact.astype(float), WEIGHT, BIAS)
    assert (y.dtype, statistics[0].dtype) == (xp.bfloat16, xp.float32)
    np.testing.assert_allclose(backend.numpy(statistics), wanted_statistics, rtol=1e-4)
    # One rounding to bfloat16's 8 bits, after float32 arithmetic on numbers near 30.
    np.testing.assert_allclose(backend.numpy(y), want, rtol=2**-8, atol=1e-3)


def test_ops_work_inside_reversible_branches(backend):
    xp, (mask, *args) = backend.xp, backend.arrays((MASK, X, WEIGHT, BIAS))

    def loss(x, weight, bias):
        def branch(h):
            h = ops.scale_where(h * 2, mask, 0.5)
            h, _ = ops.batch_norm_leaky_relu(h, weight, bias, slope=0.1)
            return ops.leaky_relu(h - 0.5, 0.2)

        return score(xp, rc.forward(rc.alternate([branch] * 2), (x, x)))

    def plain(x, weight, bias):
        def branch(h):
            h, _ = plain_batch_norm(xp, xp.where(mask, h, h * 2), weight, bias)
            return plain_leaky_relu(xp, h - 0.5, 0.2)

        return score(xp, plain_couplings([branch] * 2, (x, x)))

    want = backend.gradients(plain, *args)
    assert_close(backend.gradients(loss, *args), want, ROUNDING["float64"])


def test_a_learned_factor_of_zero_gives_nan_and_not_a_wrong_number(backend):
    mask, x, factor = backend.arrays((MASK, X, np.array([[2.0], [0], [3]])))
    d_x, d_factor = backend.gradients(
        lambda x, f: ops.scale_where(x * 1, mask, f).sum(), x, factor
    )
    assert np.isfinite(d_x).all()
    assert list(np.isnan(d_factor[:, 0])) == [False, True, False]


def test_a_learned_factor_that_underflows_the_output_gives_nan(backend):
    mask, x = backend.arrays((MASK, X), "float16")
    (d_factor,) = backend.gradients(
        lambda f: ops.scale_where(x * 1, mask, f).sum(),
        backend.arrays(np.array([[2.0], [1e-8], [1e-4]]), "float32"),
    )
    assert list(np.isnan(d_factor[:, 0])) == [False, True, False]


def test_a_batch_norm_weight_of_zero_is_loud(backend):
    x, weight, bias = backend.arrays((X, np.array([1.0, 0, 1]), BIAS))
    slope = backend.grad(lambda w: ops.batch_norm_leaky_relu(x * 1, w, bias)[0].sum())
    if "cpu" in str(x.device).lower():
        with pytest.raises(ValueError, match="weight of channel 1 is zero"):
            slope(weight)
    else:
        assert list(np.isnan(backend.numpy(slope(weight)))) == [False, True, False]


def test_a_frozen_batch_norm_needs_no_inverse(backend):
    x, *layer = backend.arrays((X, np.array([1.0, 0, -2]), BIAS, (MEAN, VARIANCE)))

    def loss(x):
        y, _ = ops.batch_norm_leaky_relu(
            x * 1, *layer[:2], slope=0.1, statistics=layer[2]
        )
        return score(backend.xp, y)

    def plain(x):
        return score(backend.xp, plain_batch_norm(backend.xp, x, *layer)[0])

    want = backend.gradients(plain, x)
    assert_close(backend.gradients(loss, x), want, ROUNDING["float64"])


def test_scalars_and_empty_arrays(backend):
    assert backend.numpy(ops.leaky_relu(backend.arrays(-2.0), 0.5)) == -1
    assert ops.leaky_relu(backend.arrays(X[:0])).shape == (0, 3, 7)


def test_bad_arguments_are_refused_before_anything_is_written(backend):
    x, mask, weight = backend.arrays((X, MASK, WEIGHT))
    norm = partial(ops.batch_norm_leaky_relu, x, weight)
    for call, error, message in [
        (lambda: ops.leaky_relu(X), TypeError, "`x` is an object of type numpy"),
        (lambda: ops.leaky_relu(mask), TypeError, "real floating dtype"),
        (lambda: ops.leaky_relu(x, -0.1), ValueError, "`slope` is -0.1"),
        (lambda: ops.scale_where(x, x, 2), TypeError, "`condition`.*must be a bool"),
        (lambda: ops.scale_where(x, mask[:2], 2), ValueError, "does not broadcast"),
        (lambda: ops.scale_where(x, mask[None], 2), ValueError, "does not broadcast"),
        (lambda: ops.scale_where(x, mask, "2"), TypeError, "`factor` is an object"),
        (lambda: norm(weight, slope=0), ValueError, "`slope` is 0.*above zero"),
        (lambda: norm(weight, axis=3), ValueError, "`axis` is 3"),
        (lambda: norm(weight[:2]), ValueError, r"`bias`.*shape \(3,\)"),
        (lambda: norm(weight, statistics=(weight, x)), ValueError, "`variance`"),
        (
            lambda: ops.batch_norm_leaky_relu(x[:1, :, :1], weight, weight),
            ValueError,
            "more than one value per channel",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert (backend.numpy(x) == X).all()
