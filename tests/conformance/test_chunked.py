"""`chunked` gives what the whole function does, one slice at a time."""

from functools import partial

import numpy as np
import pytest

import revcore as rc
from tests.conformance.models import (
    branches,
    mlp,
    normal,
    plain_couplings,
    score,
    two_streams,
    weights,
)
from tests.harness import ROUNDING, assert_close


def gated(xp, w, gate, x, *, gain):
    return gain * mlp(xp, w, x) * gate


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"exact": False}, {"memory": rc.Store()}, {"memory": rc.Checkpoint()}],
    ids=["exact", "floating", "Store", "Checkpoint"],
)
@pytest.mark.parametrize(("chunks", "axis"), [(3, 0), (9, -2)])
def test_as_a_branch_with_uneven_slices(backend, options, chunks, axis):
    xp = backend.xp
    inputs = backend.arrays(
        (weights(3), normal(1, (7, 4, 1), ()), two_streams((7, 4, 6)))
    )

    def loss(cut, run, ws, extra, state):
        f = cut(partial(gated, xp), whole=[0])
        first = [partial(f, w, extra[0], gain=extra[1]) for w in ws[:2]]
        inside = cut(partial(mlp, xp, ws[2]))
        return score(xp, run([*first, lambda x: 2 * inside(x)], state))

    def run(fs, state):
        return rc.forward(rc.alternate(fs), state, **options)

    got = backend.gradients(
        partial(loss, partial(rc.chunked, chunks=chunks, axis=axis), run), *inputs
    )
    want = backend.gradients(partial(loss, lambda f, **_: f, plain_couplings), *inputs)
    assert_close(got, want, ROUNDING["float64"])


@pytest.mark.slow
@pytest.mark.parametrize("entry", [rc.forward, rc.inverse])
def test_a_branch_stays_exact_and_each_slice_is_evaluated_twice(backend, entry):
    xp, log = backend.xp, []
    ws, state = backend.arrays((weights(4), two_streams((5, 4, 6))), "float32")

    def loss(ws):
        fs = [rc.chunked(backend.spy(f, log), 3) for f in branches(xp, ws)]
        return score(xp, entry(rc.alternate(fs), state))

    backend.gradients(loss, ws, optimised=True)
    seen = [x.tobytes() for x in log]
    assert len(seen) == 2 * 4 * 3
    assert seen[:12] == seen[12:][::-1]


def head(xp, x, labels, w):
    logits = x @ w
    chosen = xp.take_along_axis(logits, labels[:, None], axis=1)[:, 0]
    losses = xp.log(xp.sum(xp.exp(logits), axis=1)) - chosen
    return {"each": losses, "sum": xp.sum(losses)}


def head_loss(backend, rows, classes, chunks, dtype):
    xp = backend.xp
    w, x = normal(0, (8, classes), (rows, 8), scale=0.3)
    w, x, labels = backend.arrays((w, x, np.arange(rows) % classes), dtype)
    f = (
        rc.chunked(partial(head, xp), chunks, whole=[2])
        if chunks
        else partial(head, xp)
    )

    def loss(w, x):
        out = f(x, labels, w)
        return xp.sum(out["sum"]) + xp.sum(xp.sin(out["each"]) * labels)

    return loss, w, x


def test_as_a_loss_head(backend):
    got, want = (
        backend.gradients(*head_loss(backend, 11, 5, n, "float64")) for n in (4, None)
    )
    assert_close(got, want, ROUNDING["float64"])


def test_a_loss_head_never_holds_the_full_logits(backend):
    logits = 1001 * 2048 * 4
    assert backend.peak(*head_loss(backend, 1001, 2048, 32, "float32")) < 0.3 * logits
    assert backend.peak(*head_loss(backend, 1001, 2048, None, "float32")) > logits


@pytest.mark.slow
def test_a_wide_branch_no_longer_sets_the_peak(backend):
    xp = backend.xp

    def peak(depth, cut):
        shapes = [(16, 512), (512, 16), (4096, 16)]
        *ws, x = backend.arrays(normal(0, *shapes, scale=0.1), "float32")

        def loss(ws, x):
            steps = rc.Repeat(
                lambda _: rc.alternate([cut(partial(mlp, xp, ws))] * 2), length=depth
            )
            return score(xp, rc.forward(steps, (x, x)))

        return backend.peak(loss, ws, x)

    sliced = partial(rc.chunked, chunks=16)
    assert peak(8, sliced) <= 1.05 * peak(2, sliced) < 0.3 * peak(2, lambda f: f)


@pytest.mark.slow
def test_each_slice_has_its_own_key(on_jax):
    import jax

    def noise(x, key):
        return x * jax.random.normal(key, x.shape)

    x, key = on_jax.arrays(np.ones(5), "float32"), jax.random.key(0)
    want = [
        noise(part, jax.random.fold_in(key, i))
        for i, part in enumerate([x[:2], x[:2], x[:1]])
    ]
    assert_close(rc.chunked(noise, 3, keys=[1])(x, key), np.concatenate(want), 1e-6)
    branch = partial(rc.chunked(noise, 3, keys=["key"]), key=key)
    assert_close(
        rc.forward(rc.alternate([branch]), (0 * x, x))[0], np.concatenate(want), 1e-6
    )


def test_numpy_labels_are_sliced_too(on_jax):
    x = on_jax.arrays(np.arange(5.0))
    assert_close(
        rc.chunked(lambda a, b: a * b, 5)(x, np.arange(5.0)), np.arange(5.0) ** 2, 0
    )


def test_refusals(backend):
    a, b = backend.arrays((np.ones((4, 2)), np.ones((3, 2))), "float32")
    with pytest.raises(ValueError, match=r"chunked max.*\(4, 2\).*\(3, 2\).*whole="):
        rc.chunked(max, 2)(a, b)
    with pytest.raises(ValueError, match="axis 2"):
        rc.chunked(abs, 2, axis=2)(a)
    with pytest.raises(TypeError, match="names the argument 1"):
        rc.chunked(abs, 2, whole=[1])(a)
    with pytest.raises(TypeError, match="cannot be joined along axis 1"):
        rc.chunked(lambda x: x[:, 0], 2, axis=1)(a)
    with pytest.raises(
        ValueError,
        match=r"Step 0.*slice of the branch returned shape \(2, 1\).*\(2, 2\)",
    ):
        rc.forward(rc.alternate([rc.chunked(lambda x: x[:, :1], 2)]), (a, a))
    with pytest.raises(TypeError, match="from the front"):
        rc.chunked(lambda x: x[0], 2, axis=-1)(a)
    with pytest.raises(ValueError, match="`chunks`"):
        rc.chunked(abs, 0)
