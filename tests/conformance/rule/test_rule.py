"""A `Rule` gives the gradients that its backward describes, or says what is wrong."""

import gc
import weakref
from collections import namedtuple
from functools import partial

import numpy as np
import pytest

import revcore as rc
from revcore import Rule
from tests.conformance.models import normal, plain_couplings, score
from tests.harness import ROUNDING, assert_close

EXACT = ROUNDING["float64"]
X, W, B = normal(0, (3, 4), (4, 4), (4,))


def dense(xp, log=None):
    """`tanh(x @ w + b) * gain`, which keeps an argument, an intermediate and a number."""

    def layer(x, weights, gain=1.0):
        t = xp.tanh(x @ weights["w"] + weights["b"][0])
        return t * gain, (x, weights, t, gain)

    def backward(residuals, g, needs):
        x, weights, t, gain = residuals
        if log is not None:
            log.append(needs)
        d = g * gain * (1 - t * t)
        d_weights = {"b": (xp.sum(d, axis=0),), "w": x.T @ d}  # In another order.
        return d @ weights["w"].T if needs[0] else None, d_weights

    return Rule(layer, backward)


def plain_dense(xp, x, weights, gain=1.0):
    return xp.tanh(x @ weights["w"] + weights["b"][0]) * gain


def dense_inputs(backend, dtype="float64"):
    return backend.arrays((X, {"w": W, "b": [B]}), dtype)


def doubling(backward, **options):
    def double(x, weights):
        return 2 * x, None

    return Rule(double, backward, **options)


@pytest.mark.parametrize("dtype", ROUNDING)
def test_arrays_inside_pytrees_get_their_gradients(backend, dtype):
    xp, args = backend.xp, dense_inputs(backend, dtype)
    got = backend.gradients(lambda *a: score(xp, dense(xp)(*a, gain=3.0)), *args)
    want = backend.gradients(lambda *a: score(xp, plain_dense(xp, *a, 3.0)), *args)
    assert_close(got, want, ROUNDING[dtype])


def test_the_backward_is_used_and_not_autodiff(backend):
    rule = Rule(lambda x: (x, None), lambda _, g, needs: -3 * g)
    (got,) = backend.gradients(lambda x: backend.xp.sum(rule(x)), backend.arrays(X))
    assert (got == -3).all()


def test_needs_mirrors_the_arguments(backend):
    xp, log = backend.xp, []
    x, weights = dense_inputs(backend)
    rule = dense(xp, log)
    backend.gradients(lambda w: xp.sum(rule(x, {**weights, "w": w})), weights["w"])
    assert log == [(False, {"w": True, "b": [False]})]


def test_an_output_may_be_any_pytree(backend):
    xp, seen = backend.xp, []
    Out = namedtuple("Out", ["used", "unused", "index", "label"])

    def forward(x, order):
        return Out({"y": x * x}, x + 1, xp.argmax(x), "label"), x

    def backward(x, g, needs):
        seen.append((g.index, g.label, needs))
        return 2 * x * g.used["y"] + g.unused, None

    def loss(x):
        out = Rule(forward, backward)(x, xp.arange(3))
        assert out.label == "label"
        return xp.sum(out.used["y"])

    assert_close(backend.gradients(loss, backend.arrays(X)), (2 * X,), EXACT)
    assert seen == [(None, None, (True, False))]


def test_none_stands_for_zero(backend):
    rule = doubling(lambda _, g, needs: (2 * g, None))
    got = backend.gradients(lambda *a: backend.xp.sum(rule(*a)), *dense_inputs(backend))
    assert_close(got, (0 * X + 2, {"w": 0 * W, "b": [0 * B]}), 0)


def test_second_derivatives_follow_every_kind_of_residual(backend):
    xp = backend.xp

    def penalty(layer, x, weights):
        slope = backend.grad(lambda x: xp.sum(layer(x, weights)))(x)
        return xp.sum(slope**2) + score(xp, layer(x, weights))

    args = dense_inputs(backend)
    want = backend.gradients(partial(penalty, partial(plain_dense, xp)), *args)
    assert_close(backend.gradients(partial(penalty, dense(xp)), *args), want, EXACT)


def test_third_derivatives(backend):
    xp = backend.xp

    def sine(x):
        return xp.sin(x), (x, xp.cos(x))

    rule = Rule(sine, lambda kept, g, needs: (g * kept[1],))
    second = backend.grad(backend.grad(rule))
    (got,) = backend.gradients(second, backend.arrays(0.7))
    assert got == pytest.approx(-np.cos(0.7), rel=EXACT)


def test_complex_rules_are_adjoints_on_every_backend(backend):
    xp = backend.xp
    rule = Rule(lambda z: (z * z, z), lambda z, g, needs: (2 * xp.conj(z) * g,))

    def loss(square, a, b):
        return xp.sum(xp.real(square(a + 1j * b) * (1 + 2j)))

    args = backend.arrays((X, X[::-1].copy()))
    want = backend.gradients(partial(loss, lambda z: z * z), *args)
    assert_close(backend.gradients(partial(loss, rule), *args), want, EXACT)
    assert max(rule.check(args[0] + 1j * args[1]).values()) < 1e-8


class Gain:
    """A residual that is no pytree."""

    def __init__(self, value):
        self.value = value


def amplifier(alive):
    def amplify(x):
        alive.add(gain := Gain(1.5))
        return x * gain.value, gain

    return Rule(amplify, lambda gain, g, needs: (g * gain.value,))


def test_rules_work_inside_reversible_branches(backend):
    xp, (x, weights) = backend.xp, dense_inputs(backend)
    amplify = amplifier(weakref.WeakSet())

    def loss(x, weights):
        steps = rc.alternate([lambda h: amplify(dense(xp)(h, weights))] * 4)
        return score(xp, rc.forward(steps, (x, x)))

    def plain(x, weights):
        branches = [lambda h: plain_dense(xp, h, weights, 1.5)] * 4
        return score(xp, plain_couplings(branches, (x, x)))

    want = backend.gradients(plain, x, weights)
    assert_close(backend.gradients(loss, x, weights), want, EXACT)


def test_objects_are_freed_without_the_cycle_collector(backend):
    alive, x = weakref.WeakSet(), backend.arrays(1.0)
    rule = amplifier(alive)
    gc.disable()
    try:
        assert float(backend.numpy(backend.grad(lambda x: rule(rule(x)))(x))) == 2.25
        assert not alive
    finally:
        gc.enable()


BAD_BACKWARDS = {
    "count": (lambda g, w: (g,), TypeError, r"tuple of 2.*`x`.*`weights`"),
    "bare": (lambda g, w: g, TypeError, "tuple of 2"),
    "keys": (lambda g, w: (g, {"w": None}), TypeError, r"keys \['w'\] for argument 1"),
    "length": (
        lambda g, w: (g, {**w, "b": w["b"] * 2}),
        TypeError,
        r"a list of 2 for argument 1 \(`weights\['b'\]`\), which is a list of 1",
    ),
    "tree for array": (lambda g, w: ([g], w), TypeError, "list of 1 for argument 0"),
    "array for tree": (lambda g, w: (g, g), TypeError, "argument 1.*a dict"),
    "shape": (
        lambda g, w: (g, {**w, "b": [g]}),
        ValueError,
        r"shape \(3, 4\) for argument 1 \(`weights\['b'\]\[0\]`\).*shape \(4,\)",
    ),
    "dtype": (lambda g, w: (g > 0, w), TypeError, r"bool.*argument 0 \(`x`\).*float64"),
    "numpy": (lambda g, w: (X, w), TypeError, "numpy.ndarray for argument 0"),
}


@pytest.mark.parametrize("fault", BAD_BACKWARDS)
def test_a_wrong_cotangent_is_named(backend, fault):
    result, error, message = BAD_BACKWARDS[fault]
    x, weights = dense_inputs(backend)
    rule = doubling(lambda _, g, needs: result(g, weights))
    with pytest.raises(error, match=f"Rule `double`.*{message}"):
        backend.gradients(lambda *a: backend.xp.sum(rule(*a)), x, weights)


def test_a_cotangent_of_another_precision_is_refused(backend):
    xp = backend.xp
    rule = doubling(lambda _, g, needs: (xp.astype(g, xp.float32), None))
    with pytest.raises(TypeError, match=r"float32.*argument 0.*float64.*Cast"):
        backend.gradients(lambda x: xp.sum(rule(x, None)), backend.arrays(X))


def test_bad_calls_are_refused(backend):
    x, rule = backend.arrays(X), doubling(print)
    for hidden in [(w for w in [x]), iter([x]), {"w": x}.values(), [map(abs, [x])]]:
        with pytest.raises(TypeError, match=r"list\(module.parameters\(\)\)"):
            rule(x, hidden)
    with pytest.raises(TypeError, match="passed a generator"):
        rule((w for w in [x]), None)
    with pytest.raises(TypeError, match=r"found no torch\.Tensor or jax\.Array"):
        rule(X, 2.0)
    with pytest.raises(TypeError, match="keyword `weights` holds an array"):
        rule(x, weights=[x])
    with pytest.raises(TypeError, match=r"`overwrites` lists argument 1 \(`weights`\)"):
        doubling(print, overwrites=[1])(x, weights=None)
    with pytest.raises(TypeError, match=r"pair `\(output, residuals\)`"):
        Rule(lambda x: x, print)(x)
    with pytest.raises(TypeError, match="use `HostRule`"):
        Rule(lambda x: (X, None), print)(x)


def test_bad_rules_are_refused():
    with pytest.raises(TypeError, match="`backward` must be callable"):
        Rule(print, None)
    for overwrites in [0, "x", [-1], [True]]:
        with pytest.raises(TypeError, match=r"overwrites=\[0\]"):
            Rule(print, print, overwrites=overwrites)


def test_frameworks_cannot_be_mixed(on_torch, on_jax):
    with pytest.raises(
        TypeError, match=r"argument 1 \(`weights\[0\]`\) is a jax array"
    ):
        doubling(print)(on_torch.arrays(X), [on_jax.arrays(X)])


def test_one_rule_serves_both_frameworks(on_torch, on_jax):
    def cube(x):
        x *= x * x
        return x, x

    def backward(y, g, needs):
        g *= 3 * (y * y) ** (1 / 3)
        return (g,)

    rule = Rule(cube, backward, overwrites=[0])
    for backend in (on_torch, on_jax):
        got = backend.gradients(lambda x: rule(x + 0).sum(), backend.arrays(X))
        assert_close(got, (3 * X**2,), EXACT)


def test_check_passes_a_right_rule_in_any_precision(backend):
    errors = dense(backend.xp).check(*dense_inputs(backend, "float32"), gain=2.0)
    assert len(errors) == 3
    assert errors["argument 1 (`weights['w']`)"] < 1e-8


def product(backward, **options):
    def multiply(a, b):
        return a * b, (a, b)

    return Rule(multiply, lambda kept, g, needs: backward(*kept, g, needs), **options)


@pytest.mark.parametrize(
    "d_b",
    [
        lambda a, g, needs: a * g * 1.001,
        lambda a, g, needs: None,
        lambda a, g, needs: (a * g).T,
        lambda a, g, needs: a * g * np.nan,
        lambda a, g, needs: a * g if needs[0] else None,
    ],
    ids=["slightly", "missing", "transposed", "nan", "wrong needs"],
)
def test_check_names_the_wrong_cotangent(backend, d_b):
    rule = product(lambda a, b, g, needs: (b * g, d_b(a, g, needs)))
    with pytest.raises(AssertionError, match=r"forward for argument 1 \(`b`\) by"):
        rule.check(*backend.arrays((W, W + 1)))


def test_check_accepts_a_true_zero_and_a_looser_tolerance(backend):
    args = backend.arrays((W, W + 1))
    assert doubling(lambda _, g, needs: (2 * g, None)).check(*args)
    rough = product(lambda a, b, g, needs: (b * g, a * g * 1.001))
    assert 9e-4 < max(rough.check(*args, tolerance=1e-2).values()) < 1.1e-3


def test_check_leaves_its_arguments_alone(backend):
    def scale(x, s):
        x *= s
        return x, (x, s)

    def backward(kept, g, needs):
        y, s = kept
        d_s = g * y / s
        g *= s
        return g, d_s

    x, s = backend.arrays((W, W + 5))
    Rule(scale, backward, overwrites=[0]).check(x, s)
    assert (backend.numpy(x) == W).all()


@pytest.mark.parametrize("order", [2, 3])
def test_higher_derivatives_through_the_output_follow_the_backward(backend, order):
    """The forward's own code has a derivative of zero."""
    xp = backend.xp

    def forward(x):
        y = xp.round(xp.exp(x) * 2.0**40) * 2.0**-40
        return y, y

    exp = rc.Rule(forward, lambda y, g, needs: (g * y,))

    def fn(x):
        return exp(x) ** 2

    for _ in range(order - 1):
        fn = backend.grad(fn)
    (got,) = backend.gradients(fn, backend.arrays(0.3))
    np.testing.assert_allclose(got, 2**order * np.exp(0.6), rtol=1e-10)


def test_a_residual_that_is_both_argument_and_output_counts_as_the_argument(backend):
    rule = rc.Rule(lambda x: (x, x), lambda x, g, needs: (g * x * x,))
    assert backend.gradients(backend.grad(rule), backend.arrays(2.0)) == (4,)
