"""Offloading a strategy's kept states changes no gradient."""

from functools import partial

import numpy as np
import pytest

import revcore as rc
from tests.conformance.models import CASES, case_name
from tests.harness import ROUNDING, assert_close


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy",
    [partial(rc.Reverse, every=2), partial(rc.Checkpoint, 3)],
    ids=["R", "C"],
)
@pytest.mark.parametrize(
    "case", [c for c in CASES if c.name in ("layers", "repeat")], ids=case_name
)
def test_gradients_match_the_plain_loop(backend, case, strategy):
    inputs, xp = case.inputs(backend), backend.xp
    got = backend.gradients(case.loss(xp, memory=strategy(offload="host")), *inputs)
    want = backend.gradients(case.plain_loss(xp), *inputs)
    assert_close(got, want, ROUNDING["float64"])


def test_second_derivatives_pass_through_the_host(backend):
    xp, x = backend.xp, backend.arrays(np.array([0.3, 0.7]))

    def curvature(fn):
        slope = backend.grad(lambda x: xp.sum(fn(x)))
        return backend.gradients(lambda x: xp.sum(slope(x) ** 2), x)

    steps, memory = [rc.Layer(xp.sin)] * 2, rc.Reverse(offload="host")
    got = curvature(partial(rc.forward, steps, memory=memory))
    assert_close(got, curvature(lambda x: xp.sin(xp.sin(x))), ROUNDING["float64"])


@pytest.mark.parametrize(
    "strategy", [rc.Reverse, rc.Checkpoint, partial(rc.Budget, 99)]
)
def test_a_bad_option_is_refused_at_once(strategy):
    with pytest.raises(ValueError, match="neither 'host' nor an existing folder"):
        strategy(offload="cpu")
