"""Inverses that magnify rounding give the right gradient all the same.

Each chain runs in float32. Its reference is the plain loop in NumPy's complex128.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import revcore as rc
from revcore import blocks
from tests.conformance.blocks.models import bend, exact_gradients
from tests.conformance.models import case_name, normal, score
from tests.harness import relative_error

RIGHT = 1e-4
STATE = tuple(normal(1, (3, 2), (3, 2)))
(W,) = normal(0, (2, 2), scale=0.4)


@dataclass(frozen=True)
class Chain:
    """Passes of two steps, which lose more accuracy the smaller `factor` is.

    Attributes:
        factors: From harmless to hopeless.
        hard: A factor at which the inverse fails.
    """

    name: str
    one_pass: object
    plain_pass: object
    length: int
    factors: list
    hard: float
    every: int

    def loss(self, xp, factor, memory, *, length=None, rolled=True):
        def loss(w, state):
            pair, count = self.one_pass(xp, factor, w), length or self.length
            steps = (
                rc.Repeat(lambda _: pair, length=count) if rolled else [pair] * count
            )
            return score(xp, rc.forward(steps, state, memory=memory))

        return loss

    def reference(self, factor, length=None):
        def loss(w, state):
            for _ in range(length or self.length):
                state = self.plain_pass(factor, w, *state)
            return score(np, state)

        return exact_gradients(loss, W, STATE)


def halving(xp, factor, w):
    """The state forgets where it came from, since each pass adds to what it has shrunk."""
    shrink = rc.Bijection(
        lambda s: (s[1] * factor, s[0] * factor),
        lambda s: (s[1] / factor, s[0] / factor),
    )
    return [shrink, rc.Coupling(lambda x: bend(w, x + 1), update=0)]


def plain_halving(factor, w, a, b):
    return b * factor + bend(w, a * factor + 1), a * factor


TURN = [[0.6, 0.8], [-0.8, 0.6]]


def flattening(xp, factor, w):
    """A linear map whose condition number is `1 / factor`."""
    turn = xp.asarray(TURN, dtype=w.dtype)

    def stretch(by, state):
        turned = state[0] @ turn
        return xp.stack([turned[:, 0], by * turned[:, 1]], axis=1) @ turn.T, state[1]

    linear = rc.Bijection(partial(stretch, factor), partial(stretch, 1 / factor))
    return [linear, rc.Coupling(lambda x: bend(w, x) / 4, update=1)]


def plain_flattening(factor, w, a, b):
    a = a @ TURN @ np.diag([1, factor]) @ np.transpose(TURN)
    return a, b + bend(w, a) / 4


def vanishing(xp, factor, w):
    def branch(x):
        return xp.log(factor + 0 * x) + bend(w, x) / 4, bend(w, x + 1)

    return rc.alternate([branch] * 2, rc.affine)


def plain_vanishing(factor, w, a, b):
    a = a * factor * np.exp(bend(w, b) / 4) + bend(w, b + 1)
    return a, b * factor * np.exp(bend(w, a) / 4) + bend(w, a + 1)


def damped(xp, factor, w):
    return blocks.momentum([lambda x: bend(w, x) / 8 - x / 8], gamma=factor)


def plain_damped(factor, w, x, v):
    v = factor * v + (1 - factor) * (bend(w, x) - x) / 8
    return x + v, v


CHAINS = [
    Chain(
        "halving",
        halving,
        plain_halving,
        200,
        [0.999, 0.97, 0.95, 0.5],
        0.5,
        10,
    ),
    Chain(
        "ill-conditioned",
        flattening,
        plain_flattening,
        12,
        [0.9, 0.6, 0.5, 0.4, 0.3, 0.1, 1e-3],
        0.05,
        4,
    ),
    Chain(
        "vanishing scale",
        vanishing,
        plain_vanishing,
        3,
        [0.9, 0.3, 0.1, 0.03, 1e-2, 1e-6, 1e-30],
        1e-6,
        1,
    ),
    Chain(
        "momentum", damped, plain_damped, 50, [0.99, 0.9, 0.85, 0.8, 0.7, 0.5], 0.5, 12
    ),
]
chains = pytest.mark.parametrize("chain", CHAINS, ids=case_name)


def gradients_by_factor(backend, chain, memory):
    """A function of the factor, for which JAX compiles only once."""
    xp, inputs = backend.xp, backend.arrays((W, STATE), "float32")
    if backend.name == "torch":
        return lambda factor: backend.gradients(
            chain.loss(xp, backend.arrays(factor, "float32"), memory), *inputs
        )
    import jax

    from tests.harness.on_jax import quick_compile

    @partial(jax.jit, compiler_options=quick_compile())
    def gradients(factor):
        return jax.grad(chain.loss(xp, factor, memory), (0, 1))(*inputs)

    return lambda factor: backend.numpy(gradients(factor))


def error_of(got, want):
    """Of the whole gradient: the input's part may underflow, as it would anyway."""
    return relative_error(*(np.concatenate([g[0], *g[1]]) for g in (got, want)))


@pytest.mark.slow
@chains
@pytest.mark.parametrize("way", ["default", "every", "slots"])
def test_an_unstable_inverse_costs_no_accuracy(backend, chain, way):
    options = {"default": {}, "every": {"every": chain.every}, "slots": {"slots": 4}}[
        way
    ]
    repaired, stored = (
        gradients_by_factor(backend, chain, memory)
        for memory in (rc.Reverse(**options), rc.Store())
    )
    for factor in chain.factors if way == "default" else [chain.hard]:
        want = chain.reference(factor)
        plain = error_of(stored(factor), want)
        assert error_of(repaired(factor), want) < max(2 * plain, RIGHT)


@pytest.mark.slow
@pytest.mark.parametrize("chain", CHAINS[1:3], ids=case_name)
@pytest.mark.parametrize("every", [None, 3])
def test_nor_in_a_list(backend, chain, every):
    inputs = backend.arrays((W, STATE), "float32")
    length, memory = min(chain.length, 6), rc.Reverse(every=every)
    loss = chain.loss(backend.xp, chain.hard, memory, length=length, rolled=False)
    got = backend.gradients(loss, *inputs)
    assert error_of(got, chain.reference(chain.hard, length)) < RIGHT


def test_every_bounds_the_drift_with_no_guard(backend):
    chain, memory = CHAINS[0], rc.Reverse(every=4, on_drift="ignore")
    got = gradients_by_factor(backend, chain, memory)(chain.hard)
    assert error_of(got, chain.reference(chain.hard)) < RIGHT


def test_without_the_guard_the_gradient_would_be_wrong(backend):
    """So the chains above are a real danger, and not only a strict guard."""
    chain = CHAINS[1]
    got = gradients_by_factor(backend, chain, rc.Reverse(on_drift="ignore"))(chain.hard)
    assert error_of(got, chain.reference(chain.hard)) > 0.1


def test_a_state_that_underflows_to_zero_is_recomputed(backend):
    """Halving is exact until then, and nothing is left of the state to compare."""
    xp, inputs = backend.xp, backend.arrays((W, STATE), "float32")

    def branch(w, x):
        return bend(w, x), xp.sum(xp.sin(x @ w))

    def loss(w, state):
        halve = rc.Bijection(
            lambda s: (s[0] / 2, s[1] / 2), lambda s: (s[0] * 2, s[1] * 2)
        )
        first = rc.Coupling(partial(branch, w), update=0, has_aux=True)
        result = rc.run([first, rc.Repeat(lambda _: halve, length=300)], state)
        return score(xp, result.state) + result.aux[0]

    got = backend.gradients(loss, *inputs)
    want = exact_gradients(lambda w, s: np.sum(np.sin(s[1] @ w)), W, STATE)
    assert error_of(got, want) < RIGHT


@pytest.mark.slow
def test_every_keeps_one_state_for_each_k_steps(backend):
    xp, chain = backend.xp, CHAINS[0]
    w, state = backend.arrays((W, tuple(normal(1, (4096, 2), (4096, 2)))), "float32")

    def peak(length):
        memory = rc.Reverse(every=10)
        return backend.peak(chain.loss(xp, 0.999, memory, length=length), w, state)

    if backend.name == "torch":
        peak(1)  # The guard makes its probes once.
    states = (peak(40) - peak(20)) / (2 * 4096 * 2 * 4)
    assert 3.9 < states < 4.5
