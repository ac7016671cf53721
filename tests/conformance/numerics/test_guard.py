"""A backward that would be wrong raises, and one that is right does not."""

from functools import partial

import numpy as np
import optree
import pytest

import revcore as rc
from tests.conformance.models import ALTERNATE, branches, mlp, normal, score, weights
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
def test_a_wrong_inverse_raises_and_names_its_step(backend, kind):
    with backend.raises_drift(
        r"Step 2 \((stretch|roll)\).*relative error of \d.*inverse"
    ):
        backend.gradients(
            with_a_wrong_inverse(backend.xp, kind),
            *ALTERNATE.inputs(backend, "float32"),
        )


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
    (got, of_state), (want, _) = (
        backend.gradients(
            with_a_wrong_inverse(backend.xp, "Bijection", memory=memory),
            *ALTERNATE.inputs(backend),
        )
        for memory in (rc.Reverse(on_drift="nan"), rc.Store())
    )
    assert all(np.isnan(x).all() for x in optree.tree_leaves((got[:2], of_state)))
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
    """The gradients of six steps, in a loop, whose fourth is disturbed in its replay."""
    xp = backend.xp
    ws = np.stack([w[0][:, : shape[-1]] for w in weights(6, shape[-1])]).reshape(
        3, 2, *[shape[-1]] * 2
    )
    ws, x, disturbance = backend.arrays((ws, normal(1, shape)[0], disturbance), dtype)
    calls = iter(range(100))

    def second(w, disturbance, x):
        replaying = backend.from_host(lambda: next(calls) == 4, x)
        return xp.tanh(x @ w) * (1 + replaying * disturbance)

    def loss(ws, x, disturbance):
        steps = rc.Repeat(
            lambda w: rc.alternate(
                [lambda x: xp.tanh(x @ w[0]), partial(second, w[1], disturbance)]
            ),
            ws,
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
    with backend.raises_drift(r"Step 1 \(second\) in pass 1 of the Repeat at step 0"):
        disturbed(backend, one_token, dtype, exact=exact)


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
    with backend.raises_drift("Step 0"):
        backend.gradients(lambda x: xp.sum(rc.forward(slip, x)), x)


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
