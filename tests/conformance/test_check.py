"""`check` tells right from wrong, and measures memory."""

import itertools

import pytest

import revcore as rc
from tests.conformance.models import ALTERNATE, branches, normal, score, weights


@pytest.mark.slow
def test_right_steps_pass(backend):
    w, state = ALTERNATE.inputs(backend, "float32")
    report = rc.check(ALTERNATE.steps(backend.xp, w), state)
    assert report.ok
    assert [step.step for step in report.steps] == [f"Step {i} (mlp)" for i in range(5)]
    assert report.gradient_error < 1e-5
    assert all(word in str(report) for word in ("Step 4 (mlp)", "Store()", "KiB"))
    assert "WRONG" not in str(report)


@pytest.mark.slow
def test_a_replay_that_differs_is_shown_with_its_size(backend):
    w, state = ALTERNATE.inputs(backend, "float32")
    f, calls = branches(backend.xp, w), itertools.count()
    f[2] = lambda x, own=f[2]: own(x) * backend.from_host(lambda: 1.1 ** next(calls), x)
    report = rc.check(rc.alternate(f), state)
    assert not report.ok
    assert [step.error > step.tolerance for step in report.steps[2:]] == [
        True,
        False,
        False,
    ]
    assert 0.02 < report.steps[2].error < 1
    assert report.gradient_error > 1e-3
    assert "WRONG" in str(report).splitlines()[3]


@pytest.mark.slow
def test_the_peaks_are_those_of_the_suites_own_meter(backend):
    xp = backend.xp
    w, state = backend.arrays(
        (weights(6, 32), tuple(normal(0, *[(2048, 32)] * 2))), "float32"
    )
    report = rc.check(ALTERNATE.steps(xp, w), state)

    def peak(memory):
        return backend.peak(
            lambda w, s: score(
                xp, rc.forward(ALTERNATE.steps(xp, w), s, memory=memory)
            ),
            w,
            state,
        )

    # The two losses differ by a few arrays of a stream's size.
    assert report.peak == pytest.approx(peak(rc.Reverse()), rel=0.25)
    assert report.stored_peak == pytest.approx(peak(rc.Store()), rel=0.25)


def test_only_exact_sums_are_compared_with_the_plain_loop(backend):
    x = backend.arrays(1.5, "float32")
    halving = rc.Bijection(lambda x: x / 2, lambda y: y * 2)
    assert rc.check([halving] * 2, x).plain_error is None
    assert rc.check(rc.alternate([backend.xp.sin] * 2), (x, x)).plain_error < 1e-6


def test_a_plain_function_is_told_what_to_pass(backend):
    with pytest.raises(TypeError, match=r"not a step.*rc\.jax\.wrap.*rc\.scan"):
        rc.check(lambda x: x, backend.arrays(1.0))
