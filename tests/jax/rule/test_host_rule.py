"""Host rules in traced code, where a backward may never come."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse.linalg

import revcore as rc
from revcore.ops import SparseSolver
from tests.conformance.rule.test_host_rule import SOLVE
from tests.conformance.rule.test_rule import B, Gain, X
from tests.jax.rule.test_rule import TRANSFORMS, assert_same_under

# JAX wraps what a callback raises, in one of these.
WRAPPED = (jax.errors.JaxRuntimeError, ValueError)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TRANSFORMS if name != "hessian"])
def test_transforms(on_jax, name):
    ours, plain = (
        lambda x, b, f=f: f(4 * jnp.eye(4) + b, x.T).T
        for f in (lambda a, b: SOLVE({"a": a}, b), jnp.linalg.solve)
    )
    assert_same_under(TRANSFORMS[name], ours, plain, on_jax.arrays((X, B)))


class Chain:
    """Ten sines in a scan, which counts its forwards and its live residuals."""

    def __init__(self, keep, drift=0.0):
        self.alive, self.calls, self.drift = weakref.WeakSet(), 0, drift
        self.sine = rc.HostRule(
            self.forward,
            lambda c, g, needs: g * c.value,
            out_like=lambda x: x,
            keep=keep,
        )

    def forward(self, x):
        self.calls += 1
        self.alive.add(cosine := Gain(np.cos(x)))
        return np.sin(x) + self.drift * self.calls, cosine

    def __call__(self, x, sine=None):
        return jax.lax.scan(lambda x, _: ((sine or self.sine)(x), None), x, length=10)[
            0
        ]


@pytest.mark.parametrize(("keep", "calls"), [(10, 10), (4, 16), (0, 20)])
def test_a_miss_is_recomputed(keep, calls):
    chain = Chain(keep)
    got = jax.jit(jax.grad(chain))(1.0)
    assert float(got) == pytest.approx(float(jax.grad(chain)(1.0, jnp.sin)), rel=1e-5)
    assert (chain.calls, len(chain.alive)) == (calls, 0)


def test_residuals_are_bounded_when_no_backward_runs():
    chain = Chain(keep=4)
    jax.jit(chain)(1.0).block_until_ready()
    assert not chain.alive
    forward = jax.jit(lambda x: jax.vjp(chain, x))
    for x in range(20):
        y, pull = jax.block_until_ready(forward(1.0 + x))
        assert len(chain.alive) == 4
    want = float(jax.grad(chain)(20.0, jnp.sin))
    for _ in range(2):
        assert float(pull(jnp.ones_like(y))[0]) == pytest.approx(want, rel=1e-5)


def test_eager_residuals_live_with_the_pullback():
    chain = Chain(keep=0)
    _, pull = jax.vjp(chain.sine, 1.0)
    np.testing.assert_allclose(jax.vmap(pull)(jnp.ones(2))[0], np.cos(1), rtol=1e-6)
    assert (chain.calls, len(chain.alive)) == (1, 1)


def test_a_forward_that_does_not_repeat_itself_is_caught():
    with pytest.raises(WRAPPED, match="gave another result"):
        jax.jit(jax.grad(Chain(keep=0, drift=0.01)))(1.0).block_until_ready()


def test_one_factorisation_serves_a_scan_of_a_thousand_solves(on_jax, monkeypatch):
    log, splu = [], scipy.sparse.linalg.splu
    monkeypatch.setattr(scipy.sparse.linalg, "splu", lambda a: log.append(1) or splu(a))
    solver = SparseSolver([0, 1, 2], [1, 2, 0], 3)

    def loss(values):
        step = lambda x, _: (solver(values, x), None)  # noqa: E731
        return jax.lax.scan(step, jnp.ones(3), length=1000)[0].sum()

    (got,) = on_jax.gradients(loss, on_jax.arrays(np.full(3, 1.001)))
    np.testing.assert_allclose(got, -1000 * 1.001**-1001, rtol=1e-12)
    assert len(log) == 1


def test_sparse_errors_under_jit():
    solver = SparseSolver([0, 1], [0, 0], 2)
    with pytest.raises(WRAPPED, match="the matrix is singular"):
        jax.jit(solver)(jnp.ones(2), jnp.ones(2)).block_until_ready()
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(lambda rows: SparseSolver(rows, rows, 2))(jnp.arange(2))
