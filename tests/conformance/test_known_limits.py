"""Each gap in `docs/limits.md`, as the test that passes once it is closed."""

from functools import partial

import numpy as np

import revcore as rc
from tests.benchmarks import simulation
from tests.conformance.loops.test_scan import packed_gradients
from tests.harness import assert_close, gap


@gap("A stream has one resolution")
def test_a_tiny_channel_beside_a_large_one(backend):
    x = backend.arrays(np.array([1.0, 1e-12]), "float32")
    a, _ = rc.forward(rc.Coupling(lambda b: b / 2, update=0), (x, x))
    np.testing.assert_allclose(backend.numpy(a), [1.5, 1.5e-12], rtol=1e-6)


@gap("A segment is exact as a whole or not at all")
def test_couplings_beside_a_bijection_are_exact(backend):
    xp = backend.xp
    steps = [rc.Coupling(lambda b: b * 2.0**-30, update=0)] * 256
    flip = rc.Bijection(lambda s: (s[0], -s[1]), lambda s: (s[0], -s[1]))
    a, _ = rc.forward([steps, flip], backend.arrays((np.ones(2),) * 2, "float32"))
    assert xp.all(a == 1 + 2.0**-22)


@gap("A stream has one resolution")
def test_a_kink_at_an_element_far_below_the_rest(backend):
    xp, x = backend.xp, backend.arrays(np.array([1.0, 1e-12]), "float32")
    step = rc.Coupling(lambda b: xp.where(b > 0, b, 0), update=0)
    (got,) = backend.gradients(lambda b: xp.sum(rc.forward(step, (x, b))[0]), x)
    np.testing.assert_allclose(got, [1, 1])


@gap(
    "A stream that has outgrown its grid comes back only to rounding",
    (AssertionError, rc.ReconstructionError),
)
def test_a_kink_at_a_seed_that_grows_by_twenty_orders(backend):
    xp, (seed, x) = (
        backend.xp,
        backend.arrays((np.full(3, 1e-20), np.ones(3)), "float32"),
    )
    steps = rc.alternate([lambda b: xp.where(b > 0, b, 0), lambda a: a / 3, xp.sin])
    steps += rc.alternate([xp.sin, lambda a: 1e-9 * a, xp.sin, lambda a: 1e-13 * a])

    def loss(seed, **options):
        return xp.sum(rc.forward(steps, (x, seed), **options)[0])

    want = backend.gradients(partial(loss, memory=rc.Store()), seed)
    assert_close(backend.gradients(loss, seed), want, 1e-5)


@gap("Drift is relative to a whole array")
def test_a_small_quantity_in_a_long_vector(backend):
    assert_close(*packed_gradients(backend, 20), 1e-4)


@gap("A long run from rest comes back only to its rounding")
def test_a_wave_from_rest_needs_no_slots(backend):
    wave = simulation.Wave(backend.xp, 32, 1024, keep=1.0)

    def gradient(**options):
        loss = partial(wave.loss, partial(simulation.ours, **options))
        return backend.gradients(loss, wave.speed)

    got = gradient(inverse=True, memory=rc.Reverse(on_drift="nan"))
    assert_close(got, gradient(), 1e-4)
