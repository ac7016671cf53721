"""Each element of a result, and of a gradient, is as good as the plain loop's.

The truth is that loop in NumPy's float64, differentiated by hand. Its elements do not
interact, so each has a size of its own by which to judge it.
"""

import functools
from functools import partial

import numpy as np
import pytest
from array_api_compat import array_namespace
from hypothesis import given, settings
from hypothesis import strategies as st

import revcore as rc
from tests.benchmarks import simulation
from tests.harness import assert_close

COUNT, PASSES = 12, 24
# Each kink is at zero, and has a slope of its own exactly there.
SLOPES = 0.25, 1.0, -0.5


def kinked(xp, x):
    below, at, above = SLOPES
    return x * xp.where(x > 0, above, xp.where(x < 0, below, at))


def one_pass(xp, k, damping, a, b, kick):
    a = damping * a + k * b + kick
    return a, b + k * kinked(xp, a)


def plain(xp, k, a, b, damping, kicks, _):
    for kick in kicks:
        a, b = one_pass(xp, k, damping, a, b, kick)
    return a, b


def by_couplings(xp, k, a, b, damping, kicks, _, rolled=True, **options):
    def body(kick):
        return rc.alternate([lambda b: k * b + kick, lambda a: k * kinked(xp, a)])

    steps = rc.Repeat(body, kicks) if rolled else list(map(body, kicks[:6]))
    return rc.forward(steps, (a, b), **options)


def by_scan(xp, k, a, b, damping, kicks, mistake):
    def undo(carry, kick, _):
        b = carry[1] - k * kinked(xp, carry[0])
        return (carry[0] - k * b - kick) / damping * mistake, b

    def step(carry, kick):
        return one_pass(xp, k, damping, *carry, kick), None

    return rc.scan(step, (a, b), kicks, inverse=undo)[0]


WAYS = {
    "exact": by_couplings,
    "exact, listed": partial(by_couplings, rolled=False),
    "floating": partial(by_couplings, exact=False),
    "floating, listed": partial(by_couplings, rolled=False, exact=False),
    "inverse": by_scan,
}


def truth(k, a, b, damping, kicks, _):
    """`a + b` and its derivatives by `k`, `a` and `b`; and the sizes of their terms."""
    found = []
    for size in (lambda x: x), np.abs:
        x, y = a, b
        u, v = (
            np.stack([size(z), 0 * z, 0 * z + i, 0 * z + 1 - i])
            for z, i in ((a, 1), (b, 0))
        )
        for kick in kicks:
            u = damping * u + size(k) * v
            u[0] += size(kick)
            u[1] += v[0]
            x, y = one_pass(np, k, damping, x, y, kick)
            slope = size(np.choose(np.sign(x).astype(int) + 1, SLOPES))
            v = v + size(k) * slope * u
            v[1] += slope * u[0]
        found.append(u + v)
    return found


def results(backend, run, k, a, b, *rest):
    def loss(*weights):
        return backend.xp.sum(sum(run(backend.xp, *weights, *rest)))

    if backend.name == "torch":
        value = sum(run(backend.xp, k, a, b, *rest))
        return np.stack([backend.numpy(value), *backend.gradients(loss, k, a, b)])
    return np.stack(compiled(run)(k, a, b, *rest))


@functools.cache
def compiled(run):
    import jax

    from tests.harness.on_jax import quick_compile

    def both(k, a, b, *rest):
        value, pull = jax.vjp(lambda *w: sum(run(jax.numpy, *w, *rest)), k, a, b)
        return value, *pull(jax.numpy.ones_like(value))

    return jax.jit(both, compiler_options=quick_compile())


def each(element):
    return st.lists(element, min_size=COUNT, max_size=COUNT).map(np.array)


@st.composite
def problems(draw, way):
    """Some elements rest, some grow, and a kick may lift any by many orders at once."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    orders = draw(st.sampled_from([0, 6, 30]))
    sizes = 10.0 ** rng.uniform(-orders, 0, COUNT) * 10.0 ** draw(st.integers(0, 8))
    a, b = sizes * rng.normal(size=(2, COUNT)) * (rng.random((2, COUNT)) > 0.25)
    k = rng.choice(draw(st.sampled_from([[0.1], [0.05, -0.5, 3.0]])), COUNT)
    kicks = np.zeros((6 if "listed" in way else PASSES, COUNT))
    for _ in range(draw(st.integers(0, 4))):
        lift = 10.0 ** rng.choice([0, 5, 20])
        i = rng.integers(COUNT)
        kicks[rng.integers(len(kicks)), i] = min(lift * sizes[i], 1e8)
    damping, mistake = np.ones((2, COUNT))
    if way == "inverse":
        damping[rng.integers(COUNT)] = draw(st.sampled_from([1, 0.9, 0.3]))
        mistake[rng.integers(COUNT)] = draw(st.sampled_from([1, 1.03, -1]))
    return [x.astype("float32") for x in (k, a, b, damping, kicks, mistake)]


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_each_element_is_as_good_as_the_plain_loops(backend, way):
    @settings(max_examples=40)
    @given(problems(way))
    def law(problem):
        want, sizes = truth(*(x.astype("float64") for x in problem))
        inputs = backend.arrays(problem, "float32")
        ours, theirs = (
            np.abs(results(backend, run, *inputs) - want) for run in (WAYS[way], plain)
        )
        allowed = 2 * theirs + np.array([[2e-6], [1e-4], [1e-4], [1e-4]]) * sizes
        assert (ours <= allowed + 1e-36).all()

    law()


def test_a_sum_that_cancels_leaves_room_for_a_faint_value(backend):
    x, faint = backend.arrays(
        (np.array([1.0, 3e7]), np.array([1e-25, 3e-12])), "float32"
    )
    steps = [rc.Coupling(f, update=0) for f in (lambda b: -b, lambda b: faint)]
    got, _ = rc.forward(steps, (x, x))
    np.testing.assert_array_equal(backend.numpy(got), backend.numpy(faint))


@pytest.mark.parametrize("size", [3, 3000])
def test_a_mask_raises_no_alarm(backend, size):
    xp, hidden = backend.xp, np.arange(size) % 3 == 0
    x, mask = backend.arrays(
        (np.linspace(1, 2, size), np.finfo("float32").min * hidden), "float32"
    )

    def loss(x, **options):
        steps = rc.alternate([xp.sin, xp.cos, lambda b: mask, xp.exp])
        return xp.sum(rc.forward(steps, (x, x), **options)[1])

    want = backend.gradients(partial(loss, memory=rc.Store(), exact=False), x)
    assert_close(backend.gradients(loss, x), want, 1e-5)


def test_a_tiny_channel_beside_a_large_one(backend):
    x = backend.arrays(np.array([1.0, 1e-12]), "float32")
    a, _ = rc.forward(rc.Coupling(lambda b: b / 2, update=0), (x, x))
    np.testing.assert_allclose(backend.numpy(a), [1.5, 1.5e-12], rtol=1e-6)


def test_a_kink_at_an_element_far_below_the_rest(backend):
    xp, x = backend.xp, backend.arrays(np.array([1.0, 1e-12]), "float32")
    step = rc.Coupling(lambda b: xp.where(b > 0, b, 0), update=0)
    (got,) = backend.gradients(lambda b: xp.sum(rc.forward(step, (x, b))[0]), x)
    np.testing.assert_allclose(got, [1, 1])


def test_a_kink_at_a_seed_that_grows_by_twenty_orders(backend):
    xp, (seed, x) = (
        backend.xp,
        backend.arrays((np.full(3, 1e-20), np.ones(3)), "float32"),
    )
    steps = rc.alternate([lambda b: xp.where(b > 0, b, 0), lambda a: a / 3, xp.sin])
    steps += rc.alternate([xp.sin, lambda a: 1e-9 * a, xp.sin, lambda a: 1e-13 * a])

    def loss(seed, **options):
        return xp.sum(rc.forward(steps, (x, seed), **options)[0])

    want = backend.gradients(partial(loss, memory=rc.Store()), seed)
    assert_close(backend.gradients(loss, seed), want, 1e-5)


def test_a_wave_from_rest_needs_no_slots(backend):
    wave = simulation.Wave(backend.xp, 32, 1024, keep=1.0)

    def gradient(**options):
        loss = partial(wave.loss, partial(simulation.ours, **options))
        return backend.gradients(loss, wave.speed)

    got = gradient(inverse=True, memory=rc.Reverse())
    assert_close(got, gradient(), 1e-4)


KINKS = {
    "where": lambda xp, u: xp.where(u > 1, u - 1, 0),
    "mask": lambda xp, u: (u - 1) * (u > 1),
    "abs": lambda xp, u: xp.abs(u - 1),
    "clip": lambda xp, u: xp.clip(u, 1, None) - 1,
    "maximum": lambda xp, u: xp.maximum(u, xp.roll(u, 1)) - u,
}


@pytest.mark.slow
@pytest.mark.parametrize("kink", KINKS.values(), ids=KINKS)
def test_a_wave_that_rests_on_a_kink_away_from_zero(backend, kink):
    """No element is ever small, so only the sides of the kink tell the difference."""
    xp = backend.xp
    level, source, pulses = backend.arrays(
        (np.ones(32), np.eye(32)[0], np.sin(np.arange(24) / 3)), "float32"
    )

    def other(one, now, pulse):
        waves = (xp.roll(now, 1) + xp.roll(now, -1) - 2 * now) / 4
        return 2 * now - one + waves + pulse * source / 8 - kink(xp, now) / 8

    def loss(u, **options):
        def step(carry, pulse):
            return (carry[1], other(*carry, pulse)), carry[1][10]

        return xp.sum(rc.scan(step, (u, u), pulses, **options)[1] ** 2)

    def undo(carry, pulse, _):
        return other(carry[1], carry[0], pulse), carry[0]

    want = backend.gradients(partial(loss, memory=rc.Store()), level)
    assert_close(backend.gradients(partial(loss, inverse=undo), level), want, 1e-4)


def cast(x, like):
    return array_namespace(x).astype(x, like.dtype)


RESTING = {
    "one among many": (16384, 16384, lambda xp, u: xp.clip(u, 0, None)),
    "a mask that is cast": (64, 7, lambda xp, u: u * cast(u > 0, u)),
    "a tie": (64, 7, lambda xp, u: xp.amax(xp.stack([u, 0 * u], axis=-1), axis=-1)),
}


@pytest.mark.parametrize(("count", "every", "kink"), RESTING.values(), ids=RESTING)
def test_elements_that_rest_on_a_kink_and_come_back_beside_it(
    backend, count, every, kink
):
    xp, level = backend.xp, float(np.float32(0.37))
    start = np.linspace(1, 2, count)
    start[::every] = level
    a, b = backend.arrays((start, start + 20), "float32")

    def forward(state):
        return state[0] * 1.1 + 2.3, state[1] + kink(xp, state[0] - level)

    def undo(state):
        a = (state[0] - 2.3) / 1.1
        return a, state[1] - kink(xp, a - level)

    assert backend.numpy(undo(forward((a, b)))[0])[0] != level
    steps = [rc.Bijection(lambda s: s, lambda s: s), rc.Bijection(forward, undo)]
    got = backend.gradients(lambda *s: xp.sum(rc.forward(steps, s)[1]), a, b)
    assert_close(got, backend.gradients(lambda *s: xp.sum(forward(s)[1]), a, b), 1e-6)


@pytest.mark.parametrize("where", ["stream", "aux"])
@pytest.mark.parametrize(
    ("fine", "coarse", "slip"),
    [("float32", "bfloat16", 1e-3), ("float64", "float32", 1e-7)],
)
def test_a_coarse_array_loosens_no_other(backend, fine, coarse, slip, where):
    xp, start = backend.xp, np.linspace(1, 2, 64)
    x, other = backend.arrays(start, fine), backend.arrays(np.ones(4), coarse)

    def squared(state):
        new = state[0] * state[0], -state[1]
        return (new, cast(state[0], other)) if where == "aux" else new

    def undo(state, *_):
        return xp.sqrt(state[0]) * (1 + slip), -state[1]

    def loss(x):
        steps = [rc.Bijection(squared, undo, has_aux=where == "aux")] * 2
        return xp.sum(rc.run(steps, (x, x if where == "aux" else other)).state[0])

    np.testing.assert_allclose(backend.gradients(loss, x)[0], 4 * start**3, slip / 100)


@pytest.mark.parametrize("share", [0, -1], ids=["left out", "wrong sign"])
@pytest.mark.parametrize(
    ("fine", "coarse", "level"),
    [("float32", "bfloat16", 300), ("float64", "float32", 1e5)],
)
def test_a_coarse_net_hides_no_mistake_in_a_state_far_from_zero(
    backend, fine, coarse, level, share
):
    xp, like = backend.xp, backend.arrays(1.0, coarse)
    x = backend.arrays(level + np.linspace(-2, 2, 32), fine)

    def net(x):
        return cast(xp.tanh(cast(x - level, like)), x) / 50

    def loss(x, **options):
        last, _ = rc.scan(lambda x, _: (x + net(x), None), x, length=40, **options)
        return xp.sum(last)

    got = backend.gradients(partial(loss, inverse=lambda y, *_: y - share * net(y)), x)
    assert_close(got, backend.gradients(partial(loss, memory=rc.Store()), x), 1e-3)


def test_streams_of_two_precisions_need_no_repair_if_their_inverse_holds(backend):
    values = np.linspace(1, 2, 64)
    state = backend.arrays(values, "float32"), backend.arrays(values, "bfloat16")
    step = rc.Bijection(
        lambda s: (s[0] * 1.1, s[1] * 1.1), lambda s: (s[0] / 1.1, s[1] / 1.1)
    )
    assert rc.check([step] * 4, state).repairs == 0


@pytest.mark.parametrize(
    "signs",
    [[1], [-1], [1, -1], [1e-5] + 255 * [1]],
    ids=["positive", "negative", "both", "beside a trace"],
)
def test_an_inverse_that_is_a_little_off_in_a_large_state(backend, signs):
    """Its error is a millionth of the state, but the sine sees all of it."""
    xp, length = backend.xp, 20
    angles = np.linspace(200, 400, 256) * np.resize(signs, 256)
    angles = angles.astype("float32").astype("float64")
    want, x = np.ones(256), angles
    for _ in range(length):
        want, x = want * (1 + np.cos(x) / length), x + np.sin(x) / length

    def step(x, _):
        return x + xp.sin(x) / length, None

    def undo(y, *_):
        x = y
        for _ in range(6):
            x = y - xp.sin(x) / length
        return xp.where(xp.abs(x) > 1, x + 3e-4, x)

    def error(**options):
        def loss(x):
            return xp.sum(rc.scan(step, x, length=length, **options)[0])

        (got,) = backend.gradients(loss, backend.arrays(angles, "float32"))
        return np.linalg.norm(got - want)

    assert error(inverse=undo) < 6 * error(memory=rc.Store())


def test_one_mistaken_element_among_many(backend):
    xp, count = backend.xp, 100_000
    slip = np.where(np.arange(count) == 7, 1.001, 1)
    x, slip = backend.arrays((np.linspace(1, 2, count), slip), "float32")
    step = rc.Bijection(lambda x: x * x, lambda y: xp.sqrt(y) * slip)
    (got,) = backend.gradients(lambda x: xp.sum(rc.forward([step] * 2, x)), x)
    np.testing.assert_allclose(got, 4 * backend.numpy(x) ** 3, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("exact", "dtype", "kick"),
    [(True, "bfloat16", 1e14), (True, "float32", 9e12), (False, "float32", 1e5)],
)
def test_one_element_among_many_that_is_kicked_far_above_them(
    backend, exact, dtype, kick
):
    xp, count = backend.xp, 2**18
    x, kick = backend.arrays(
        (np.linspace(1.1, 2, count), kick * np.eye(1, count, 7)[0]), dtype
    )

    def loss(x, kick, **options):
        branches = [lambda b: b / 3, lambda a: a * a / 8, lambda b: kick]
        return xp.sum(
            rc.forward(rc.alternate(branches), (x, x), exact=exact, **options)[1]
        )

    got, want = (
        backend.gradients(partial(loss, memory=memory), x, kick)[0]
        for memory in (rc.Reverse(), rc.Store())
    )
    np.testing.assert_allclose(got, want, rtol=1e-5 if dtype == "float32" else 1e-2)
