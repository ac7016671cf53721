"""Depth costs two evaluations of each branch, and no stack."""

from functools import partial

import numpy as np
import pytest

import revcore as rc
from tests.conformance.models import ALTERNATE, branches, score
from tests.harness import assert_close


@pytest.mark.slow
@pytest.mark.parametrize("exact", [True, False])
def test_each_branch_is_evaluated_twice(backend, exact):
    (w, state), xp = ALTERNATE.inputs(backend), backend.xp
    logs = [[] for _ in w]

    def loss(w):
        f = list(map(backend.spy, branches(xp, w), logs))
        layer = rc.Layer(lambda state: (f[2](state[0]), state[1]))
        steps = [rc.alternate(f[:2]), layer, rc.alternate(f[3:])]
        return score(xp, rc.forward(steps, state, exact=exact))

    backend.gradients(loss, w)
    assert list(map(len, logs)) == [2] * len(w)


@pytest.mark.slow
def test_depth_10000(backend):
    """A rotation in 10,000 shears, whose derivative is a matrix power."""
    h, state = backend.arrays((1e-3, (np.array([1.0]), np.array([0.5]))))

    def loss(state):
        shears = rc.alternate([lambda p: h * p, lambda q: -h * q])
        return rc.forward(rc.Repeat(lambda _: shears, length=5000), state)[0][0]

    one_pass = np.array([[1, 0], [-1e-3, 1]]) @ np.array([[1, 1e-3], [0, 1]])
    want = np.linalg.matrix_power(one_pass, 5000)[0]
    # Ten thousand roundings, here and in the reference.
    assert_close(np.concatenate(backend.gradients(loss, state)[0]), want, 1e-11)


def test_steps_may_be_nested_to_any_depth(backend):
    steps = rc.Coupling(partial(lambda x: 2 * x), update=0)
    for _ in range(10_000):
        steps = [steps]
    a, _ = rc.forward(steps, backend.arrays((1.0, 3.0)))
    assert float(a) == 7.0
