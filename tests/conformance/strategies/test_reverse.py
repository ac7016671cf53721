"""Memory is flat in depth, by each framework's own account of it."""

import numpy as np
import pytest

import revcore as rc
from tests.conformance.models import normal

WIDTH = 16
SHAPE = (64, 1024, WIDTH)
STREAM = 4 * 2**20  # Bytes, in float32.


def peak(backend, layers, *, rolled=True, **options):
    """Of a training step through `layers` pairs of couplings, in streams."""
    xp, (ws,) = backend.xp, normal(0, (layers, 2, WIDTH, WIDTH), scale=0.1)
    x = np.random.default_rng(0).normal(size=SHAPE)
    ws, x = backend.arrays((ws if rolled else list(ws), x), "float32")
    assert x.nbytes == STREAM

    def layer(w):
        return rc.alternate([lambda x: xp.tanh(x @ w[0]), lambda x: xp.tanh(x) @ w[1]])

    def loss(ws, x):
        steps = rc.Repeat(layer, ws) if rolled else list(map(layer, ws))
        a, b = rc.forward(steps, (x, x), **options)
        return xp.mean(a * b)

    return backend.peak(loss, ws, x) / STREAM


def assert_flat(shallow, deep):
    assert shallow > 4, "the meter must see at least the streams and their cotangents"
    assert deep <= 1.05 * shallow, f"grew from {shallow:.1f} to {deep:.1f} streams"


@pytest.mark.slow
@pytest.mark.parametrize("deep", [64, pytest.param(256, marks=pytest.mark.exhaustive)])
def test_memory_is_flat_in_depth(backend, deep):
    assert_flat(peak(backend, 4), peak(backend, deep))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("exact", "deep"),
    [(True, 10), (False, 10), pytest.param(True, 32, marks=pytest.mark.exhaustive)],
)
def test_memory_is_flat_when_unrolled(backend, exact, deep):
    assert_flat(*(peak(backend, n, rolled=False, exact=exact) for n in (4, deep)))


@pytest.mark.slow
def test_store_grows_under_the_same_meter(backend):
    shallow, deep = (peak(backend, n, memory=rc.Store()) for n in (4, 16))
    assert deep > 2.5 * shallow
    assert deep > 3 * peak(backend, 4)


@pytest.mark.slow
def test_a_lowering_that_leaks_one_stream_a_layer_is_caught(backend):
    """Such as one that took every pass for a segment of its own."""
    leaky = rc.Reverse(every=2)
    with pytest.raises(AssertionError, match="grew"):
        assert_flat(*(peak(backend, n, memory=leaky, exact=False) for n in (4, 8)))
