"""A state is any pytree, of arrays of any kind."""

import operator
from dataclasses import dataclass, make_dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytest

import revcore as rc
from tests.conformance.models import normal
from tests.harness import ROUNDING, assert_close

Q, P, W = normal(0, (3, 5), (3, 5), (4, 5))
STRATEGIES = {
    "Reverse": rc.Reverse(),
    "offload": rc.Reverse(offload="host"),
    "Store": rc.Store(),
    "Checkpoint": rc.Checkpoint(),
    "Checkpoint(2)": rc.Checkpoint(2),
    "Budget": rc.Budget("1MiB"),
}


class Phase(NamedTuple):
    q: Any
    p: Any


@dataclass(frozen=True)
class Kind:
    """`pack(q, p)` makes a state, and `unpack` takes its `q` and `p` out by name."""

    pack: Any
    unpack: Any
    keys: tuple


def kinds(backend, name):
    match name:
        case "dict":  # Not in sorted order, as JAX would have it.
            get = operator.itemgetter("q", "p")
            return Kind(lambda q, p: {"q": q, "none": None, "p": p}, get, ("q", "p"))
        case "named tuple":
            return Kind(Phase, operator.attrgetter("q", "p"), ("q", "p"))
        case "dataclass":
            backend.register(cls := make_dataclass(f"Phase{id(backend)}", ["q", "p"]))
            return Kind(cls, operator.attrgetter("q", "p"), ("q", "p"))
        case "list":
            return Kind(lambda q, p: [q, None, p], operator.itemgetter(0, 2), (0, 2))


KINDS = ["dict", "named tuple", "dataclass", "list"]


def leapfrog(xp, kind, w):
    q, p = kind.keys

    def scale(factor, state):
        position, momentum = kind.unpack(state)
        return kind.pack(position, factor * momentum)

    return [
        rc.Coupling(lambda x: xp.sin(w * x), update=p, reads=[q]),
        rc.Coupling(lambda x: 0.1 * x, update=q, reads=[p]),
        rc.Bijection(partial(scale, 0.5), partial(scale, 2.0)),
    ]


def plain_leapfrog(xp, ws, q, p):
    for w in ws:
        p = p + xp.sin(w * q)
        q, p = q + 0.1 * p, 0.5 * p
    return q, p


def energy(xp, q, p):
    return xp.sum(xp.real(xp.sin(q) + 0.5 * p * xp.conj(p)))


@pytest.mark.slow
@pytest.mark.parametrize("memory", STRATEGIES.values(), ids=STRATEGIES)
@pytest.mark.parametrize("name", KINDS)
def test_a_state_keeps_its_structure_and_the_plain_loops_gradients(
    backend, name, memory
):
    xp, kind, args = backend.xp, kinds(backend, name), backend.arrays((W, Q, P))

    def loss(ws, q, p):
        state = kind.pack(q, p)
        last = rc.forward(
            rc.Repeat(partial(leapfrog, xp, kind), ws), state, memory=memory
        )
        assert type(last) is type(state)
        return energy(xp, *kind.unpack(last))

    want = backend.gradients(lambda *a: energy(xp, *plain_leapfrog(xp, *a)), *args)
    assert_close(backend.gradients(loss, *args), want, ROUNDING["float64"])


@pytest.mark.slow
def test_inverse_check_and_plan_take_any_state(backend):
    kind, (ws, q, p) = kinds(backend, "dict"), backend.arrays((W, Q, P))
    steps, state = leapfrog(backend.xp, kind, ws[0]), kind.pack(q, p)
    back = rc.inverse(steps, rc.forward(steps, state))
    assert_close(backend.numpy(kind.unpack(back)), (Q, P), ROUNDING["float64"])
    assert rc.check(steps, state).ok
    assert (
        rc.plan(steps, state).peak
        == rc.plan(
            leapfrog(backend.xp, kinds(backend, "named tuple"), ws[0]), Phase(q, p)
        ).peak
    )


def test_none_and_nesting_come_back(backend):
    q, p = backend.arrays((Q, P), "float32")
    state = {"fields": {"E": q, "H": [p, None]}, "source": (p,), "note": None}
    step = rc.Coupling(
        lambda source: {"H": [2 * source[0], None], "E": source[0]},
        update="fields",
        reads=["source"],
    )
    want = state | {"fields": {"E": q + p, "H": [3 * p, None]}}
    got = rc.forward(step, state)
    assert_close(backend.numpy(got), backend.numpy(want), ROUNDING["float32"])


def test_a_bad_key_is_named_beside_the_good_ones(backend):
    x = backend.arrays(Q, "float32")
    with pytest.raises(ValueError, match=r"Step 0.*'B'.*\['E', 'H'\]"):
        rc.forward(rc.Coupling(abs, update="B"), {"E": x, "H": x})
    with pytest.raises(ValueError, match=r"Step 0.*order.*reads=\['H', 'J'\]"):
        rc.forward(rc.Coupling(operator.sub, update="E"), {"E": x, "H": x, "J": x})


def wave(xp, w, spy=lambda f: f):
    """A complex field, a counter that steers it, and a mask that flips."""
    return [
        rc.Coupling(
            spy(lambda h, n, on: 0.1j * xp.where(on, w * h, 0) * (n % 3)),
            update="E",
            reads=["H", "n", "on"],
        ),
        rc.Coupling(spy(lambda e: 0.1 * xp.conj(e) * w), update="H", reads=["E"]),
        rc.Coupling(
            lambda on: xp.ones_like(on, dtype=xp.int32), update="n", reads=["on"]
        ),
    ]


def plain_wave(xp, ws, e, h, n, on):
    for w in ws:
        e = e + 0.1j * xp.where(on, w * h, 0) * (n % 3)
        h, n = h + 0.1 * xp.conj(e) * w, n + 1
    return e, h, n


def wave_inputs(backend, dtype, ws=W):
    counter = np.arange(15, dtype="int32").reshape(3, 5)
    return backend.arrays((ws, Q + 1j * P, P - 1j * Q, counter, Q > -0.5), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("memory", STRATEGIES.values(), ids=STRATEGIES)
def test_complex_integer_and_boolean_streams(backend, memory):
    xp, (*args, n, on) = backend.xp, wave_inputs(backend, "float32")

    def run(ws, e, h):
        state = {"E": e, "H": h, "n": n, "on": on}
        last = rc.forward(rc.Repeat(partial(wave, xp), ws), state, memory=memory)
        return last["E"], last["H"], last["n"]

    def results(run):
        gradients = backend.gradients(lambda *a: energy(xp, *run(*a)[:2]), *args)
        return backend.numpy(run(*args)), gradients

    want = results(lambda *a: plain_wave(xp, *a, n, on))
    assert_close(results(run), want, ROUNDING["float32"])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_complex_streams_reverse_bit_for_bit(backend, dtype):
    xp, log = backend.xp, []
    ws, e, h, n, on = wave_inputs(backend, dtype, 0.3 * normal(1, (200, 5))[0])

    def loss(ws):
        body = partial(wave, xp, spy=partial(backend.spy, log=log))
        last = rc.forward(rc.Repeat(body, ws), {"E": e, "H": h, "n": n, "on": on})
        return energy(xp, last["E"], last["H"])

    backend.gradients(loss, ws, optimised=True)
    seen = [x.tobytes() for x in log]
    assert len(seen) == 800
    assert seen[:400] == seen[400:][::-1]


@pytest.mark.parametrize("term", [1j, 1], ids=["complex", "integer"])
def test_complex_and_integer_streams_are_guarded(backend, term):
    xp, calls = backend.xp, iter(range(1, 9))
    large = np.full(3, 2**30 if term == 1 else 1j)
    x, stream = backend.arrays((np.ones(3), large), "float32")

    def unsteady(x):
        count = backend.from_host(calls.__next__, x) * xp.ones_like(x)
        return stream + xp.astype(count, stream.dtype) * term

    steps = [
        rc.Coupling(xp.sin, update=0, reads=[1]),
        rc.Coupling(unsteady, update=2, reads=[1]),
        rc.Coupling(xp.sin, update=1, reads=[0]),
    ]
    with backend.raises_drift("Step 1"):
        backend.gradients(lambda x: xp.sum(rc.forward(steps, (x, x, 0 * stream))[1]), x)


def test_an_integer_that_wraps_round_is_restored(backend):
    top = np.iinfo("int32").max
    state = backend.arrays((np.array([top], "int32"), np.array([top], "int32")))
    steps = rc.alternate([lambda n: 3 * n] * 4)
    back = rc.inverse(steps, rc.forward(steps, state))
    assert_close(backend.numpy(back), backend.numpy(state), 0)


@pytest.mark.slow
@pytest.mark.parametrize("memory", STRATEGIES.values(), ids=STRATEGIES)
@pytest.mark.parametrize("invertible", [True, False], ids=["Bijection", "Layer"])
def test_layers_and_bijections_give_aux_with_its_gradient(backend, invertible, memory):
    xp, args = backend.xp, backend.arrays((W, Q))

    def step(w):
        def stretch(x):
            return x * xp.exp(w), xp.sin(x)

        if invertible:
            return rc.Bijection(stretch, lambda y: y * xp.exp(-w), has_aux=True)
        return rc.Layer(stretch, has_aux=True)

    def loss(ws, x):
        result = rc.run([step(w) for w in ws], x, memory=memory)
        return xp.sum(result.state + sum(result.aux))

    def plain(ws, x):
        total = 0
        for w in ws:
            x, total = x * xp.exp(w), total + xp.sin(x)
        return xp.sum(x + total)

    want = backend.gradients(plain, *args)
    assert_close(backend.gradients(loss, *args), want, ROUNDING["float64"])
