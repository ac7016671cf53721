"""Bad input is refused, with the step, what arrived and a way out."""

import numpy as np
import pytest

import revcore as rc
from tests.conformance.models import ALTERNATE, two_streams
from tests.harness import assert_close

GOOD = rc.Coupling(abs, update=0)


def narrow(x):
    return x[..., :2]


def same(state):
    return state


def first(state):
    return state[0]


REFUSALS = {
    "wrong shape": (
        rc.Coupling(narrow, update=1),
        ValueError,
        r"Step 1 \(narrow\).*shape \(3, 4, 2\).*shape \(3, 4, 6\).*projection",
    ),
    "wrong shape, repeated": (
        rc.Repeat(lambda _: [GOOD, GOOD, rc.Coupling(narrow, update=1)], length=2),
        ValueError,
        r"Step 2 \(narrow\) in .*the Repeat at step 1.*shape \(3, 4, 2\)",
    ),
    "no array": (
        rc.Coupling(lambda x: None, update=0),
        TypeError,
        "Step 1.*returned None",
    ),
    "a pair": (
        rc.Coupling(lambda x: (x, x), update=0),
        TypeError,
        "Step 1.*tuple of 2.*has_aux",
    ),
    "no pair": (
        rc.Coupling(abs, update=0, has_aux=True),
        TypeError,
        "Step 1.*needs a pair",
    ),
    "affine": (
        rc.Coupling(abs, rc.affine, update=0),
        TypeError,
        "Step 1.*log_scale, shift",
    ),
    "bad update": (
        rc.Coupling(abs, update=2),
        ValueError,
        "Step 1.*stream 2.*from 0 to 1",
    ),
    "bad read": (
        rc.Coupling(abs, update=0, reads=[5]),
        ValueError,
        "Step 1.*stream 5.*only 2",
    ),
    "a function": (
        narrow,
        TypeError,
        r"Step 1 \(narrow\).*not a step.*Coupling.*Layer",
    ),
    "a number": (3, TypeError, "Step 1.*type int, not a step"),
    "a string": ("abc", TypeError, "Step 1.*type str, not a step"),
    "an empty body": (
        rc.Repeat(lambda _: None, length=2),
        TypeError,
        "Repeat at step 1 is None",
    ),
    "a scan's body": (
        rc.Repeat(lambda state, _: state, length=2),
        TypeError,
        "Step 1.*`body` takes one slice",
    ),
    "one stream": (
        [rc.Layer(first), GOOD],
        ValueError,
        r"Step 2.*single array.*\(x, x\)",
    ),
    "a layer's dict": (
        rc.Layer(lambda s: {"x": s, "name": "E"}),
        TypeError,
        "Step 1.*stream 'name'.*type str.*registered as pytrees",
    ),
    "adding to a mask": (
        [rc.Layer(lambda s: (s[0] > 0, s[1])), GOOD],
        TypeError,
        "Step 2.*holds bool",
    ),
    "a lossy Rearrange": (
        rc.Rearrange(first, same),
        ValueError,
        "Step 1.*only move.*Bijection",
    ),
    "a computing Rearrange": (
        rc.Rearrange(lambda s: (s[0] + 1, s[1]), lambda s: (s[0] - 1, s[1])),
        ValueError,
        "Step 1.*only move.*Bijection",
    ),
}


@pytest.mark.parametrize(
    ("dtype", "exact"),
    [("float32", 2.0**-32), ("float64", 2.0**-64), ("float64", True)],
)
def test_a_computing_rearrange_is_refused_in_every_layout(backend, dtype, exact):
    step, kind, message = REFUSALS["a computing Rearrange"]
    with pytest.raises(kind, match=message):
        rc.forward([GOOD, step], backend.arrays(two_streams(), dtype), exact=exact)


@pytest.mark.parametrize("memory", [rc.Reverse(), rc.Store()], ids=["Reverse", "Store"])
@pytest.mark.parametrize("name", REFUSALS)
def test_a_bad_step_is_named(backend, name, memory):
    step, kind, message = REFUSALS[name]
    with pytest.raises(kind, match=message):
        rc.forward(
            [[GOOD], step], backend.arrays(two_streams(), "float32"), memory=memory
        )


def test_a_bad_state_is_described(backend):
    x, ids = backend.arrays((np.ones(3), np.arange(3)), "float32")
    with pytest.raises(TypeError, match=r"Step 0.*float32.*holds int"):
        rc.forward(GOOD, (ids, x))
    with pytest.raises(TypeError, match=r"stream 0.*numpy.ndarray.*torch.as_tensor"):
        rc.forward(GOOD, (np.ones(3), x))
    with pytest.raises(TypeError, match=r"stream 1\.1.*type float.*Convert a number"):
        rc.forward(GOOD, (x, (x, 1.0)))
    with pytest.raises(ValueError, match="at least one stream"):
        rc.forward(GOOD, ())


def test_frameworks_do_not_mix(on_torch, on_jax):
    a, b = (backend.arrays(np.ones(3), "float32") for backend in (on_torch, on_jax))
    with pytest.raises(TypeError, match=r"stream 1, a jax array.*torch.*Convert"):
        rc.forward(GOOD, (a, b))
    for ours, theirs in [(a, b), (b, a)]:
        with pytest.raises(
            TypeError, match=r"Step 0.*branch returned a (jax|torch) array"
        ):
            rc.forward(rc.Coupling(lambda _, x=theirs: x, update=0), (ours, ours))
        with pytest.raises(TypeError, match=r"Step 0.*`xs` holds a (jax|torch) array"):
            rc.forward(rc.Repeat(lambda _: GOOD, theirs), (ours, ours))


def test_bad_options_are_refused(backend):
    state = backend.arrays(two_streams(), "float32")
    with pytest.raises(TypeError, match=r"must be a strategy.*revcore.Reverse\(\)"):
        rc.forward(GOOD, state, memory=rc.Store)
    for exact in (0, -1.0, "yes", None, float("nan")):
        with pytest.raises(ValueError, match="`exact` must be"):
            rc.forward(GOOD, state, exact=exact)


def test_inverse_refuses_a_layer(backend):
    with pytest.raises(ValueError, match=r"Step 1 \(same\) is a Layer.*no inverse"):
        rc.inverse([GOOD, rc.Layer(same)], backend.arrays(two_streams(), "float32"))


@pytest.mark.parametrize(("xs", "length"), [([2, 3], None), ([2], 3), ([()], None)])
def test_repeat_refuses_ragged_stacks(backend, xs, length):
    xs, state = backend.arrays((list(map(np.ones, xs)), two_streams()), "float32")
    with pytest.raises(ValueError, match=r"Step 0.*one length.*Stack each"):
        rc.forward(rc.Repeat(lambda _: GOOD, xs, length=length), state)


def test_a_float64_value_does_not_fit_a_float32_grid(backend):
    wide, state = (
        backend.arrays(two_streams()[0]),
        backend.arrays(two_streams(), "float32"),
    )
    with pytest.raises(TypeError, match=r"Step 0.*returned float64.*Cast"):
        rc.forward(rc.Coupling(lambda x: x * wide, update=0), state)


@pytest.mark.slow
@pytest.mark.parametrize("exact", [True, False])
def test_the_callers_arrays_are_left_alone(backend, exact):
    w, state = ALTERNATE.inputs(backend)
    backend.gradients(ALTERNATE.loss(backend.xp, exact=exact), w, state)
    assert_close(backend.numpy((w, state)), (ALTERNATE.weights, ALTERNATE.state), 0)


def test_a_list_that_contains_itself_is_refused(backend):
    steps = [rc.Layer(abs)]
    steps.append([steps])
    with pytest.raises(ValueError, match="contains itself"):
        rc.forward(steps, backend.arrays(1.0))
