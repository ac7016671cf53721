"""The residual block's fixed-point inverse: right, frugal, or loud."""

from functools import partial

import numpy as np
import pytest
from array_api_compat import array_namespace

import revcore as rc
from revcore import blocks
from tests.conformance.blocks.models import TOLERANCE, bend, exact_gradients, values
from tests.conformance.models import normal, score
from tests.harness import assert_close, relative_error

(W,), (X,) = normal(0, (3, 3), scale=0.2), normal(1, (4, 3))


def scaling(gain, **options):
    return blocks.residual(lambda x: gain * x, **options)


def undone(backend, steps, y=X, dtype="float32"):
    return values(backend, partial(rc.inverse, steps), backend.arrays(y, dtype))


@pytest.mark.parametrize(
    ("gain", "options", "match"),
    [
        (3.0, {}, "did not converge: it overflowed"),
        (1.0, {}, "did not converge: after 1000 iterations"),
        (0.9, {"max_iterations": 5}, r"after 5 iterations.*\(tolerance 6e-06\)"),
    ],
    ids=["diverges", "cycles", "too slow"],
)
def test_an_inverse_that_does_not_converge_raises(backend, gain, options, match):
    with backend.raises_drift(match):
        undone(backend, scaling(gain, **options))


def test_a_backward_that_does_not_converge_is_repaired(backend):
    xp, (gain, x) = backend.xp, backend.arrays((3.0, X), "float32")
    got, want = (
        backend.gradients(lambda gain, run=run: score(xp, run(gain)), gain)
        for run in (
            lambda g: rc.forward([scaling(g)] * 3, x),
            lambda g: (1 + g) ** 3 * x,
        )
    )
    assert_close(got, want, 1e-5)


def test_a_derivative_that_does_not_converge_raises(backend):
    """Zero is a fixed point at once, but not an attracting one."""
    xp, zeros = backend.xp, backend.arrays(0 * X, "float32")
    with backend.raises_drift("did not converge"):
        backend.gradients(lambda y: score(xp, rc.inverse(scaling(3.0), y)), zeros)


def test_the_derivative_converges_even_if_the_value_is_there_at_once(backend):
    xp, zeros = backend.xp, backend.arrays(0 * X)
    (got,) = backend.gradients(lambda y: xp.sum(rc.inverse(scaling(0.5), y)), zeros)
    assert_close(got, np.full_like(X, 1 / 1.5), TOLERANCE["float64"])


def test_failure_can_be_nan_instead(backend):
    assert np.isnan(undone(backend, scaling(1.0, on_failure="nan"))).all()


def test_an_input_that_is_not_finite_propagates_quietly(backend):
    assert np.isnan(
        undone(backend, scaling(0.5), np.where(X.max() == X, np.inf, X))
    ).all()


def test_the_tolerance_sets_the_error(backend):
    error = relative_error(undone(backend, scaling(0.5, tolerance=1e-2)), X / 1.5)
    assert 1e-3 < error < 1e-2


def test_small_moves_are_not_taken_for_a_small_error(backend):
    got = undone(backend, scaling(-0.95, tolerance=1e-2))
    assert relative_error(got, X / 0.05) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    "mix",
    [lambda xp, x: x - xp.mean(x, axis=0), lambda xp, x: xp.cumulative_sum(x, axis=0)],
    ids=["batch norm", "causal"],
)
def test_a_dense_log_det_refuses_a_branch_that_mixes_examples(backend, mix):
    def log_det(**options):
        steps = blocks.residual(
            lambda x: 0.3 * mix(backend.xp, x), log_det=True, **options
        )
        return values(
            backend, lambda x: rc.run(steps, x).log_det, backend.arrays(X[:2])
        )

    with pytest.raises(Exception, match="mixes them"):  # JAX wraps it under `jit`.
        log_det()
    assert np.isnan(log_det(on_failure="nan")).all()


def test_the_default_tolerance_suits_half_precision(backend):
    steps = blocks.residual(partial(bend, backend.arrays(W, "bfloat16")))
    got = undone(backend, steps, X + bend(W, X), "bfloat16")
    assert relative_error(got, X) < 2e-2  # A few units of 2^-8.


def test_an_empty_batch(backend):
    assert undone(backend, scaling(0.5), X[:0]).shape == (0, 3)


def test_a_stream_of_a_tuple_with_an_estimated_log_det(backend):
    def log_det(x):
        return array_namespace(x).full_like(x, np.log(1.5))

    steps = scaling(0.5, log_det=log_det, stream=1)
    state = backend.arrays((X[:, :1], X))
    got = values(backend, lambda s: tuple(rc.run(steps, s, inverse=True)), state)
    want = (X[:, :1], X / 1.5), np.full(4, -3 * np.log(1.5)), ()
    assert_close(got, want, TOLERANCE["float64"])


def test_there_is_no_log_det_unless_asked(backend):
    assert rc.run(scaling(0.5), backend.arrays(X)).log_det is None


def test_gradients_through_the_inverse_of_a_stack(backend):
    ws = np.stack([W, -W.T, W @ W])

    def loss(ws, y):
        steps = rc.Repeat(lambda w: blocks.residual(partial(bend, w)), ws)
        return score(backend.xp, rc.inverse(steps, y))

    def plain(ws, x):
        for w in ws[::-1]:
            y = x
            for _ in range(60):
                x = y - bend(w, x)
        return score(np, x)

    got = backend.gradients(loss, *backend.arrays((ws, X)))
    assert_close(got, exact_gradients(plain, ws, X), TOLERANCE["float64"])


def test_memory_does_not_grow_with_the_iterations(backend):
    """Even under `Store()`: one tolerance takes many times as many as the other."""
    xp, (gain, y) = backend.xp, backend.arrays((-0.9, *normal(0, (4096, 1))), "float32")

    def peak(tolerance):
        def loss(gain, y):
            steps = scaling(gain, tolerance=tolerance)
            return score(xp, rc.inverse(steps, y, memory=rc.Store()))

        return backend.peak(loss, gain, y)

    assert peak(1e-6) - peak(0.25) < 4096


def worst_example(got, want):
    return max(map(relative_error, got, want))


# The large example saturates the branch, and so is solved long before the small ones.
UNEVEN = X * np.array([[1e6], [1.0], [1e-6], [1e-20]])


@pytest.mark.parametrize("shape", [(4, 3), (4, 1, 3), (12,)], ids=str)
@pytest.mark.parametrize(("tolerance", "error"), [(None, 3e-6), (1e-3, 2e-3)])
def test_each_example_is_inverted_to_its_own_scale(backend, shape, tolerance, error):
    x = UNEVEN.reshape(shape)
    steps = blocks.residual(lambda x: 0.8 * backend.xp.tanh(x), tolerance=tolerance)
    assert worst_example(undone(backend, steps, x + 0.8 * np.tanh(x)), x) < error


def test_each_example_of_a_gradient_is_solved_to_its_own_scale(backend):
    xp, x = backend.xp, np.abs(UNEVEN) + np.array([[20.0], [0], [0], [0]])
    y, weights = backend.arrays((x + 0.8 * np.tanh(x), UNEVEN), "float32")
    steps = blocks.residual(lambda x: 0.8 * xp.tanh(x))
    (got,) = backend.gradients(lambda y: xp.sum(weights * rc.inverse(steps, y)), y)
    assert worst_example(got, UNEVEN / (1.8 - 0.8 * np.tanh(x) ** 2)) < 3e-6


def test_the_tolerance_is_of_the_example_and_not_of_the_bias(backend):
    steps = blocks.residual(lambda x: 0.5 * x + 1e4, tolerance=1e-3)
    assert worst_example(undone(backend, steps, 1.5 * X + 1e4, "float64"), X) < 1e-3


@pytest.mark.parametrize(
    "branch",
    [
        lambda xp, x: 0.5 * x,
        lambda xp, x: 0.5 * xp.tanh(x) + 100,
        lambda xp, x: 0.7 * ((x + 1) - 1),
        lambda xp, x: 0.6 * (x - xp.mean(x, axis=0)),
        lambda xp, x: 0.6 * xp.roll(x, 1, axis=0),
    ],
    ids=["zero", "bias", "inner bias", "centred", "shifted"],
)
def test_an_example_that_is_zero_or_lost_in_rounding_ends_early(backend, branch):
    x, calls = X * np.array([[1.0], [0.0], [1e-7], [1e-20]]), []
    y = x + branch(np, x)
    steps = blocks.residual(backend.spy(partial(branch, backend.xp), calls))
    assert np.abs(undone(backend, steps, y) - x).max() < 1e-6 * np.abs(y).max()
    assert len(calls) < 150


def test_a_small_example_that_is_slow_or_diverges_is_no_failure(backend):
    x = np.array([[1e12], [1e-3]])
    for gain, limit in (0.9, 5), (3.0, 1000):
        gains = np.array([[0.0], [gain]])
        steps = scaling(backend.arrays(gains, "float32"), max_iterations=limit)
        assert np.abs(undone(backend, steps, x + gains * x) - x)[1] < 0.2


def test_a_stream_with_no_axis(backend):
    assert undone(backend, scaling(0.5), np.array(3.0)) == pytest.approx(2, rel=1e-6)
