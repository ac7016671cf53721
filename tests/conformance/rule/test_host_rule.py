"""A `HostRule` runs NumPy and SciPy code on either framework."""

import copy
from functools import partial

import numpy as np
import pytest
import scipy.linalg

import revcore as rc
from revcore import HostRule
from tests.conformance.models import normal, plain_couplings, score
from tests.harness import ROUNDING, assert_close

A, B = normal(0, (4, 4), (4, 3))
A = A + 4 * np.eye(4)


def lu_solve(system, b):
    factors = scipy.linalg.lu_factor(system["a"], overwrite_a=True)
    x = scipy.linalg.lu_solve(factors, b)
    return x, (factors, x)


def lu_backward(residuals, g, needs):
    factors, x = residuals
    d_b = scipy.linalg.lu_solve(factors, g, trans=1)
    return {"a": -d_b @ x.T if needs[0]["a"] else None}, d_b


SOLVE = HostRule(lu_solve, lu_backward, out_like=lambda system, b: b)


def same(x):
    return x


@pytest.mark.parametrize("dtype", ROUNDING)
def test_gradients_match_the_frameworks_solve(backend, dtype):
    xp, args = backend.xp, backend.arrays((A, B), dtype)
    got = backend.gradients(lambda a, b: score(xp, SOLVE({"a": a}, b)), *args)
    want = backend.gradients(lambda a, b: score(xp, xp.linalg.solve(a, b)), *args)
    assert_close(got, want, ROUNDING[dtype])


def test_it_works_eagerly_and_on_copies(backend):
    a, b = backend.arrays((A, B))
    x = copy.deepcopy(SOLVE)({"a": a.T}, b)  # LAPACK overwrites this layout.
    assert_close(backend.numpy(x), np.linalg.solve(A.T, B), ROUNDING["float64"])
    assert (backend.numpy(a) == A).all()


def test_check(backend):
    a, b = backend.arrays((A, B), "float32")
    assert max(SOLVE.check({"a": a}, b).values()) < 1e-7
    wrong = HostRule(lu_solve, lambda r, g, needs: (None, g), out_like=SOLVE.out_like)
    with pytest.raises(AssertionError, match=r"`system\['a'\]`.*and for.*`b`"):
        wrong.check({"a": a}, b)


def test_it_works_inside_reversible_branches(backend):
    xp = backend.xp

    def loss(a, b):
        steps = rc.alternate([partial(SOLVE, {"a": a})] * 3)
        return score(xp, rc.forward(steps, (b, b)))

    def plain(a, b):
        return score(xp, plain_couplings([partial(xp.linalg.solve, a)] * 3, (b, b)))

    args = backend.arrays((A, B))
    want = backend.gradients(plain, *args)
    assert_close(backend.gradients(loss, *args), want, ROUNDING["float64"])


def test_outputs_may_be_pytrees_with_integers_and_scalars(backend):
    def top(x, *, count):
        index = np.argsort(-x)[:count]
        return {"sum": float(x[index].sum()), "index": index}, (index, x.size)

    def backward(residuals, g, needs):
        assert g["index"] is None
        return np.bincount(residuals[0], minlength=residuals[1]) * g["sum"]

    def out_like(x, *, count):
        return {"index": np.empty(count, "int32"), "sum": x[0]}

    rule, x = HostRule(top, backward, out_like=out_like), np.array([1.0, 5, 2, 4])
    assert list(backend.numpy(rule(backend.arrays(x), count=2)["index"])) == [1, 3]
    got = backend.gradients(lambda x: rule(x, count=2)["sum"], backend.arrays(x))
    assert_close(got, (np.array([0.0, 1, 0, 1]),), 0)


def test_bfloat16_reaches_the_host_as_float32(backend):
    def double(x):
        assert x.dtype == "float32"
        return 2 * x, None

    rule = HostRule(double, lambda _, g, needs: 2 * g, out_like=same)
    x = backend.arrays(B, "bfloat16")
    slope = backend.grad(lambda x: rule(x).sum())(x)
    assert slope.dtype == x.dtype
    assert (backend.numpy(slope) == 2).all()


def test_a_second_derivative_is_refused_even_under_a_linear_loss(backend):
    a, b = backend.arrays((A, B))
    slope = backend.grad(lambda a: SOLVE({"a": a}, b).sum())
    with pytest.raises(NotImplementedError, match="first derivatives"):
        backend.gradients(lambda a: (slope(a) + a).sum(), a)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (B.T, r"shape \(3, 4\) as `output`, where `out_like` promised.*\(4, 3\)"),
        (B * 1j, "complex128.*promised an array of float64"),
        (None, "object.*promised"),
    ],
)
def test_an_output_is_held_to_out_like(backend, output, message):
    with pytest.raises(ValueError, match=message):
        HostRule(lambda x: (output, None), print, out_like=same)(backend.arrays(B))


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        ((None,), TypeError, "tuple of 2"),
        (([A], B), TypeError, r"a list of 1 for argument 0 \(`system`\)"),
        ((None, A), ValueError, r"shape \(4, 4\) for argument 1 \(`b`\)"),
        ((None, B > 0), TypeError, r"bool.*argument 1 \(`b`\)"),
    ],
)
def test_a_wrong_cotangent_is_named(backend, result, error, message):
    a, b = backend.arrays((A, B))
    rule = HostRule(lu_solve, lambda *_: result, out_like=SOLVE.out_like)
    with pytest.raises(error, match=f"HostRule `lu_solve`.*{message}"):
        backend.grad(lambda b: rule({"a": a}, b).sum())(b)


def test_bad_rules_are_refused(backend):
    x = backend.arrays(B)
    with pytest.raises(TypeError, match="`out_like` must be callable"):
        HostRule(print, print, out_like=B)
    with pytest.raises(ValueError, match="`keep` is -1"):
        HostRule(print, print, out_like=same, keep=-1)
    with pytest.raises(TypeError, match="a shape and a dtype"):
        HostRule(print, print, out_like=lambda x: x.shape)(x)
    with pytest.raises(ValueError, match=r"a list of 1 as `output`.*a tuple of 2"):
        HostRule(lambda x: ([x], None), print, out_like=lambda x: (x, x))(x)
