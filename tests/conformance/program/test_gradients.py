"""Values and gradients are those of the plain loop."""

import numpy as np
import optree
import pytest

import revcore as rc
from tests.conformance.models import ALTERNATE, CASES, case_name, score
from tests.harness import ROUNDING, assert_close, finite_difference

cases = pytest.mark.parametrize("case", CASES, ids=case_name)
invertible = pytest.mark.parametrize(
    "case", [c for c in CASES if c.invertible], ids=case_name
)

OPTIONS = [
    {},
    {"exact": False},
    {"memory": rc.Store()},
    {"memory": rc.Reverse(every=5)},
    {"memory": rc.Checkpoint()},
    {"memory": rc.Checkpoint(3)},
]


@pytest.mark.slow
@cases
@pytest.mark.parametrize("options", OPTIONS)
def test_gradients_match_the_plain_loop(backend, case, options):
    inputs, xp = case.inputs(backend), backend.xp
    want = backend.gradients(case.plain_loss(xp), *inputs)
    got = backend.gradients(case.loss(xp, **options), *inputs)
    assert_close(got, want, ROUNDING["float64"])


@pytest.mark.slow
@cases
def test_float32_matches_the_plain_loop(backend, case):
    inputs, xp = case.inputs(backend, "float32"), backend.xp
    got = backend.gradients(case.loss(xp), *inputs)
    assert_close(
        got, backend.gradients(case.plain_loss(xp), *inputs), ROUNDING["float32"]
    )


@pytest.mark.slow
@cases
def test_values_match_the_plain_loop(backend, case):
    w, state = case.inputs(backend)
    got = rc.forward(case.steps(backend.xp, w), state)
    want = case.plain(backend.xp, w, state)
    assert_close(backend.numpy(got), backend.numpy(want), ROUNDING["float64"])


@pytest.mark.slow
@cases
def test_gradients_match_finite_differences(backend, case):
    args, rng = (case.weights, case.state), np.random.default_rng(5)
    direction = optree.tree_map(lambda x: rng.normal(size=x.shape), args)
    gradients = backend.gradients(case.loss(backend.xp), *backend.arrays(args))
    slope = sum(optree.tree_leaves(optree.tree_map(np.vdot, gradients, direction)))
    # The plain loop in NumPy. A central difference of step 1e-6 is good to about 1e-8.
    assert slope == pytest.approx(
        finite_difference(case.plain_loss(np), args, direction), rel=1e-6
    )


@pytest.mark.slow
@cases
@pytest.mark.parametrize("dtype", ROUNDING)
def test_torch_and_jax_agree(on_torch, on_jax, case, dtype):
    first, second = (
        backend.gradients(case.loss(backend.xp), *case.inputs(backend, dtype))
        for backend in (on_torch, on_jax)
    )
    assert_close(first, second, ROUNDING[dtype])


@invertible
@pytest.mark.slow
def test_inverse_undoes_the_plain_loop(backend, case):
    w, state = case.inputs(backend)
    back = rc.inverse(case.steps(backend.xp, w), case.plain(backend.xp, w, state))
    assert_close(backend.numpy(back), case.state, ROUNDING["float64"])


@pytest.mark.slow
@invertible
def test_gradients_through_the_inverse_cancel_those_of_the_plain_loop(backend, case):
    xp = backend.xp

    def round_trip(w, state):
        return score(xp, rc.inverse(case.steps(xp, w), case.plain(xp, w, state)))

    w, state = case.inputs(backend)
    of_w, of_state = backend.gradients(round_trip, w, state)
    (want,) = backend.gradients(lambda state: score(xp, state), state)
    # Two passes each way, and terms of size 10 that cancel.
    assert_close(of_state, want, 1e-10)
    assert max(np.abs(x).max() for x in optree.tree_leaves(of_w)) < 1e-9


def test_an_input_that_needs_no_gradient_still_trains_the_weights(backend):
    (w, state), xp = ALTERNATE.inputs(backend), backend.xp
    got = backend.gradients(lambda w: ALTERNATE.loss(xp)(w, state), w)
    want = backend.gradients(lambda w: ALTERNATE.plain_loss(xp)(w, state), w)
    assert_close(got, want, ROUNDING["float64"])


def test_one_array_may_be_both_streams(backend):
    (w, (x, _)), xp = ALTERNATE.inputs(backend), backend.xp
    got = backend.gradients(lambda w, x: ALTERNATE.loss(xp)(w, (x, x)), w, x)
    want = backend.gradients(lambda w, x: ALTERNATE.plain_loss(xp)(w, (x, x)), w, x)
    assert_close(got, want, ROUNDING["float64"])


def test_store_without_the_grid_is_the_plain_loop_bit_for_bit(backend):
    (w, state), xp = ALTERNATE.inputs(backend, "float32"), backend.xp
    got = backend.gradients(
        ALTERNATE.loss(xp, memory=rc.Store(), exact=False), w, state
    )
    assert_close(got, backend.gradients(ALTERNATE.plain_loss(xp), w, state), 0)


@pytest.mark.parametrize("steps", [[], [[], []], rc.Repeat(lambda _: 1 / 0, length=0)])
def test_no_steps_are_the_identity(backend, steps):
    _, state = ALTERNATE.inputs(backend)
    assert_close(backend.numpy(rc.forward(steps, state)), ALTERNATE.state, 0)


@pytest.mark.parametrize("exact", [True, False])
def test_a_wider_value_promotes_its_stream(backend, exact):
    xp = backend.xp
    state, gain = (
        backend.arrays(ALTERNATE.state, "float16"),
        backend.arrays([0.5], "float32")[0],
    )

    def widen(gain, x):
        return xp.astype(x, xp.float32) * gain

    def loss(gain, state):
        steps = rc.alternate([lambda x: widen(gain, x)] * 2)
        out = rc.forward(steps, state, exact=exact)
        assert [x.dtype for x in out] == [xp.float32] * 2
        return score(xp, out)

    def plain(gain, state):
        a = state[0] + widen(gain, state[1])
        return score(xp, (a, state[1] + widen(gain, a)))

    # The streams' gradients are float16.
    assert_close(
        backend.gradients(loss, gain, state),
        backend.gradients(plain, gain, state),
        2e-3,
    )
