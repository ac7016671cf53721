"""`run`: side inputs, side outputs and log-determinants, and gradients through them."""

from functools import partial

import numpy as np
import optree
import pytest
from array_api_compat import array_namespace

import revcore as rc
from tests.conformance.blocks.models import (
    TOLERANCE,
    bend,
    dense_log_det,
    exact_gradients,
    values,
    weighted,
)
from tests.conformance.models import normal, score
from tests.harness import assert_close

PASSES, WIDTH = 3, 2
WEIGHTS, CONTEXT = normal(0, (PASSES, 2, WIDTH, WIDTH), (4, WIDTH), scale=0.5)
STATE = tuple(normal(1, (4, WIDTH), (4, WIDTH)))

directions = pytest.mark.parametrize(
    "inverse", [False, True], ids=["forward", "inverse"]
)


def conditioned(w, context, x):
    """An affine branch with a side input and a side output, of which part is whole."""
    xp, hidden = array_namespace(x), bend(w, x + context)
    aux = {"energy": xp.sum(hidden * context), "sign": xp.real(hidden) > 0}
    return (hidden, hidden * context), aux


def shifting(w, context, x):
    hidden = bend(w, x * context)
    return hidden, hidden[0]


def one_pass(context, w):
    return [
        rc.Coupling(
            partial(conditioned, w[0], context), rc.affine, update=0, has_aux=True
        ),
        rc.Coupling(partial(shifting, w[1], context), update=1, has_aux=True),
    ]


def plain(ws, context, state, inverse=False):
    """In NumPy, with the side outputs as a list of passes gives them."""
    (a, b), log_det, aux = state, 0, []
    for w in ws[::-1] if inverse else ws:
        if inverse:
            value, second = shifting(w[1], context, a)
            b = b - value
            (log_scale, shift), first = conditioned(w[0], context, b)
            a, log_det = (a - shift) / np.exp(log_scale), log_det - log_scale.sum(1)
            aux = [first, second, *aux]
        else:
            (log_scale, shift), first = conditioned(w[0], context, b)
            a, log_det = a * np.exp(log_scale) + shift, log_det + log_scale.sum(1)
            value, second = shifting(w[1], context, a)
            b = b + value
            aux = [*aux, first, second]
    return (a, b), log_det, tuple(aux)


def in_a_list(ws, context, state, **options):
    return tuple(rc.run([one_pass(context, w) for w in ws], state, **options))


def under_repeat(ws, context, state, **options):
    """With the stacked side outputs taken apart again."""
    state, log_det, aux = rc.run(
        rc.Repeat(partial(one_pass, context), ws), state, **options
    )
    assert [tuple(x.shape) for x in (aux[0]["energy"], aux[1])] == [
        (PASSES,),
        (PASSES, WIDTH),
    ]
    passes = [optree.tree_map(lambda x, i=i: x[i], aux) for i in range(PASSES)]
    return state, log_det, sum(passes, ())


forms = pytest.mark.parametrize("form", [in_a_list, under_repeat])


def of_aux(xp, aux):
    return score(xp, (*(own["energy"] for own in aux[::2]), *aux[1::2]))


def of_everything(xp, result):
    state, log_det, aux = result
    return score(xp, state) + weighted(xp, log_det) + of_aux(xp, aux)


@forms
@directions
def test_results_match_the_plain_loop(backend, form, inverse):
    args = WEIGHTS, CONTEXT, STATE
    got = values(backend, partial(form, inverse=inverse), *backend.arrays(args))
    assert_close(got, plain(*args, inverse), TOLERANCE["float64"])
    dense = dense_log_det(
        lambda state: plain(WEIGHTS, CONTEXT, state, inverse)[0], STATE
    )
    assert_close(got[1], dense, TOLERANCE["float64"])


def check_gradients(backend, form, loss, inverse, **options):
    args = WEIGHTS, CONTEXT, STATE
    got = backend.gradients(
        lambda *args: loss(backend.xp, form(*args, inverse=inverse, **options)),
        *backend.arrays(args),
    )
    want = exact_gradients(lambda *args: loss(np, plain(*args, inverse)), *args)
    assert_close(got, want, TOLERANCE["float64"])


@pytest.mark.slow
@forms
@directions
def test_gradients_flow_through_all_three(backend, form, inverse):
    check_gradients(backend, form, of_everything, inverse)


@pytest.mark.slow
@directions
@pytest.mark.parametrize(
    "memory", [rc.Store(), rc.Reverse(every=4)], ids=["store", "every"]
)
def test_other_strategies_give_the_same_gradients(backend, memory, inverse):
    check_gradients(backend, under_repeat, of_everything, inverse, memory=memory)


@pytest.mark.parametrize(
    "loss",
    [
        lambda xp, result: weighted(xp, result[1]),
        lambda xp, result: result[2][2]["energy"],
    ],
    ids=["log_det", "one aux"],
)
def test_a_loss_may_ignore_the_state(backend, loss):
    check_gradients(backend, under_repeat, loss, inverse=False)


@pytest.mark.slow
@directions
def test_side_outputs_of_an_exact_segment_stack_under_nested_repeats(backend, inverse):
    ws = WEIGHTS.reshape(PASSES, 2, 1, WIDTH, WIDTH) * np.array([1, -2])[:, None, None]

    def run(ws, context, state):
        def couple(w):
            return [
                rc.Coupling(partial(shifting, w[i], context), update=i, has_aux=True)
                for i in (0, 1)
            ]

        result = rc.run(
            rc.Repeat(partial(rc.Repeat, couple), ws), state, inverse=inverse
        )
        return result.aux

    def plain_run(ws, context, state):
        state, aux = list(state), {}
        for at in sorted(np.ndindex(ws.shape[:3]), reverse=inverse):
            value, aux[at] = shifting(ws[at], context, state[1 - at[2]])
            state[at[2]] = state[at[2]] + (-value if inverse else value)
        aux = np.reshape([aux[at] for at in sorted(aux)], (*ws.shape[:3], WIDTH))
        return aux[:, :, 0], aux[:, :, 1]

    def loss(xp, run, *args):
        first, second = run(*args)
        assert first.shape == (PASSES, 2, WIDTH)
        return score(xp, (first[0, 1], first[1:, 0], second[2], second[0, 0]))

    args = ws, CONTEXT, STATE
    got = backend.gradients(partial(loss, backend.xp, run), *backend.arrays(args))
    want = exact_gradients(partial(loss, np, plain_run), *args)
    assert_close(got, want, TOLERANCE["float64"])


def warp(x, value):
    return array_namespace(x).asinh(x * value["gain"]) + value["shift"]


def unwarp(y, value):
    return array_namespace(y).sinh(y - value["shift"]) / value["gain"]


def warp_log_det(x, value):
    """It depends on `x`, so the inverse direction must evaluate it at its result."""
    xp, gain = array_namespace(x), value["gain"]
    return xp.log(gain) - xp.log(1 + (x * gain) ** 2) / 2


def gain_and_shift(w, x):
    return {"gain": 2 + bend(w[0], x), "shift": bend(w[1], x)}


@directions
def test_a_users_own_combine(backend, inverse):
    combine = rc.Combine(warp, unwarp, warp_log_det)

    def run(ws, state):
        steps = rc.alternate([partial(gain_and_shift, w) for w in ws], combine)
        return tuple(rc.run(steps, state, inverse=inverse)[:2])

    def plain_run(ws, state):
        state, log_det = list(state), 0
        for i in sorted(range(2), reverse=inverse):
            old, value = state[i], gain_and_shift(ws[i], state[1 - i])
            state[i] = (unwarp if inverse else warp)(old, value)
            terms = (
                -warp_log_det(state[i], value) if inverse else warp_log_det(old, value)
            )
            log_det = log_det + terms.sum(1)
        return tuple(state), log_det

    def loss(xp, run, *args):
        state, log_det = run(*args)
        return score(xp, state) + weighted(xp, log_det)

    args = WEIGHTS[:2], STATE
    dense = dense_log_det(lambda state: plain_run(WEIGHTS, state)[0], STATE)
    got = values(backend, run, *backend.arrays(args))
    assert_close(got, (plain_run(*args)[0], dense), TOLERANCE["float64"])
    got = backend.gradients(partial(loss, backend.xp, run), *backend.arrays(args))
    want = exact_gradients(partial(loss, np, plain_run), *args)
    assert_close(got, want, TOLERANCE["float64"])


def doubling(log_det):
    return rc.Bijection(lambda x: 2 * x, lambda y: y / 2, log_det=log_det)


@pytest.mark.parametrize("batch_dims", [0, 1, 2])
def test_log_det_is_shaped_like_the_batch(backend, batch_dims):
    xp, x = backend.xp, np.ones((2, 3, 4))
    size = x[(0,) * batch_dims].size
    steps = [
        doubling(lambda x: xp.full_like(x, np.log(2))),
        doubling(lambda x: size * np.log(2)),
        doubling(lambda x: size * xp.log(2 + 0 * xp.sum(x))),
    ]

    def log_dets(x):
        return [rc.run(own, x, batch_dims=batch_dims).log_det for own in (steps, [])]

    ones = np.ones(x.shape[:batch_dims])
    want = [3 * size * np.log(2) * ones, 0 * ones]
    assert_close(
        values(backend, log_dets, backend.arrays(x)), want, TOLERANCE["float64"]
    )


def test_log_det_of_half_precision_streams_is_summed_in_float32(backend):
    xp, x = backend.xp, backend.arrays(np.ones((2, 1001)), "bfloat16")
    steps = doubling(xp.ones_like)  # 1001 is no bfloat16.
    got = values(backend, lambda x: rc.run(steps, x).log_det, x)
    assert_close(got, np.full(2, 1001, "float32"), 0)


@pytest.mark.parametrize(
    "step",
    [
        rc.Layer(tuple),
        rc.Bijection(tuple, tuple),
        rc.Coupling(abs, rc.Combine(rc.add.inverse, rc.add.forward), update=0),
        rc.Repeat(lambda _: rc.Bijection(tuple, tuple), length=2),
    ],
    ids=["layer", "bijection", "combine", "repeat"],
)
def test_log_det_is_none_if_a_step_has_none(backend, step):
    steps = [rc.Coupling(lambda x: (x, x), rc.affine, update=0), step]
    result = values(backend, lambda s: tuple(rc.run(steps, s)), backend.arrays(STATE))
    assert result[1:] == (None, ())


def test_a_log_det_of_the_wrong_shape_is_refused(backend):
    with pytest.raises(ValueError, match=r"Step 0 .*start with the batch shape \(4,\)"):
        rc.run(doubling(lambda x: x[0]), backend.arrays(STATE[0]))


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"has_aux": True}, r"Return `\(value, aux\)`"),
        ({"combine": rc.affine}, r"Return `\(log_scale, shift\)`"),
    ],
)
def test_a_branch_that_returns_no_pair_is_refused(backend, options, match):
    with pytest.raises(TypeError, match=match):
        rc.run(rc.Coupling(abs, update=0, **options), backend.arrays(STATE))


@pytest.mark.slow
@pytest.mark.parametrize("rolled", [False, True], ids=["list", "repeat"])
def test_the_log_det_is_not_kept_per_step(backend, rolled):
    """With one element per example, each step's log-determinant is a whole activation."""
    xp, batch = backend.xp, 4096
    state = backend.arrays(tuple(normal(0, (batch, 1), (batch, 1))), "float32")

    def peak(depth, **options):
        def loss(w, state):
            pair = rc.alternate([lambda x: (w * xp.sin(x), w * x)] * 2, rc.affine)
            steps = (
                rc.Repeat(lambda _: pair, length=depth) if rolled else [pair] * depth
            )
            result = rc.run(steps, state, **options)
            return score(xp, result.state) + weighted(xp, result.log_det)

        return backend.peak(loss, backend.arrays(0.1, "float32"), state)

    if backend.name == "torch":
        peak(1)  # The guard makes its probes once.
    shallow = peak(3)  # XLA lays out a shorter list's buffers another way.
    assert peak(7) - shallow < 4 * batch
    if rolled:
        assert peak(7, memory=rc.Store()) - shallow > 8 * 4 * batch
