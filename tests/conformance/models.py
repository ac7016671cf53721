"""Small models, each as revcore steps and as a plain loop that uses no revcore code."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

import revcore as rc

WIDTH = 6


def normal(seed, *shapes, scale=1.0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape) * scale for shape in shapes]


def weights(count, width=WIDTH, seed=0):
    """For `count` calls of `mlp`."""
    shapes = (width, 2 * width), (2 * width, width)
    return [normal(seed + i, *shapes, scale=0.6 / width**0.5) for i in range(count)]


def two_streams(shape=(3, 4, WIDTH), seed=99):
    return tuple(normal(seed, shape, shape))


def mlp(xp, w, x):
    x = x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + 1e-3)
    return xp.tanh(x @ w[0]) @ w[1]


def branches(xp, ws):
    return [partial(mlp, xp, w) for w in ws]


def plain_couplings(fs, state):
    state = list(state)
    for i, f in enumerate(fs):
        state[i % 2] = state[i % 2] + f(state[1 - i % 2])
    return tuple(state)


def score(xp, state):
    """A loss that treats every stream and element differently."""
    streams = state if isinstance(state, tuple) else (state,)
    return sum(xp.sum(xp.sin(x * (0.5 + 0.25 * i))) for i, x in enumerate(streams))


def stacked(ws):
    """`weights(2 * n)` as the `xs` of a `Repeat` of n passes."""
    return [[np.stack([w[k] for w in ws[j::2]]) for k in range(2)] for j in range(2)]


def repeated(xp, xs):
    return rc.Repeat(lambda pair: rc.alternate(branches(xp, pair)), xs)


def unstacked(xs):
    return [[w[i] for w in pair] for i in range(len(xs[0][0])) for pair in xs]


@dataclass(frozen=True)
class Case:
    """`steps(xp, weights)` and `plain(xp, weights, state)` compute the same."""

    name: str
    weights: object
    state: object
    steps: Callable
    plain: Callable
    invertible: bool = True

    def inputs(self, backend, dtype="float64"):
        return backend.arrays((self.weights, self.state), dtype)

    def loss(self, xp, **options):
        return lambda w, state: score(
            xp, rc.forward(self.steps(xp, w), state, **options)
        )

    def plain_loss(self, xp):
        return lambda w, state: score(xp, self.plain(xp, w, state))


def _three_steps(xp, w):
    return [
        rc.Coupling(lambda b, c: mlp(xp, w[0], b * c), update=0),
        rc.Coupling(lambda c, a: mlp(xp, w[1], c - 2 * a), update=1, reads=[2, 0]),
        rc.Coupling(partial(mlp, xp, w[2]), update=2, reads=[1]),
        rc.Coupling(partial(mlp, xp, w[0]), update=2, reads=[0]),
    ]


def _three_plain(xp, w, state):
    a, b, c = state
    a = a + mlp(xp, w[0], b * c)
    b = b + mlp(xp, w[1], c - 2 * a)
    return a, b, c + mlp(xp, w[2], b) + mlp(xp, w[0], a)


def split(x):
    return x[..., :WIDTH], x[..., WIDTH:]


def _rearranged_steps(xp, w):
    def join(state):
        return xp.concat(state, axis=-1)

    roll = rc.Rearrange(
        partial(xp.roll, shift=1, axis=-1), partial(xp.roll, shift=-1, axis=-1)
    )
    f = branches(xp, w)
    return [
        [rc.Rearrange(split, join), rc.alternate(f[:2]), rc.Rearrange(join, split)],
        roll,
        [rc.Rearrange(split, join), rc.alternate(f[2:])],
    ]


def _rearranged_plain(xp, w, x):
    f = branches(xp, w)
    x = xp.concat(plain_couplings(f[:2], split(x)), axis=-1)
    return plain_couplings(f[2:], split(xp.roll(x, shift=1, axis=-1)))


def _bijection_steps(xp, w):
    gain = xp.exp(w[0][1][0])
    bend = rc.Bijection(
        lambda s: (xp.asinh(s[0]), s[1] * gain), lambda s: (xp.sinh(s[0]), s[1] / gain)
    )
    f = branches(xp, w)
    return [rc.alternate(f[:2]), bend, rc.alternate(f[2:])]


def _bijection_plain(xp, w, state):
    f = branches(xp, w)
    a, b = plain_couplings(f[:2], state)
    return plain_couplings(f[2:], (xp.asinh(a), b * xp.exp(w[0][1][0])))


def _pool(xp, w, state):
    return state[0][:, ::2] * state[1][:, 1::2], mlp(xp, w, state[1][:, ::2])


def _layer_steps(xp, w):
    f = branches(xp, w)
    merge = rc.Layer(lambda s: s[0] * s[1])
    return [
        rc.alternate(f[:2]),
        rc.Layer(partial(_pool, xp, w[2])),
        rc.alternate(f[3:]),
        merge,
    ]


def _layer_plain(xp, w, state):
    f = branches(xp, w)
    a, b = plain_couplings(f[3:], _pool(xp, w[2], plain_couplings(f[:2], state)))
    return a * b


def _nested_steps(xp, w):
    def body(pair):
        # What the body computes must get its gradient too.
        doubled = [2 * pair[0][0], pair[0][1]]
        tied = rc.Repeat(
            lambda _: rc.alternate(branches(xp, [doubled, w["tied"]])), length=2
        )
        return [tied, rc.Coupling(partial(mlp, xp, pair[1]), update=0)]

    return [
        rc.Coupling(partial(mlp, xp, w["tied"]), update=1),
        rc.Repeat(body, w["xs"]),
    ]


def _nested_plain(xp, w, state):
    a, b = state
    b = b + mlp(xp, w["tied"], a)
    ws = unstacked(w["xs"])
    for first, second in zip(ws[::2], ws[1::2], strict=True):
        fs = branches(xp, [[2 * first[0], first[1]], w["tied"]] * 2)
        a, b = plain_couplings(fs, (a, b))
        a = a + mlp(xp, second, b)
    return a, b


def _squash(xp, state):
    return xp.tanh(state[1]), state[0]


def _mixed_steps(xp, xs):
    squash = rc.Layer(partial(_squash, xp))
    return rc.Repeat(lambda pair: [rc.alternate(branches(xp, pair)), squash], xs)


def _mixed_plain(xp, xs, state):
    fs = branches(xp, unstacked(xs))
    for i in range(0, len(fs), 2):
        state = _squash(xp, plain_couplings(fs[i : i + 2], state))
    return state


ALTERNATE = Case(
    "alternate",
    weights(5),
    two_streams(),
    lambda xp, w: rc.alternate(branches(xp, w)),
    lambda xp, w, state: plain_couplings(branches(xp, w), state),
)
REPEAT = Case(
    "repeat",
    stacked(weights(14)),
    two_streams(),
    repeated,
    lambda xp, xs, state: plain_couplings(branches(xp, unstacked(xs)), state),
)
_NESTED = {"xs": stacked(weights(4)), "tied": weights(1, seed=50)[0]}
CASES = [
    ALTERNATE,
    REPEAT,
    Case(
        "three streams",
        weights(3),
        (*two_streams(), two_streams(seed=7)[0]),
        _three_steps,
        _three_plain,
    ),
    Case(
        "rearrange",
        weights(4),
        *normal(1, (3, 2 * WIDTH)),
        _rearranged_steps,
        _rearranged_plain,
    ),
    Case("bijection", weights(4), two_streams(), _bijection_steps, _bijection_plain),
    Case("layers", weights(5), two_streams(), _layer_steps, _layer_plain, False),
    Case("nested repeat", _NESTED, two_streams(), _nested_steps, _nested_plain),
    Case(
        "repeated layers",
        stacked(weights(6)),
        two_streams(),
        _mixed_steps,
        _mixed_plain,
        False,
    ),
]


def case_name(case):
    return case.name
