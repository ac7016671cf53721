"""`scan` gives what a Python loop does, and its gradients, in little memory."""

from collections import namedtuple
from functools import partial

import numpy as np
import optree
import pytest

import revcore as rc
from tests.conformance.models import normal
from tests.harness import ROUNDING, assert_close

Body = namedtuple("Body", ["x", "v"])
K, FORCES, X = normal(0, (3,), (11, 3), (3,), scale=0.5)

STRATEGIES = {
    "default": {},
    "Store": {"memory": rc.Store()},
    "slots": {"memory": rc.Checkpoint(3)},
    "host": {"memory": rc.Checkpoint(3, offload="host")},
    "Reverse": {"memory": rc.Reverse()},
    "Budget": {"memory": rc.Budget("1MB")},
    "inverse": {"inverse": True},
    "inverse alone": {"inverse": True, "memory": rc.Reverse()},
    "inverse, every": {"inverse": True, "memory": rc.Reverse(every=4)},
    "inverse, unrolled": {"inverse": True, "unroll": 3},
}


def plain_scan(xp, f, carry, xs, reverse=False):
    ys, order = {}, range(len(optree.tree_leaves(xs)[0]))
    for i in reversed(order) if reverse else order:
        carry, ys[i] = f(carry, optree.tree_map(lambda x, i=i: x[i], xs))
    return carry, optree.tree_map(lambda *y: xp.stack(y), *(ys[i] for i in order))


def step(xp, k, carry, given):
    """It destroys `echo`, and says what that was."""
    (x, v), n = carry["body"], carry["n"]
    v = v + (given["force"] - k * xp.sin(x)) / 4 + carry["echo"] / 8
    wave = carry["wave"] * xp.exp(1j * x)
    new = {
        "body": Body(x + v / 4, v),
        "n": n + 1,
        "wave": wave,
        "echo": xp.cos(v),
        "none": None,
    }
    return new, {"lost": carry["echo"], "seen": (xp.sum(x * v) * (n % 3), None)}


def unstep(xp, k, carry, given, y):
    x, v = carry["body"]
    x = x - v / 4
    v = v - (given["force"] - k * xp.sin(x)) / 4 - y["lost"] / 8
    wave = carry["wave"] * xp.exp(-1j * x)
    return {
        "body": Body(x, v),
        "n": carry["n"] - 1,
        "wave": wave,
        "echo": y["lost"],
        "none": None,
    }


def loss(xp, scan, k, forces, x):
    init = {"n": 0, "body": Body(x, 0 * x), "wave": x + 1j, "echo": x, "none": None}
    last, ys = scan(partial(step, xp, k), init, {"force": forces})
    assert type(last["body"]) is Body
    trace = xp.sum(xp.sin(ys["seen"][0]) * xp.arange(len(forces))) + xp.sum(
        ys["lost"] ** 2
    )
    return trace + xp.sum(last["body"].x * xp.real(last["wave"])) * last["n"]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", STRATEGIES)
def test_it_is_the_plain_loop(backend, name, reverse):
    xp, inputs, options = backend.xp, backend.arrays((K, FORCES, X)), STRATEGIES[name]

    def ours(k, *rest):
        own = options | (
            {"inverse": partial(unstep, xp, k)} if "inverse" in options else {}
        )
        return loss(xp, partial(rc.scan, reverse=reverse, **own), k, *rest)

    want = backend.gradients(
        partial(loss, xp, partial(plain_scan, xp, reverse=reverse)), *inputs
    )
    assert_close(backend.gradients(ours, *inputs), want, ROUNDING["float64"])


def test_an_inverse_that_is_given_its_output_is_not_recomputed(backend):
    xp, log = backend.xp, []

    def counted(k, *rest):
        def f(carry, given):
            return step(
                xp, k, carry, {"force": backend.spy(lambda x: x, log)(given["force"])}
            )

        return loss(
            xp,
            lambda _, *args: rc.scan(f, *args, inverse=partial(unstep, xp, k)),
            k,
            *rest,
        )

    backend.gradients(counted, *backend.arrays((K, FORCES, X)))
    assert len(log) == 2 * len(FORCES)


def test_the_forward_has_the_plain_loops_bits(backend):
    xs = backend.arrays(np.geomspace(1e-9, 1e3, 30), "float32")
    total, sums = rc.scan(lambda total, x: (total + x, total), 0.0, xs)
    want = np.cumsum(backend.numpy(xs), dtype="float32")
    assert backend.numpy(total) == want[-1]
    np.testing.assert_array_equal(backend.numpy(sums)[1:], want[:-1])


def test_a_python_number_takes_the_type_that_the_body_gives_it(backend):
    xs = backend.arrays(np.arange(4) / 2, "float32")
    (total, flag), _ = rc.scan(lambda c, x: ((c[0] + x, True), None), (0, False), xs)
    assert (total, total.dtype, flag) == (3, xs.dtype, True)


def test_no_carry_no_inputs_and_no_steps(backend):
    x = backend.arrays(np.arange(3.0), "float32")
    carry, ys = rc.scan(lambda _, x: (None, 2 * x), None, x)
    assert (carry, backend.numpy(ys).tolist()) == (None, [0, 2, 4])
    carry, ys = rc.scan(lambda c, _: (2 * c, None), x, None, 3)
    assert (backend.numpy(carry).tolist(), ys) == ([0, 8, 16], None)
    carry, ys = rc.scan(lambda c, y: (c + y, c), x, x[:0])
    assert (backend.numpy(carry).tolist(), tuple(ys.shape)) == ([0, 1, 2], (0, 3))


@pytest.mark.parametrize("memory", [None, rc.Checkpoint(2)], ids=str)
def test_loops_nest(backend, memory):
    xp = backend.xp

    def loss(scan, k, forces):
        def outer(x, force):
            x, ys = scan(
                lambda x, g: (xp.sin(k * x + g * force), xp.sum(x)), x, forces[:5]
            )
            return x, xp.sum(ys**2)

        return xp.sum(scan(outer, k, forces[5:])[1])

    scans = partial(rc.scan, memory=memory), partial(plain_scan, xp)
    got, want = (
        backend.gradients(partial(loss, s), *backend.arrays((K, FORCES))) for s in scans
    )
    assert_close(got, want, ROUNDING["float64"])


@pytest.mark.parametrize("name", ["default", "slots", "inverse", "Store"])
def test_progress_hears_of_each_step_once_in_each_direction(backend, name):
    xp, heard, options = backend.xp, [], STRATEGIES[name]
    options = options | ({"inverse": lambda c, x, y: c} if "inverse" in options else {})

    def loss(x):
        f = lambda c, _: (xp.sin(c), None)  # noqa: E731
        return xp.sum(
            rc.scan(f, x, None, 9, progress=lambda *a: heard.append(a), **options)[0]
            ** 2
        )

    backend.gradients(loss, backend.arrays(X))
    assert heard == [(i, False) for i in range(9)] + [(8 - i, True) for i in range(9)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "growth"), [("default", 3.5), ("slots", 1.1), ("inverse", 1.1)]
)
def test_memory_at_ten_times_the_length(backend, name, growth):
    xp, options = backend.xp, STRATEGIES[name]
    # A stronger coupling makes the inverse unstable, and its repairs take their slots.
    k, x = backend.arrays((0.01, np.linspace(0, 1, 2**14)), "float32")

    def loss(length, k, x):
        def f(c, _):
            return (c[1], c[0] + k * xp.sin(c[1])), c[0][:1]

        def undo(c, *_):
            return c[1] - k * xp.sin(c[0]), c[0]

        own = options | ({"inverse": undo} if "inverse" in options else {})
        return xp.sum(rc.scan(f, (x, x), length=length, **own)[0][0])

    short, long = (backend.peak(partial(loss, n), k, x) for n in (12, 120))
    assert long <= growth * short


BAD = {
    "structure": (
        lambda c, x: ({"a": c["a"]}, None),
        {},
        r"took \{.*'b'.*returned \{'a': '\*'\}",
    ),
    "shape": (
        lambda c, x: (c | {"b": c["b"][1:]}, None),
        {},
        r"entry 'b' of carry.*\(3,\).*\(2,\)",
    ),
    "dtype": (
        lambda c, x: (c | {"a": c["a"] > 0}, None),
        {},
        r"entry 'a' of carry.*float32.*bool",
    ),
    "no pair": (lambda c, x: c, {}, r"must return a pair"),
    "text": (lambda c, x: (c, "y"), {}, r"`y` is an object of type str"),
    "length": (
        lambda c, x: (c, x),
        {"length": 4},
        r"shapes are \(3,\) and `length` is 4",
    ),
    "absurd length": (
        lambda c, x: (c, x),
        {"xs": None, "length": 10**12},
        r"most 2\*\*29",
    ),
    "no length": (lambda c, x: (c, x), {"xs": None}, r"no `xs` to scan over"),
    "list": (lambda c, x: (c, x), {"xs": [1, 2]}, r"Stack a list"),
    "unroll": (lambda c, x: (c, x), {"unroll": -1}, r"`unroll` takes whole numbers"),
    "inverse": (lambda c, x: (c, x), {"inverse": 3}, r"`inverse` must be callable"),
    "memory": (lambda c, x: (c, x), {"memory": 10}, r"`memory` must be a strategy"),
    "bad inverse": (
        lambda c, x: (c, x),
        {"inverse": lambda c, x, y: (c, x)},
        r"`inverse` took",
    ),
}


@pytest.mark.parametrize("name", BAD)
def test_a_mistake_is_named_at_the_first_step(backend, name):
    (f, options, message), x = (
        BAD[name],
        backend.trainable(backend.arrays(X, "float32")),
    )
    calls = []

    def counted(*args):
        calls.append(None)
        return f(*args)

    with pytest.raises((TypeError, ValueError), match=message):
        rc.scan(counted, {"a": x, "b": x}, **{"xs": x} | options)
    assert len(calls) <= 1


def packed_gradients(backend, size):
    """Pressures in Pa, and a fraction that relaxes: with an inverse, and without."""
    xp, small = backend.xp, np.arange(size) == size - 1
    x, mask = backend.arrays((np.where(small, 1e-3, 1e5), 1.0 * small), "float32")

    def loss(rate, inverts):
        def f(x, _):
            return x - rate * mask * (x - 2e-3), x * x

        def undo(x, *_):
            return (x - rate * mask * 2e-3) / (1 - rate * mask)

        return xp.sum(
            rc.scan(f, x, length=100, inverse=undo if inverts else None)[1][:, -1]
        )

    rate = backend.arrays(0.2, "float32")
    return [
        backend.gradients(partial(loss, inverts=own), rate) for own in (True, False)
    ]


@pytest.mark.parametrize("size", [2, 20, 2000])
def test_a_small_quantity_beside_a_large_one_is_repaired(backend, size):
    assert_close(*packed_gradients(backend, size), 1e-4)


@pytest.mark.parametrize("name", ["default", "slots", "inverse"])
def test_a_diagnostic_that_the_loss_does_not_read_is_not_differentiated(backend, name):
    """From rest its slope is infinite."""
    xp, options = backend.xp, STRATEGIES[name]
    options = options | ({"inverse": lambda c, *_: c} if "inverse" in options else {})

    def loss(k):
        def f(carry, _):
            v, path = carry
            return (v + k, path + xp.sqrt(v * v)), None

        return rc.scan(f, (0 * k, 0 * k), length=9, **options)[0][0]

    assert backend.gradients(loss, backend.arrays(0.5)) == (9,)


def test_check_and_plan_take_a_loop(backend):
    xp, x = backend.xp, backend.arrays(X)
    loop = partial(rc.scan, lambda x, _: (xp.sin(x), x), length=9)
    right, wrong = (
        rc.check(partial(loop, inverse=undo), x)
        for undo in (lambda c, _, y: y, lambda c, *_: c)
    )
    assert (right.ok, right.repairs, wrong.ok, wrong.repairs) == (True, 0, True, 9)
    until = partial(
        rc.while_loop,
        lambda x: xp.sum(x * x) < 9,
        lambda x: x * (1.5 + xp.sin(x) / 4),
        max_steps=50,
    )
    assert rc.check(until, x).ok
    for each in loop, until:
        assert "recomputed" in repr(rc.plan(each, x, memory=rc.Checkpoint(2)))
