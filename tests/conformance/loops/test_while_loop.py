"""`while_loop` gives what a Python loop does, in a time that follows the steps taken."""

from functools import partial

import numpy as np
import pytest

import revcore as rc
from tests.harness import ROUNDING, assert_close

X = np.array([0.3, 0.9])


def body(xp, k, carry):
    dt = 0.05 + xp.sum(carry["x"] ** 2) / 50
    return {
        "t": carry["t"] + dt,
        "x": carry["x"] + dt * xp.cos(k * carry["x"] + carry["t"]),
    }


def ours(xp, end, k, x, **options):
    last = rc.while_loop(
        lambda c: c["t"] < end, partial(body, xp, k), {"t": 0.0, "x": x}, **options
    )
    return xp.sum(last["x"] ** 2) * last["t"]


def reference(end, k, x):
    """The gradient, by the complex step."""

    def value(k, x):
        carry = {"t": 0j, "x": x}
        while carry["t"].real < end:
            carry = body(np, k, carry)
        return (np.sum(carry["x"] ** 2) * carry["t"]).imag * 1e30

    return np.array(value(k + 1e-30j, x)), np.array(
        [value(k, x + 1e-30j * e) for e in np.eye(2)]
    )


@pytest.mark.parametrize(
    "memory",
    [
        None,
        rc.Store(),
        rc.Reverse(),
        *map(rc.Checkpoint, (1, 2, 6)),
        rc.Checkpoint(4, offload="host"),
        rc.Budget("20kB"),
    ],
    ids=str,
)
def test_any_number_of_steps_gives_the_plain_gradient(backend, memory):
    loss, inputs = (
        partial(ours, backend.xp, max_steps=64, memory=memory),
        backend.arrays((2.0, X)),
    )
    gradients = lambda end: backend.gradients(partial(loss, end), *inputs)  # noqa: E731
    if backend.name == "jax":
        import jax

        from tests.harness.on_jax import quick_compile

        compiled = jax.jit(jax.grad(loss, (1, 2)), compiler_options=quick_compile())
        gradients = lambda end: backend.numpy(compiled(end, *inputs))  # noqa: E731
    for end in (0.0, 0.01, 0.2, 0.5, 1.0, 1.7, 3.2):
        assert_close(gradients(end), reference(end, 2.0, X), ROUNDING["float64"])


def counting(backend, steps, log, **options):
    def loss(x):
        step = backend.spy(backend.xp.sin, log)
        last = rc.while_loop(
            lambda c: c[0] < steps, lambda c: (c[0] + 1, step(c[1])), (0, x), **options
        )
        return backend.xp.sum(last[1] ** 2)

    return backend.gradients(loss, backend.arrays(X))[0]


def test_time_follows_the_steps_taken(backend):
    counting(backend, 10, log := [], max_steps=100_000)
    assert 10 < len(log) <= 30


def test_few_slots_and_many_steps_take_few_evaluations(backend):
    counting(backend, 500, log := [], max_steps=4096, memory=rc.Checkpoint(10))
    assert len(log) <= 7 * 500  # A known length takes 4.3 for each step.


@pytest.mark.parametrize("memory", [None, rc.Store()], ids=str)
def test_running_out_of_steps_is_an_error(backend, memory):
    assert np.isfinite(counting(backend, 5, [], max_steps=5, memory=memory)).all()
    with pytest.raises(
        (RuntimeError, ValueError), match="still holds after `max_steps=5`"
    ):
        counting(backend, 6, [], max_steps=5, memory=memory)


def test_or_else_it_gives_nan(backend):
    assert np.isnan(
        counting(backend, 6, [], max_steps=5, memory=rc.Checkpoint(on_drift="nan"))
    ).all()


def test_progress(backend):
    heard = []
    counting(backend, 5, [], max_steps=9, progress=lambda *args: heard.append(args))
    assert heard == [(i, False) for i in range(5)] + [(4 - i, True) for i in range(5)]


def test_a_body_that_does_not_repeat_itself_is_noticed(backend):
    draws, xp = np.random.default_rng(0), backend.xp

    def body(c):
        return c[0] + 1, xp.sin(c[1] * (1 + backend.from_host(draws.random, c[1])))

    def loss(x):
        return xp.sum(rc.while_loop(lambda c: c[0] < 5, body, (0, x), max_steps=9)[1])

    with backend.raises_drift("its replay differs"):
        backend.gradients(loss, backend.arrays(X, "float32"))


def test_it_nests_with_scan(backend):
    xp = backend.xp

    def loss(k, x):
        def outer(x, _):
            def inner(c):
                return c[0] + 1, rc.scan(
                    lambda x, _: (xp.sin(k * x), None), c[1], length=3
                )[0]

            return rc.while_loop(lambda c: c[0] < 2, inner, (0, x), max_steps=9)[
                1
            ], None

        return xp.sum(rc.scan(outer, x, length=3)[0])

    def plain(k, x):
        for _ in range(18):
            x = xp.sin(k * x)
        return xp.sum(x)

    got, want = (backend.gradients(f, *backend.arrays((1.1, X))) for f in (loss, plain))
    assert_close(got, want, ROUNDING["float64"])


@pytest.mark.parametrize(
    ("cond", "body", "most", "message"),
    [
        (lambda x: x < 1, lambda x: x, 3, "`cond` returned .* boolean scalar"),
        (lambda x: x[0], lambda x: x, 3, "`cond` returned .* boolean scalar"),
        (lambda x: x[0] < 1, lambda x: x[1:], 3, r"went into `body`.*\(2,\).*\(1,\)"),
        (lambda x: x[0] < 1, lambda x: x, 1e3, "`max_steps` takes whole numbers"),
        (lambda x: x[0] < 1, None, 3, "`body` must be callable"),
    ],
)
def test_a_mistake_is_named(backend, cond, body, most, message):
    with pytest.raises(TypeError, match=message):
        rc.while_loop(cond, body, backend.arrays(X), max_steps=most)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("memory", "growth"), [(None, 3.5), (rc.Checkpoint(4), 1.1)], ids=str
)
def test_memory_at_ten_times_the_steps(backend, memory, growth):
    xp, inputs = backend.xp, backend.arrays((0.1, np.linspace(0, 1, 2**14)), "float32")

    def loss(steps, k, x):
        def body(c):
            return c[0] + 1, c[1] + k * xp.sin(c[1])

        return xp.sum(
            rc.while_loop(
                lambda c: c[0] < steps, body, (0, x), max_steps=steps, memory=memory
            )[1]
        )

    short, long = (backend.peak(partial(loss, n), *inputs) for n in (20, 200))
    assert long <= growth * short
