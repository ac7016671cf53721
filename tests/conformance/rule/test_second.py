"""A rule's second derivative is right, or is an error that says what to keep."""

from functools import partial

import numpy as np
import pytest
from array_api_compat import array_namespace

from revcore import Rule
from tests.conformance.models import normal
from tests.harness import ROUNDING, assert_close

A = np.array([0.3, 2.0, 5.0])
REFUSAL = "not the rule's.*Keep only arguments and outputs"


def detach(x):
    if hasattr(x, "detach"):
        return x.detach()
    from jax.lax import stop_gradient

    return stop_gradient(x)


def bisection(a, steps=24, top=None):
    xp = array_namespace(a)
    low, high = xp.zeros_like(a), a + 1 if top is None else xp.full_like(a, top)
    for _ in range(steps):
        middle = (low + high) / 2
        above = middle * middle > a
        low, high = xp.where(above, low, middle), xp.where(above, middle, high)
    return low


def newton(a, steps, y=None):
    y = (a + 1) / 2 if y is None else y
    for _ in range(steps):
        y = (y + a / y) / 2
    return y


def root(solve, slope=lambda a, y: 2 * y):
    """A square root that keeps `2 * y`, and its argument for Torch's sake."""

    def forward(a):
        y = solve(a)
        return y, (slope(a, y), a)

    def backward(kept, g, needs):
        return g / array_namespace(g).conj(kept[0])

    return Rule(forward, backward)


def second(backend, rule, x, dtype="float64"):
    """The gradient of the sum of the gradient. It is eager, which spares compiling."""
    xp = backend.xp
    first = backend.grad(lambda x: xp.sum(xp.real(rule(x))))
    again = backend.grad(lambda x: xp.sum(xp.real(first(x))))
    return backend.numpy(again(backend.arrays(x, dtype))).astype(x.dtype)


UNSOUND = {
    "bisection": root(bisection),
    "coarse bisection with no graph": root(partial(bisection, steps=5, top=4.0)),
    "Newton cut short": root(partial(newton, steps=2)),
    "rounded": root(lambda a: array_namespace(a).round(8 * a**0.5) / 8),
    "detached argument": root(lambda a: detach(a) ** 0.5),
    "detached residual": root(lambda a: a**0.5, lambda a, y: 2 * detach(y)),
    "half detached": root(lambda a: a**0.5, lambda a, y: y + detach(y)),
    "bisected residual": root(lambda a: a**0.5, lambda a, y: 2 * bisection(a)),
}
SOUND = {
    "closed form": root(lambda a: a**0.5),
    "Newton": root(partial(newton, steps=7)),
    "bisection and one Newton step": root(lambda a: newton(a, 1, detach(bisection(a)))),
    "residual from the argument": root(bisection, lambda a, y: 2 * a**0.5),
    "residual that is the output": Rule(
        lambda a: (bisection(a),) * 2, lambda y, g, needs: g / (2 * y)
    ),
}


@pytest.mark.parametrize("name", UNSOUND)
def test_code_with_another_derivative_is_refused(backend, name):
    with pytest.raises(RuntimeError, match=REFUSAL):
        second(backend, UNSOUND[name], A, "float32")


@pytest.mark.parametrize("name", SOUND)
def test_sound_code_is_followed(backend, name):
    assert_close(second(backend, SOUND[name], A, "float32"), -(A**-1.5) / 4, 1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "complex64"])
def test_other_dtypes(backend, dtype):
    a = A + 1j if dtype == "complex64" else A
    got = second(backend, SOUND["Newton"], a, dtype)
    assert_close(np.abs(got), np.abs(a**-1.5) / 4, 3e-2)
    for name in "Newton cut short", "half detached":
        with pytest.raises(RuntimeError, match=REFUSAL):
            second(backend, UNSOUND[name], a, dtype)


@pytest.mark.parametrize("wrong", range(3))
def test_one_wrong_element_is_found_whatever_its_size(backend, wrong):
    a = np.array([1e-14, 1.0, 1e14])
    start = a**0.5 * np.where(np.arange(3) == wrong, 1.1, 1)
    rule = root(partial(newton, steps=1, y=backend.arrays(start, "float32")))
    with pytest.raises(RuntimeError, match=REFUSAL):
        second(backend, rule, a, "float32")


@pytest.mark.parametrize("offset", [1e4, 1e7])
def test_a_constant_in_the_output_hides_no_fault(backend, offset):
    def shifted(steps):
        def forward(a):
            y = newton(a, steps)
            return y + offset, (2 * y, a)

        return Rule(forward, lambda kept, g, needs: g / kept[0])

    assert_close(second(backend, shifted(7), A, "float32"), -(A**-1.5) / 4, 1e-5)
    with pytest.raises(RuntimeError, match=REFUSAL):
        second(backend, shifted(2), A, "float32")


@pytest.mark.parametrize(("gain", "x"), [(1, [5.0, 7.5]), (1000, [0.5, 5.0, 7.5])])
def test_a_saturated_slope_is_no_fault(backend, gain, x):
    xp, x = backend.xp, np.array(x)

    def forward(x):
        y = xp.tanh(x)
        return gain * y, (1 - y * y, x)

    rule = Rule(forward, lambda kept, g, needs: gain * g * kept[0])
    got = second(backend, rule, x, "float32") / gain
    np.testing.assert_allclose(got, -2 * np.tanh(x) / np.cosh(x) ** 2, atol=2e-6)


def test_a_surrogate_may_keep_what_it_rounds(backend):
    def spike(x):
        potential = 2 * x - 1
        return backend.xp.astype(potential > 0, x.dtype), (potential, x)

    rule = Rule(spike, lambda kept, g, needs: g * backend.xp.cos(kept[0]))
    assert_close(second(backend, rule, A), -2 * np.sin(2 * A - 1), ROUNDING["float64"])


def test_kinks_and_saturation_are_no_fault(backend):
    xp, x = backend.xp, np.array([0.0, -1.0, 0.5, 4.0, 6.0, 9.0, 40.0])

    def forward(x):
        z = 2 * x
        y = xp.tanh(xp.maximum(z, xp.zeros_like(z)))
        return y, (xp.where(z > 0, 2 / xp.cosh(z) ** 2, 0.0), y * y, x)

    rule = Rule(forward, lambda kept, g, needs: g * kept[0])
    want = np.where(x > 0, -8 * np.tanh(2 * x) / np.cosh(2 * x) ** 2, 0)
    assert_close(second(backend, rule, x, "float32"), want, 1e-5)


def test_a_harmless_detach_and_an_ignored_output_are_no_fault(backend):
    xp, (x,) = backend.xp, normal(0, (5, 3))

    def forward(x):
        top = detach(xp.max(x, axis=1, keepdims=True))
        e = xp.exp(x - top)
        total = xp.sum(e, axis=1, keepdims=True)
        return (xp.log(total) + top, 2 * total), (e, total, x)

    rule = Rule(forward, lambda kept, g, needs: g[0] * kept[0] / kept[1])
    got = second(backend, lambda x: rule(x)[0] ** 2, x)
    want = 2 * np.exp(x) / np.exp(x).sum(1, keepdims=True)
    assert_close(got, want, ROUNDING["float64"])


def test_a_first_derivative_calls_each_half_once(backend):
    calls = []

    def forward(a):
        calls.append("forward")
        return UNSOUND["bisection"].forward(a)

    def backward(kept, g, needs):
        calls.append("backward")
        return g / kept[0]

    rule, xp = Rule(forward, backward), backend.xp
    (got,) = backend.gradients(lambda a: xp.sum(rule(a)), backend.arrays(A))
    assert_close(got, 0.5 / A**0.5, 1e-5)
    assert calls == ["forward", "backward"]
