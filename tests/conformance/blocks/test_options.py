"""The blocks' initialisers, their options, and what they refuse."""

import numpy as np
import pytest

import revcore as rc
from revcore import blocks
from tests.conformance.blocks.models import ORDER, TOLERANCE, plain_squeeze, values
from tests.conformance.models import normal
from tests.harness import assert_close

(X,) = normal(0, (5, 4, 6))
PAIR = X, X


def test_actnorm_init_whitens_each_channel(backend):
    def whitened(x):
        return rc.forward(blocks.actnorm(*blocks.actnorm_init(x, axis=1), axis=1), x)

    x = X * np.array([[0.5], [1], [9], [0]]) + np.arange(4)[:, None]
    y = values(backend, whitened, backend.arrays(x))
    np.testing.assert_allclose(y.mean((0, 2)), 0, atol=1e-9)
    np.testing.assert_allclose(
        y.var((0, 2)), [1, 1, 1, 0], atol=1e-5
    )  # Epsilon is 1e-6.


def test_lu_init_gives_the_factors_of_a_matrix(backend):
    (matrix,) = normal(4, (6, 6))

    def apply(matrix, x):
        factors, order, sign = blocks.lu_init(matrix)
        return tuple(rc.run(blocks.lu_linear(factors, order, sign), x)[:2]), order, sign

    got, order, sign = values(backend, apply, *backend.arrays((matrix, X)))
    want = X @ matrix.T, np.full(5, 4 * np.linalg.slogdet(matrix)[1])
    assert_close(got, want, TOLERANCE["float64"])
    assert (order[order] != np.arange(6)).any(), "the case must tell P from its inverse"
    assert set(sign) == {1, -1}


def test_zero_weights_are_the_identity_in_the_streams_dtype(backend):
    steps = [
        blocks.actnorm([0.0] * 6, np.zeros(6)),
        blocks.lu_linear(np.zeros((6, 6))),
        blocks.split(),
        blocks.affine_coupling(lambda x: (0 * x, 0 * x), update=0),
        blocks.join(),
    ]
    got = values(backend, lambda x: rc.forward(steps, x), backend.arrays(X, "float16"))
    assert_close(got, X.astype("float16"), 0)


def test_the_bound_holds_for_any_log_scale(backend):
    def branch(x):
        return (1e30 * x, 0 * x), backend.xp.sum(x)

    steps = blocks.affine_coupling(branch, update=0, reads=[2], bound=1.5, has_aux=True)
    state = backend.arrays((np.ones_like(X), -X, X))
    state, _, aux = values(backend, lambda s: tuple(rc.run(steps, s)), state)
    assert_close(
        (state[0], *aux), (np.exp(1.5 * np.sign(X)), X.sum()), TOLERANCE["float64"]
    )


def test_squeeze_takes_one_stream_or_all(backend):
    steps = [blocks.squeeze(1), blocks.unsqueeze(1, stream=1)]
    got = values(backend, lambda s: rc.forward(steps, s), backend.arrays((X, -X)))
    assert_close(got, (plain_squeeze(np, X, (2,), -1), -X), 0)


def test_each_pass_of_a_repeat_may_have_its_own_permutation(backend):
    orders = np.array([ORDER, [1, 2, 3, 0]])

    def both_ways(orders, x):
        steps = rc.Repeat(lambda order: blocks.permute(order, axis=1), orders)
        return rc.forward(steps, (x, -x)), rc.inverse(steps, x)

    there, back = values(backend, both_ways, *backend.arrays((orders, X)))
    moved = X[:, orders[0]][:, orders[1]]
    assert_close((there, back[:, orders[0]][:, orders[1]]), ((moved, -moved), X), 0)


@pytest.mark.parametrize("length", [0, 1, 2])
def test_short_leapfrogs(backend, length):
    q, p = X, -X
    for _ in range(length):
        p = p - 0.05 * q
        q = q + 0.1 * p / 2
        p = p - 0.05 * q
    steps = blocks.leapfrog(lambda q: -q, 0.1, mass=2, length=length)
    got = values(backend, lambda s: rc.forward(steps, s), backend.arrays((X, -X)))
    assert_close(got, (q, p), TOLERANCE["float64"])


def test_leapfrog_retraces_a_chaotic_trajectory_bit_for_bit(backend):
    """The standard map, which loses a digit every two steps."""
    xp, seen = backend.xp, []
    force = backend.spy(lambda q: 6 * xp.sin(q), seen)

    def loss(state):
        return xp.sum(rc.forward(blocks.leapfrog(force, 1.0, length=40), state)[0])

    backend.gradients(loss, backend.arrays((X[0], X[1]), "float32"))
    assert len(seen) >= 2 * 41 - 1  # Torch has no need to replay a last kick.
    np.testing.assert_array_equal(seen[:40:-1], seen[: len(seen) - 41])


@pytest.mark.parametrize(
    ("build", "error", "match"),
    [
        (lambda: blocks.split(0), ValueError, "whole numbers from 1"),
        (lambda: blocks.join([]), ValueError, "`parts` is empty"),
        (lambda: blocks.split(axis=(1, 2)), TypeError, "one integer"),
        (lambda: blocks.split(stream=-1), ValueError, "`stream` takes whole"),
        (lambda: blocks.permute([0, 0, 1]), ValueError, "each integer from 0"),
        (lambda: blocks.permute([0.0, 1.0]), ValueError, "each integer from 0"),
        (lambda: blocks.permute(None), ValueError, "each integer from 0"),
        (lambda: blocks.squeeze(2, factor=[2]), ValueError, "1 entries for 2"),
        (lambda: blocks.lu_linear(X, order=[1, 2]), ValueError, "each integer"),
        (lambda: blocks.lu_linear(X, sign=[1, 0]), ValueError, "1 and -1"),
        (lambda: blocks.lu_init(np.eye(2)), TypeError, "torch.as_tensor"),
        (
            lambda: blocks.affine_coupling(abs, update=0, bound=0),
            ValueError,
            "positive",
        ),
        (lambda: blocks.momentum([abs], gamma=0), ValueError, "between 0 and 1"),
        (lambda: blocks.momentum(abs), TypeError, "list of branches"),
        (lambda: blocks.grouped([abs]), ValueError, "at least two"),
        (lambda: blocks.grouped([1, abs]), TypeError, "must be callable"),
        (lambda: blocks.leapfrog(abs, 0.1, mass=0), ValueError, "positive"),
        (lambda: blocks.leapfrog(abs, 0.1, length=1e5), TypeError, "whole numbers"),
        (lambda: blocks.residual(abs, tolerance=0), ValueError, "relative error"),
        (lambda: blocks.residual(abs, on_failure="ignore"), ValueError, "'nan'"),
        (lambda: blocks.residual(abs, log_det="dense"), TypeError, "must be callable"),
    ],
)
def test_bad_arguments_are_refused_at_once(build, error, match):
    with pytest.raises(error, match=match):
        build()


@pytest.mark.parametrize(
    ("steps", "state", "match"),
    [
        (blocks.split(4), X, "add up to 6"),
        (blocks.split([1, 2]), X, "add up to 6"),
        (blocks.split(), PAIR, "Choose a stream"),
        (blocks.split(stream=2), PAIR, "`stream` is 2"),
        (blocks.split(stream=0), X, "`stream` is 0"),
        (blocks.split(axis=3), X, "`axis` is 3"),
        (blocks.join(), X, "takes streams 0 to 1"),
        (blocks.join(), (X, X, X), "join only some"),
        (blocks.join(), (X, X[..., :2]), "each stream's size"),
        (blocks.permute(ORDER), X, r"`order` has shape \(4,\).*needs \(6,\)"),
        (blocks.squeeze(), X, "axis 0 .* not a multiple of 2"),
        (blocks.squeeze(axis=1), X, "no 2 spatial axes"),
        (blocks.unsqueeze(), X, "not a multiple of 4"),
        (blocks.actnorm(X[0, :, 0], X[0, 0]), X, "`log_scale` has shape"),
        (blocks.actnorm(X[0, 0], "0"), X, "`shift` is an object of type str"),
        (blocks.lu_linear(X[0]), X, r"needs \(6, 6\)"),
        (blocks.affine_coupling(abs, update=0), PAIR, r"Return `\(log_scale, shift\)`"),
        (blocks.momentum([lambda x: x[0]]), PAIR, "Return one array of that shape"),
        (blocks.grouped([abs] * 3), (X, X, X[:1]), "equal parts"),
        (blocks.leapfrog(lambda q: (q, q), 0.1), PAIR, "`force` returned a tuple"),
        (blocks.residual(lambda x: x[0]), X, "Return one array of that shape"),
        (blocks.residual(abs, log_det=True), X[0, 0], "Give it a batch axis"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(backend, steps, state, match):
    with pytest.raises((TypeError, ValueError), match=match):
        values(
            backend, lambda s: tuple(rc.run(steps, s)), backend.arrays(state, "float32")
        )


@pytest.mark.parametrize(
    ("build", "array", "match"),
    [
        (blocks.permute, [0, 2], "each integer from 0"),
        (blocks.lu_init, np.ones((2, 2)), "singular"),
        (blocks.lu_init, np.ones((2, 3)), "square"),
        (blocks.actnorm_init, np.ones((1, 3)), "whole batch"),
    ],
)
def test_bad_arrays_are_refused_at_once(backend, build, array, match):
    with pytest.raises(ValueError, match=match):
        build(backend.arrays(np.array(array), "float32"))


def test_weights_of_the_other_framework_are_refused(on_torch, on_jax):
    with pytest.raises(TypeError, match=r"`factors` is a jax array.*belongs to torch"):
        rc.forward(blocks.lu_linear(on_jax.arrays(np.eye(6))), on_torch.arrays(X))
