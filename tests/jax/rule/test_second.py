"""A forward's code is vetted in every way that JAX takes a second derivative."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import revcore as rc
from tests.conformance.rule.test_second import REFUSAL, A, newton, root
from tests.harness import assert_close
from tests.harness.on_jax import quick_compile

WANT = -(A**-1.5) / 4
refused = partial(pytest.raises, (RuntimeError, ValueError))  # JAX may wrap ours.


def compiled(f):
    run = jax.jit(f, compiler_options=quick_compile())
    return np.asarray(run(jnp.asarray(A, "float32")), float)


def in_scan(f):
    return lambda a: jax.lax.scan(lambda a, _: (f(a), None), a, length=1)[0]


def newton_loop(a, steps):
    def step(carry):
        return carry[0] + 1, newton(a, 1, carry[1])

    return jax.lax.while_loop(lambda c: c[0] < steps, step, (0, (a + 1) / 2))[1]


def iterative_backward(y, g, needs):
    def step(carry):
        return carry[0] + 1, carry[1] + 0.3 * (g - 2 * y * carry[1])

    return jax.lax.while_loop(lambda c: c[0] < 60, step, (0, 0 * g))[1]


@pytest.mark.parametrize(
    "twice",
    [
        jax.hessian,
        lambda f: jax.grad(jax.grad(jax.jit(f))),
        lambda f: jax.grad(jax.grad(in_scan(f))),
    ],
    ids=["hessian", "reverse twice", "scan"],
)
def test_under_jit_and_vmap(twice):
    assert_close(compiled(jax.vmap(twice(root(partial(newton, steps=5))))), WANT, 1e-5)
    with refused(match=REFUSAL):
        compiled(jax.vmap(twice(root(lambda a: jax.lax.stop_gradient(a) ** 0.5))))


@pytest.mark.parametrize("solve", [newton, newton_loop])
def test_a_backward_that_cannot_be_transposed(solve):
    def hessian(steps):
        rule = rc.Rule(lambda a: (solve(a, steps),) * 2, iterative_backward)
        return compiled(jax.hessian(lambda a: rule(a).sum()))

    assert_close(hessian(5), np.diag(WANT), 1e-5)
    with refused(match="transpose of the backward.*lax.scan"):
        hessian(2)


def test_an_eager_forward_may_branch_in_python():
    def solve(a, tolerance):
        y = a
        while abs(y * y - a) > tolerance:
            y = newton(a, 1, y)
        return y

    got = jax.grad(jax.grad(root(partial(solve, tolerance=1e-6))))(2.0)
    assert got == pytest.approx(WANT[1], rel=1e-4)
    with refused(match=REFUSAL):
        jax.grad(jax.grad(root(partial(solve, tolerance=0.3))))(2.0)
