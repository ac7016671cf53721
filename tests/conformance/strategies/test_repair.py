"""A bad inverse costs time, and neither accuracy nor memory."""

from functools import partial

import numpy as np
import pytest

import revcore as rc
from tests.conformance.models import (
    CASES,
    case_name,
    mlp,
    normal,
    score,
    weights,
)
from tests.conformance.numerics.test_drift import (
    CHAINS,
    STATE,
    W,
    error_of,
)
from tests.harness import ROUNDING, assert_close

rolled = pytest.mark.parametrize("rolled", [True, False], ids=["Repeat", "list"])


def layer(xp, w, x):
    return x + mlp(xp, w, x) / 4


def chain(step, length, rolled):
    return rc.Repeat(lambda _: step, length=length) if rolled else [step] * length


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_each_kind_of_step_keeps_its_gradient(backend, case):
    xp, inputs = backend.xp, case.inputs(backend)
    got = backend.gradients(case.loss(xp, memory=rc.Reverse(slots=2)), *inputs)
    assert_close(got, backend.gradients(case.plain_loss(xp), *inputs), 1e-11)


@rolled
@pytest.mark.parametrize(
    "wrong", [lambda y: y, lambda y: y * np.nan], ids=["off", "NaN"]
)
@pytest.mark.parametrize("slots", [1, None])
def test_a_wrong_inverse_is_repaired(backend, rolled, wrong, slots):
    xp, inputs = backend.xp, backend.arrays((weights(1)[0], *normal(1, (3, 6))))

    def loss(w, x):
        steps = chain(rc.Bijection(partial(layer, xp, w), wrong), 4, rolled)
        return score(xp, rc.forward(steps, x, memory=rc.Reverse(slots=slots)))

    def plain(w, x):
        for _ in range(4):
            x = layer(xp, w, x)
        return score(xp, x)

    want = backend.gradients(plain, *inputs)
    assert_close(backend.gradients(loss, *inputs), want, ROUNDING["float64"])


def reciprocal(x):
    return 1 / x


def evaluations(backend, inverse, length, memory):
    """Of the step and its inverse together."""
    log, x = [], backend.arrays(np.arange(1.0, 4.0), "float32")
    undo = backend.spy(inverse, log)
    steps = chain(rc.Bijection(backend.spy(reciprocal, log), undo), length, rolled=True)
    backend.gradients(
        lambda x: score(backend.xp, rc.forward(steps, x, memory=memory)), x
    )
    return len(log)


@pytest.mark.parametrize(("length", "slots"), [(12, 1), (40, 3), (300, 10)])
def test_an_inverse_that_never_holds_costs_under_twice_checkpointing(
    backend, length, slots
):
    repaired, recomputed = (
        evaluations(backend, lambda y: 3 * y, length, memory)
        for memory in (rc.Reverse(slots=slots), rc.Checkpoint(slots))
    )
    assert 2 * length < repaired <= 2 * recomputed


def test_an_inverse_that_holds_costs_nothing_more(backend):
    repaired, plain = (
        evaluations(backend, reciprocal, 40, memory)
        for memory in (rc.Reverse(), rc.Reverse(on_drift="ignore"))
    )
    assert 80 <= repaired <= plain


@pytest.mark.slow
def test_the_time_of_a_run_that_drifts_is_far_from_quadratic(backend):
    short, long = (
        evaluations(backend, lambda y: 3 * y, length, rc.Reverse())
        for length in (30, 300)
    )
    assert long < 10**1.5 * short


@pytest.mark.slow
def test_it_takes_so_many_more_states_at_any_depth(backend):
    w, state = backend.arrays((W, tuple(normal(1, (32768, 2), (32768, 2)))), "float32")

    def peak(length, slots):
        loss = CHAINS[0].loss(backend.xp, 0.5, rc.Reverse(slots=slots), length=length)
        return backend.peak(loss, w, state) / (2 * 32768 * 2 * 4)

    if backend.name == "torch":
        peak(1, 1)  # The guard makes its probes once.
    assert (deep := peak(200, 4)) < peak(40, 4) + 0.5
    assert peak(200, 8) < deep + 4.5


@rolled
def test_check_counts_the_repairs(backend, rolled):
    x, memory = backend.arrays(np.arange(1.0, 4.0), "float32"), rc.Reverse(slots=2)
    good, bad = (
        rc.check(chain(rc.Bijection(reciprocal, undo), 4, rolled), x, memory=memory)
        for undo in (reciprocal, lambda y: y)
    )
    assert (good.ok, good.repairs, bad.ok) == (True, 0, True)
    assert bad.repairs >= 3
    assert f"Repaired by recomputing: {bad.repairs} steps" in repr(bad)


@rolled
def test_a_recomputation_that_differs_is_an_error(backend, rolled):
    draws, x = np.random.default_rng(0), backend.arrays(np.ones(3), "float32")
    step = rc.Bijection(
        lambda x: x * x * (1 + backend.from_host(draws.random, x)), lambda y: y
    )
    steps, memory = chain(step, 3, rolled), rc.Reverse(slots=2)
    with backend.raises_drift("its replay differs"):
        backend.gradients(
            lambda x: score(backend.xp, rc.forward(steps, x, memory=memory)), x
        )


@pytest.mark.slow
def test_a_budget_picks_no_plan_that_drifts(backend):
    xp, own = backend.xp, CHAINS[0]
    state = tuple(np.tile(x, (1024, 1)) for x in STATE)
    w, state = backend.arrays((W, state), "float32")
    got, want = (
        backend.gradients(own.loss(xp, 0.5, memory, length=60), w, state)
        for memory in (rc.Budget(16 * 2 * 3072 * 2 * 4), rc.Store())
    )
    assert error_of(got, want) < 1e-4


@pytest.mark.parametrize(
    "options",
    [{"slots": 0}, {"slots": 2, "every": 2}, {"slots": 2, "on_drift": "ignore"}],
)
def test_slots_that_cannot_serve_are_refused(options):
    with pytest.raises(ValueError, match="`slots`"):
        rc.Reverse(**options)
