"""With the defaults, no size of a stream makes the forward worse than the plain loop's.

The truth is that loop in NumPy's float64. Warnings are errors.
"""

from functools import partial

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
    assert rc.check([steps, magnify], tiny_beside_large).ok
    report = rc.check([steps, magnify], tiny_beside_large, exact=2.0**-32)
    assert report.gradient_error <= report.gradient_tolerance
    assert not report.ok
    assert "plain loop" in next(x for x in repr(report).splitlines() if "WRONG" in x)


@pytest.mark.slow
@pytest.mark.parametrize("between", ["nothing", "a roll", "a swap"])
def test_a_start_from_rest_comes_back_as_zeros(backend, between):
    """Softmax adds values with long tails, and a kink tells a residue from a zero."""
    xp, (ws, x) = backend.xp, normal(3, (6, 2, 32, 32), (64, 32))

    def roll(shift):
        return lambda state: tuple(xp.roll(x, shift, axis=1) for x in state)

    def swap(state):
        return state[::-1]

    def kink(w, x):
        return xp.where(x > 0, x, 0) @ w / 20

    def softmax(w, x):
        weights = xp.exp(x @ w)
        return weights / xp.sum(weights, axis=1, keepdims=True) / 50

    moves = {"a roll": (roll(1), roll(-1)), "a swap": (swap, swap)}.get(between)

    def body(w):
        steps = rc.alternate([partial(kink, w[0]), partial(softmax, w[1])])
        return [steps, rc.Rearrange(*moves)] if moves else steps

    def loss(b, **options):
        a, b = rc.forward(rc.Repeat(body, ws), (x, b), **options)
        return xp.sum(a * a) + xp.sum(b * b)

    ws, x, zeros = backend.arrays((ws, x, 0 * x), "float32")
    want = backend.gradients(partial(loss, memory=rc.Store()), zeros)
    assert_close(backend.gradients(loss, zeros), want, ROUNDING["float32"])


@pytest.mark.slow
def test_a_swap_loses_no_small_stream(backend):
    q, zeros = backend.arrays((Q, 0 * Q), "float32")
    swap = rc.Rearrange(lambda s: s[::-1], lambda s: s[::-1])
    kicks = [rc.Coupling(lambda q: 1e-20 * q, update=i) for i in (1, 0)]
    got, _ = rc.forward([kicks[0], swap, kicks[1]], (q, zeros))
    assert_close(backend.numpy(got), np.float32(2e-20) * Q, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("delay", [40, 60])
def test_a_pulse_that_rises_from_nothing_raises_no_alarm(backend, delay):
    xp, time = backend.xp, (np.arange(200) - delay) / 10
    pulse, source = backend.arrays((np.exp(-(time**2)), np.eye(64)[32]), "float32")

    def body(amplitude):
        return rc.alternate(
            [
                lambda h: 0.5 * (h - xp.roll(h, 1)) + amplitude * source,
                lambda e: 0.5 * (xp.roll(e, -1) - e),
            ]
        )

    def loss(pulse, **options):
        e, h = rc.forward(rc.Repeat(body, pulse), (0 * source, 0 * source), **options)
        return xp.sum(e * e + h * h)

    want = backend.gradients(partial(loss, memory=rc.Store(), exact=False), pulse)
    assert_close(backend.gradients(loss, pulse), want, ROUNDING["float32"])


def test_a_small_stream_beside_a_large_one_is_guarded(backend):
    xp, calls = backend.xp, iter(range(1, 9))
    large, small = backend.arrays((1e9 * Q, 1e-9 * P), "float32")

    def unsteady(large):
        return 1e-9 * xp.sin(1e-9 * large) * backend.from_host(calls.__next__, large)

    steps = [rc.Coupling(unsteady, update=1), rc.Coupling(lambda s: 1e18 * s, update=0)]
    with backend.raises_drift("Step 0"):
        backend.gradients(lambda x: xp.sum(rc.forward(steps, (x, small))[0]), large)
