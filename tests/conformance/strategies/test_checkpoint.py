"""`Checkpoint`: the right gradients, from few states and in few evaluations."""

import math
from functools import partial

import numpy as np
import pytest

import revcore as rc
from tests.conformance.models import ALTERNATE, REPEAT, mlp, normal, score
from tests.harness import ROUNDING, assert_close


def residual(xp, w, x):
    return x + 0.1 * xp.tanh(x @ w[0]) @ w[1]


def net(backend, depth, shape=(2, 3), dtype="float64"):
    width = shape[-1]
    return backend.arrays(
        tuple(normal(0, (depth, 2, width, width), shape, scale=width**-0.5)), dtype
    )


def loss(xp, memory, ws, x, *, rolled=True, wrap=lambda f: f):
    def layer(w):
        return rc.Layer(wrap(partial(residual, xp, w)))

    return score(
        xp,
        rc.forward(
            rc.Repeat(layer, ws) if rolled else list(map(layer, ws)), x, memory=memory
        ),
    )


def plain(xp, ws, x):
    for i in range(len(ws)):
        x = residual(xp, ws[i], x)
    return score(xp, x)


def binomial_evaluations(length, slots):
    """Griewank and Walther's count of advances, and then one recording of each step."""
    r = next(r for r in range(length) if math.comb(slots + r, slots) >= length)
    return r * length - math.comb(slots + r, slots + 1) + length


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "slots", "rolled"),
    [
        (1, 1, True),
        (2, 5, True),
        (7, 1, True),
        (7, 2, False),
        (13, 3, True),
        (31, 4, True),
        (11, None, True),
        (10, None, False),
    ],
)
def test_any_length_is_right_in_no_more_evaluations_than_due(
    backend, length, slots, rolled
):
    xp, inputs, log = backend.xp, net(backend, length), []
    counted = partial(
        loss,
        xp,
        rc.Checkpoint(slots),
        rolled=rolled,
        wrap=partial(backend.spy, log=log),
    )
    got = backend.gradients(counted, *inputs)
    assert_close(
        got, backend.gradients(partial(plain, xp), *inputs), ROUNDING["float64"]
    )
    assert (
        length
        <= len(log)
        <= (binomial_evaluations(length, slots) if slots else 2 * length)
    )


def peak(backend, depth, memory, **options):
    """In states."""
    ws, x = net(backend, depth, (4096, 8), "float32")
    return backend.peak(partial(loss, backend.xp, memory, **options), ws, x) / x.nbytes


@pytest.mark.slow
def test_a_thousand_layers_take_the_memory_of_a_hundred(backend):
    """32 states, and 32 layers' activations."""
    assert peak(backend, 1000, rc.Checkpoint()) < peak(backend, 100, rc.Store())


@pytest.mark.slow
@pytest.mark.parametrize("rolled", [True, False])
def test_slots_bound_the_memory(backend, rolled):
    shallow, deep = (
        peak(backend, n, rc.Checkpoint(4), rolled=rolled)
        for n in (6, 90 if rolled else 16)
    )
    assert deep <= 1.05 * shallow + 1  # Six steps leave a slot unused.


def test_layers_under_reverse_keep_one_state_each(backend):
    shallow, deep = (peak(backend, n, rc.Reverse(), rolled=False) for n in (4, 12))
    assert 6 <= deep - shallow <= 8.5


@pytest.mark.slow
@pytest.mark.parametrize(
    "memory", [rc.Checkpoint(), rc.Checkpoint(2)], ids=["sqrt", "slots"]
)
@pytest.mark.parametrize("inverse", [False, True])
def test_side_outputs_and_log_det_in_either_direction(backend, memory, inverse):
    xp = backend.xp

    def branch(w, x):
        y = mlp(xp, w, x)
        return (0.1 * y, xp.cos(y)), xp.sum(y * x)

    def body(pair):
        return [
            rc.Coupling(partial(branch, pair[i]), rc.affine, update=i, has_aux=True)
            for i in (0, 1)
        ]

    def loss(memory, xs, state):
        state, log_det, aux = rc.run(
            rc.Repeat(body, xs), state, inverse=inverse, memory=memory
        )
        return score(xp, (*state, log_det, aux[0] * xp.arange(7) / 50, aux[1] / 50))

    got, want = (
        backend.gradients(partial(loss, m), *REPEAT.inputs(backend))
        for m in (memory, rc.Store())
    )
    assert_close(got, want, ROUNDING["float64"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "memory",
    [rc.Checkpoint(), rc.Checkpoint(2), rc.Store(), rc.Reverse()],
    ids=["sqrt", "slots", "Store", "Reverse"],
)
def test_second_order(backend, memory):
    xp, (xs, (a, b)) = backend.xp, REPEAT.inputs(backend)

    def penalty(loss, xs):
        return score(xp, backend.grad(lambda a: loss(xs, (a, b)))(a))

    losses = REPEAT.loss(xp, memory=memory), REPEAT.plain_loss(xp)
    # Second derivatives of fourteen steps lose two digits.
    assert_close(*(backend.gradients(partial(penalty, f), xs) for f in losses), 1e-10)


@pytest.mark.slow
def test_no_strategy_changes_the_forward(backend):
    """The norm has no `mean`, which JAX 0.12 rounds differently once it is traced."""

    def branch(w, x):
        x = x / xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True) / 6 + 1e-3)
        return xp.tanh(x @ w[0]) @ w[1]

    xp, (ws, state) = backend.xp, ALTERNATE.inputs(backend, "float32")
    steps = rc.alternate([partial(branch, w) for w in ws])
    strategies = (
        rc.Store(),
        rc.Reverse(every=2),
        rc.Checkpoint(),
        rc.Checkpoint(2),
        rc.Budget("1GB"),
    )
    want, *others = (
        backend.numpy(rc.forward(steps, state, memory=m)) for m in strategies
    )
    assert all(np.array_equal(got, want) for got in others)
