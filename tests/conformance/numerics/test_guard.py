"""A wrong inverse is repaired, a replay that differs raises, and nothing else does."""

import itertools
from functools import partial

import numpy as np
import optree
import pytest

import revcore as rc
from tests.conformance.models import (
    ALTERNATE,
    branches,
    mlp,
    normal,
    score,
    two_streams,
    weights,
)
from tests.harness import ROUNDING, assert_close, relative_error

TOKENS = (16, 1024, 32)


def stretch(state):
    return 2 * state[0], state[1]


def roll(xp, shift, state):
    return xp.roll(state[0], shift, axis=-1), state[1]


def with_a_wrong_inverse(xp, kind, **options):
    if kind == "Bijection":
        wrong = rc.Bijection(stretch, lambda s: (s[0] / 2.1, s[1]))
    else:
        wrong = rc.Rearrange(partial(roll, xp, 1), partial(roll, xp, 1))

    def loss(w, state):
        f = branches(xp, w)
        steps = [rc.alternate(f[:2]), wrong, rc.alternate(f[2:])]
        return score(xp, rc.forward(steps, state, **options))

    return loss


@pytest.mark.parametrize("kind", ["Bijection", "Rearrange"])
@pytest.mark.parametrize("on_drift", ["raise", "nan"])
def test_a_wrong_inverse_is_repaired(backend, kind, on_drift):
    got, want = (
        backend.gradients(
            with_a_wrong_inverse(backend.xp, kind, memory=memory),
            *ALTERNATE.inputs(backend, "float32"),
        )
        for memory in (rc.Reverse(on_drift=on_drift), rc.Store())
    )
    assert_close(got, want, ROUNDING["float32"])


def test_the_suite_catches_a_wrong_inverse_by_itself(backend):
    got, want = (
        backend.gradients(
            with_a_wrong_inverse(backend.xp, "Bijection", memory=memory),
            *ALTERNATE.inputs(backend),
        )
        for memory in (rc.Reverse(on_drift="ignore"), rc.Store())
    )
    with pytest.raises(AssertionError, match="relative error"):
        assert_close(got, want, ROUNDING["float32"])


def test_on_drift_nan_spoils_what_would_be_wrong_and_no_more(backend):
    xp, draws = backend.xp, itertools.count()

    def loss(memory, w, state):
        f = branches(xp, w)
        f[1] = lambda x: mlp(xp, w[1], x) * (1 + backend.from_host(draws.__next__, x))
        return score(xp, rc.forward(rc.alternate(f), state, memory=memory))

    inputs = ALTERNATE.inputs(backend)
    got, of_state = backend.gradients(
        partial(loss, rc.Reverse(on_drift="nan")), *inputs
    )
    want, _ = backend.gradients(ALTERNATE.plain_loss(xp), *inputs)
    assert all(np.isnan(x).all() for x in optree.tree_leaves((got[:2], of_state)))
    if backend.name == "jax":  # It recomputes the later steps through the faulty one.
        assert all(np.isnan(x).all() for x in optree.tree_leaves(got[2:]))
    else:
        assert_close(got[2:], want[2:], ROUNDING["float64"])


def test_an_inverse_of_the_wrong_shape_raises(backend):
    steps = [rc.Bijection(stretch, lambda s: (s[0][:1], s[1]))]

    def loss(w, state):
        return score(
            backend.xp, rc.forward([ALTERNATE.steps(backend.xp, w), steps], state)
        )

    with pytest.raises(rc.ReconstructionError, match=r"Step 5.*returned shapes"):
        backend.gradients(loss, *ALTERNATE.inputs(backend))


def disturbed(backend, disturbance, dtype="float32", shape=TOKENS, **options):
    """The gradients of six steps, in a loop, whose fourth is disturbed in its replays."""
    xp = backend.xp
    ws = np.stack([w[0][:, : shape[-1]] for w in weights(6, shape[-1])]).reshape(
        3, 2, *[shape[-1]] * 2
    )
    ws, x, disturbance = backend.arrays((ws, normal(1, shape)[0], disturbance), dtype)
    calls = itertools.count()

    def second(w, disturbance, x):
        replaying = backend.from_host(lambda: next(calls) > 2, x)
        return xp.tanh(x @ w) * (1 + replaying * disturbance)

    def loss(ws, x, disturbance):
        steps = rc.Repeat(
            lambda w: rc.alternate(
                [lambda x: xp.tanh(x @ w[0]), partial(second, w[1], disturbance * w[2])]
            ),
            (ws[:, 0], ws[:, 1], xp.asarray([0, 1, 0], dtype=x.dtype)),
        )
        a, b = rc.forward(steps, (x, x), **options)
        return xp.mean(a * b)

    # As constants, the large arrays would take XLA seconds to fold.
    return backend.gradients(loss, ws, x, disturbance, optimised=True)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("exact", "dtype"), [(True, "float32"), (False, "float32"), (True, "bfloat16")]
)
def test_one_token_in_sixteen_thousand_is_noticed(backend, exact, dtype):
    one_token = np.zeros(TOKENS)
    one_token[11, 517] = -2
    # In 16 bits that is less than the noise of kernels, so it must be asked for.
    memory = rc.Reverse(tolerance=3e-4 if dtype == "bfloat16" else None)
    with backend.raises_drift(r"Step 1 \(second\) in pass 1 of the Repeat at step 0"):
        disturbed(backend, one_token, dtype, exact=exact, memory=memory)


@pytest.mark.slow
def test_float32_noise_passes(backend):
    noise = normal(2, TOKENS, scale=1e-6)[0]
    error = relative_error(disturbed(backend, noise), disturbed(backend, 0 * noise))
    assert 0 < error < ROUNDING["float32"]


def test_the_tolerance_can_be_set(backend):
    noise = normal(2, (4, 8), scale=1e-6)[0]
    with backend.raises_drift(r"tolerance 1e-08"):
        disturbed(backend, noise, shape=(4, 8), memory=rc.Reverse(tolerance=1e-8))


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", [(), (7,), (100_003,), (3, 5000), (4000, 3), (2, 3, 4, 5), (2, 300, 4, 4)]
)
@pytest.mark.parametrize("place", [0, -1])
def test_one_element_is_noticed_in_any_shape(backend, shape, place):
    xp, spike = backend.xp, np.zeros(shape)
    spike.flat[place] = 1
    x, spike = backend.arrays((np.ones(shape), spike))
    slip = rc.Bijection(lambda x: xp.exp(x), lambda y: xp.log(y) + spike)
    (got,) = backend.gradients(lambda x: xp.sum(rc.forward([slip] * 2, x)), x)
    np.testing.assert_allclose(got, np.exp(np.e + 1))


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.slow
def test_a_forward_that_overflows_gives_nan_and_no_error(backend, exact):
    (w, state), xp = ALTERNATE.inputs(backend, "float16"), backend.xp

    def loss(w):
        f = branches(xp, w)
        f[2] = lambda x: mlp(xp, w[2], x) * 6e4 * 6e4
        return score(xp, rc.forward(rc.alternate(f), state, exact=exact))

    (got,) = backend.gradients(loss, w)
    assert not any(np.isfinite(x).all() for x in optree.tree_leaves(got))


def test_a_wrong_inverse_beside_an_infinity(backend):
    xp, state = backend.xp, backend.arrays((np.ones(3), np.full(3, -np.inf)))
    wrong = rc.Bijection(lambda s: (xp.sin(s[0]), s[1]), lambda s: s)
    (got,) = backend.gradients(lambda s: xp.sum(rc.forward([wrong] * 2, s)[0]), state)
    np.testing.assert_allclose(got[0], np.cos(np.sin(1)) * np.cos(1))


@pytest.mark.parametrize("factor", [1, 0.5])
def test_an_infinity_hides_no_wrong_inverse_in_its_own_array(backend, factor):
    xp, x = backend.xp, backend.arrays(np.array([1.0, 2.0, -np.inf]))
    step = rc.Bijection(xp.sinh, lambda y: factor * xp.asinh(y))
    (got,) = backend.gradients(lambda x: xp.sum(rc.forward([step] * 2, x)[:2]), x)
    np.testing.assert_allclose(got[:2], np.cosh(np.sinh([1, 2])) * np.cosh([1, 2]))


def test_a_stream_that_is_almost_zero(on_torch):
    xp = on_torch.xp
    w, (a, b) = on_torch.arrays((weights(2), two_streams()), "float32")

    def loss(w, **options):
        steps = rc.alternate(branches(xp, w))
        return score(xp, rc.forward(steps, (1e-9 * a, b), exact=False, **options))

    want = on_torch.gradients(partial(loss, memory=rc.Store()), w)
    assert_close(on_torch.gradients(loss, w), want, 1e-5)


@pytest.mark.parametrize("rolled", [True, False], ids=["Repeat", "list"])
@pytest.mark.parametrize(
    "memory", [rc.Checkpoint(), rc.Checkpoint(2), rc.Reverse(every=1)], ids=str
)
def test_a_recomputation_that_differs_is_noticed(backend, memory, rolled):
    xp, draws = backend.xp, np.random.default_rng(0)
    step = rc.Layer(lambda x: xp.sin(x * (1 + backend.from_host(draws.random, x))))
    steps = rc.Repeat(lambda _: step, length=4) if rolled else [step] * 4
    with backend.raises_drift("its replay differs"):
        backend.gradients(
            lambda x: xp.sum(rc.forward(steps, x, memory=memory)),
            backend.arrays(np.ones(3), "float32"),
        )


def test_an_oscillator_that_is_driven_from_rest_raises_no_alarm(backend):
    xp, drive = backend.xp, np.exp(-(np.linspace(-6, 6, 120) ** 2))

    def loss(stiffness, drive, memory):
        def body(force):
            return rc.alternate([lambda x: force - stiffness * x, lambda v: v / 8])

        rest = xp.zeros_like(stiffness)
        return score(
            xp,
            rc.forward(
                rc.Repeat(body, drive), (rest, rest), exact=False, memory=memory
            ),
        )

    inputs = backend.arrays((np.linspace(0.1, 0.2, 4), drive), "float32")
    got, want = (
        backend.gradients(partial(loss, memory=m), *inputs)
        for m in (rc.Reverse(), rc.Store())
    )
    assert_close(got, want, 1e-4)
