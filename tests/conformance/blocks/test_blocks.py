"""The laws that every block obeys, against plain loops that use no revcore code."""

import copy
import pickle
from functools import partial

import numpy as np
import optree
import pytest

import revcore as rc
from revcore import blocks
from tests.conformance.blocks.models import (
    REARRANGEMENTS,
    SANDWICH,
    TOLERANCE,
    TRAINED,
    assert_slope,
    bend,
    dense_log_det,
    exact_gradients,
    values,
    weighted,
)
from tests.conformance.models import case_name, score
from tests.harness import assert_close

every_block = pytest.mark.parametrize("block", REARRANGEMENTS + TRAINED, ids=case_name)
trained = pytest.mark.parametrize("block", TRAINED, ids=case_name)


@pytest.mark.slow
@every_block
def test_values_round_trip_and_log_det(backend, block):
    w, x = block.data()
    y = block.plain(np, w, x)
    log_det = dense_log_det(partial(block.plain, np, w), x)

    def both_ways(w, x, y):
        return [tuple(rc.run(block.steps(w), s, inverse=s is y)[:2]) for s in (x, y)]

    there, back = values(backend, both_ways, *backend.arrays((w, x, y)))
    assert_close((there[0], back[0]), (y, x), TOLERANCE["float64"] * bool(w))
    np.testing.assert_allclose([there[1], -back[1]], [log_det] * 2, atol=1e-10)


@pytest.mark.slow
@every_block
def test_gradients_match_the_plain_loop(backend, block):
    xp, inputs = backend.xp, backend.arrays(block.data())
    got = backend.gradients(
        lambda w, x: score(xp, rc.forward(block.steps(w), x)), *inputs
    )
    want = exact_gradients(lambda w, x: score(np, block.plain(np, w, x)), *block.data())
    assert_close(got, want, TOLERANCE["float64"])


@pytest.mark.slow
@trained
def test_gradients_through_the_inverse_and_its_log_det(backend, block):
    """The inverse undoes the plain loop, so NumPy knows this loss without inverting."""
    xp, args = backend.xp, block.data()

    def loss(w, x):
        result = rc.run(block.steps(w), block.plain(xp, w, x), inverse=True)
        return score(xp, result.state) + weighted(xp, result.log_det)

    def known(w, x):
        log_det = dense_log_det(partial(block.plain, np, w), x)
        return score(np, x) + weighted(np, -log_det)

    assert_slope(backend.gradients(loss, *backend.arrays(args)), known, args)


@pytest.mark.slow
@every_block
def test_torch_and_jax_agree_in_float32_and_match_finite_differences(
    on_torch, on_jax, block
):
    def loss(xp, w, x):
        result = rc.run(block.steps(w), x)
        return score(xp, result.state) + weighted(xp, result.log_det)

    def known(w, x):
        plain = partial(block.plain, np, w)
        return score(np, plain(x)) + weighted(np, dense_log_det(plain, x))

    first, second = (
        b.gradients(partial(loss, b.xp), *b.arrays(block.data(), "float32"))
        for b in (on_torch, on_jax)
    )
    assert_close(first, second, TOLERANCE["float32"])
    double = on_torch.gradients(
        partial(loss, on_torch.xp), *on_torch.arrays(block.data())
    )
    assert_slope(double, known, block.data())
    assert_close(
        optree.tree_map(np.float64, second),
        optree.tree_map(np.float64, double),
        TOLERANCE["float32"],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "block", [SANDWICH, *(b for b in TRAINED if hasattr(blocks, b.name))], ids=case_name
)
def test_memory_is_flat_in_depth(backend, block):
    xp, (w, x) = backend.xp, block.data(batch=1024)

    def peak(depth):
        def loss(w, x):
            result = rc.run(rc.Repeat(lambda _: block.steps(w), length=depth), x)
            return score(xp, result.state) + xp.sum(result.log_det)

        return backend.peak(loss, *backend.arrays((w, x), "float32"))

    if backend.name == "torch":
        peak(1)  # The guard makes its probes once.
    # Four more passes may cost the guard's bytes, but not one number per example.
    assert peak(6) - peak(2) < 4 * 1024


def test_rearrangements_keep_a_segment_exact(backend):
    """In bfloat16, where one rounding would show in what the replay is given."""
    seen, (w, x) = [], backend.arrays(SANDWICH.data(), "bfloat16")

    def loss(w, x):
        first = rc.Coupling(backend.spy(partial(bend, w[0]), seen), update=0)
        steps = [
            blocks.squeeze(1),
            blocks.split(),
            first,
            blocks.join(),
            blocks.unsqueeze(1),
        ]
        return score(backend.xp, rc.forward([steps, SANDWICH.steps(w)], x))

    backend.gradients(loss, w, x)
    forward, replay = seen
    np.testing.assert_array_equal(replay, forward)


@every_block
def test_steps_survive_pickling_and_copying(on_torch, block):
    w, x = block.data()
    steps = copy.deepcopy(pickle.loads(pickle.dumps(block.steps(on_torch.arrays(w)))))
    got = on_torch.numpy(rc.forward(steps, on_torch.arrays(x)))
    assert_close(got, block.plain(np, w, x), TOLERANCE["float64"])
