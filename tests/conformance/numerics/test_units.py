"""With the defaults, no size of a stream makes the forward worse than the plain loop's.

The truth is that loop in NumPy's float64. Warnings are errors.
"""

import numpy as np
import pytest

import revcore as rc
from tests.conformance.models import normal
from tests.harness import ROUNDING, assert_close, relative_error

Q, P, W = (x.astype("float32") for x in normal(0, (4, 16), (4, 16), (12, 16)))
STRATEGIES = {
    "Reverse": rc.Reverse(),
    "Store": rc.Store(),
    "Checkpoint": rc.Checkpoint(),
}
# The sizes of a position and a momentum, and whether the momentum starts from rest.
UNITS = [
    (1e-20, 1e-20, False),
    (1e-9, 1e-9, True),
    (1.0, 1.0, True),
    (1e-10, 1e-20, False),
    (1e9, 1e-9, True),
    (1e20, 1e20, False),
]


def forces(xp, sizes, w):
    length, momentum = sizes
    return (
        lambda p: 0.1 * length * (p / momentum),
        lambda q: -0.1 * momentum * xp.sin(q / length + w),
    )


def plain(xp, sizes, ws, q, p):
    for w in ws:
        drift, kick = forces(xp, sizes, w)
        q = q + drift(p)
        p = p + kick(q)
    return q, p


def ours(xp, sizes, ws, q, p, **options):
    loop = rc.Repeat(lambda w: rc.alternate(forces(xp, sizes, w)), ws)
    return rc.forward(loop, (q, p), **options)


def start(length, momentum, rest):
    return W, Q * np.float32(length), P * np.float32(0 if rest else momentum)


@pytest.mark.slow
@pytest.mark.parametrize("units", UNITS, ids=str)
def test_any_units(backend, units):
    xp, sizes = backend.xp, units[:2]
    truth = plain(np, sizes, *(x.astype("float64") for x in start(*units)))
    ws, *state = backend.arrays(start(*units), "float32")

    def error(run, **options):
        return relative_error(
            backend.numpy(run(xp, sizes, ws, *state, **options)), truth
        )

    def gradients(run, **options):
        def loss(ws):
            last = run(xp, sizes, ws, *state, **options)
            return sum(xp.sum(xp.sin(x / s)) for x, s in zip(last, sizes, strict=True))

        return backend.gradients(loss, ws)

    bar, want = error(plain), gradients(plain)
    for memory in STRATEGIES.values():
        assert error(ours, memory=memory) <= bar
        assert_close(gradients(ours, memory=memory), want, ROUNDING["float32"])


@pytest.mark.parametrize("memory", STRATEGIES.values(), ids=STRATEGIES)
def test_a_finite_mask_stays_finite_and_spares_its_neighbours(backend, memory):
    mask = np.array([0, np.finfo("float32").min, 0])
    x, mask = backend.arrays((np.array([1e-12, 2e-12, 3e-12]), mask), "float32")
    steps = rc.alternate([lambda b: mask + b, lambda a: a - a])
    got = rc.forward(steps, (x, x), memory=memory)
    np.testing.assert_array_equal(
        backend.numpy(got), backend.numpy((x + (mask + x), x))
    )


@pytest.mark.slow
def test_check_sees_a_grid_that_store_shares(backend):
    _, *state = backend.arrays(start(1e-9, 1e-9, False), "float32")
    steps = rc.alternate([lambda x: 0.3 * x] * 4)
    assert rc.check(steps, state).ok
    tiny_beside_large = backend.arrays((np.array([1.0, 1e-12]),) * 2, "float32")
    magnify = rc.Layer(lambda s: s[0][1:] * 1e12)
    report = rc.check([steps, magnify], tiny_beside_large)
    assert report.gradient_error <= report.gradient_tolerance
    assert not report.ok
    assert "plain loop" in next(x for x in repr(report).splitlines() if "WRONG" in x)
