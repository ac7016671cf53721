"""A loop's memory follows its strategy's formula, over a fortyfold range of depths.

The stacked weights, `xs` and `ys` are each as large as several states at the greater depth,
so one copy of any would show.
"""

import math

import numpy as np
import pytest

import revcore as rc

SHALLOW, DEEP, ROWS, WIDTH = 10, 400, 512, 32
STATE = 4 * ROWS * WIDTH
YS = 4 * DEEP * ROWS / STATE  # In states.

# With each strategy, how many more states it may keep at a depth.
STRATEGIES = {
    "Reverse": (rc.Reverse(), lambda n: n),
    "inverse": (rc.Reverse(slots=3), lambda n: 0),
    "Checkpoint": (rc.Checkpoint(), lambda n: 2 * math.sqrt(3 * n)),
    "slots": (rc.Checkpoint(8), lambda n: 0),
    "Budget": (rc.Budget(40 * STATE), None),
}


def step(xp, h, given):
    w, x = given
    return h * 0.999 + xp.tanh(x[:, None] + w[0]) @ w / 99


def unstep(xp, h, given):
    return (h - step(xp, 0 * h, given)) / 0.999


def by_scan(xp, name, memory, ws, xs, h):
    def f(h, given):
        new = step(xp, h, given) if name == "inverse" else xp.sin(step(xp, h, given))
        return new, new[:, 0]

    undo = (lambda h, given, _: unstep(xp, h, given)) if name == "inverse" else None
    h, ys = rc.scan(f, h, (ws, xs), inverse=undo, memory=memory)
    return xp.sum(h * h) + xp.sum(ys)


def by_repeat(xp, name, memory, ws, xs, h):
    def body(given):
        if name == "inverse":
            return rc.Bijection(
                lambda h: step(xp, h, given), lambda h: unstep(xp, h, given)
            )
        return rc.Layer(lambda h: xp.sin(step(xp, h, given)))

    return xp.sum(rc.forward(rc.Repeat(body, (ws, xs)), h, memory=memory) ** 2)


def by_while(xp, name, memory, ws, xs, h):
    def body(carry):
        i, h = carry
        return i + 1, xp.sin(step(xp, h, (ws[0], xs[i])))

    count = len(xs)
    _, h = rc.while_loop(
        lambda c: c[0] < count, body, (0, h), max_steps=count, memory=memory
    )
    return xp.sum(h * h)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "name"),
    [
        pytest.param(loop, name, marks=[pytest.mark.exhaustive] * ((i + j) % 2))
        for i, loop in enumerate([by_scan, by_repeat, by_while])
        for j, name in enumerate(STRATEGIES)
        if (loop, name) != (by_while, "inverse")
    ],
)
def test_memory_follows_the_formula(backend, loop, name):
    memory, states = STRATEGIES[name]

    def peak(depth):
        rng = np.random.default_rng(0)
        shapes = (depth, WIDTH, WIDTH), (depth, ROWS), (ROWS, WIDTH)
        ws, *rest = backend.arrays([rng.normal(size=s) for s in shapes], "float32")
        ws = ws[:1] if loop is by_while else ws

        def loss(ws, rest):
            return loop(backend.xp, name, memory, ws, *rest)

        return backend.peak(loss, ws, rest) / STATE

    # A result and its cotangent are the user's. Torch's own `unbind` and `stack` hold each
    # slice until all are there, in the plain loop too.
    stacks = 2 * YS * (loop is by_scan)
    if backend.name == "torch":
        stacks += YS + 4 * DEEP * WIDTH**2 / STATE
    if states is None:
        assert peak(DEEP) <= memory.nbytes / STATE + stacks + 1
    else:
        grown = peak(DEEP) - peak(SHALLOW)
        assert grown <= states(DEEP) - states(SHALLOW) + stacks + 2
