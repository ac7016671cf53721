"""Random lists of steps agree with an interpreter that knows nothing of revcore."""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import revcore as rc
from tests.conformance.models import mlp, normal, score, weights
from tests.harness import assert_close

STREAMS, WEIGHTS = 3, 3
index = st.integers(0, STREAMS - 1)
weight = st.integers(0, WEIGHTS - 1)

instructions = st.one_of(
    st.tuples(
        st.just("add"), index, st.sets(st.integers(1, STREAMS - 1), min_size=1), weight
    ),
    st.tuples(st.just("add"), index, st.just({1}), weight),
    st.tuples(st.just("affine"), index, st.just({2}), weight),
    st.tuples(st.just("rotate")),
    st.tuples(st.just("scale"), weight),
    st.tuples(st.just("layer"), weight),
    st.tuples(st.just("tick")),
    st.tuples(st.just("phase"), index),
    st.tuples(st.just("measure"), index),
)
programs = st.lists(
    instructions
    | st.tuples(
        st.just("repeat"),
        st.lists(instructions, min_size=1, max_size=2),
        st.integers(0, 3),
    ),
    min_size=1,
    max_size=5,
)
strategies = st.sampled_from(
    [
        rc.Reverse(),
        rc.Reverse(),
        rc.Reverse(every=2),
        rc.Reverse(slots=1),
        rc.Reverse(slots=3),
        rc.Store(),
        rc.Checkpoint(),
        rc.Checkpoint(6),
    ]
)


def reads(target, offsets):
    return [(target + offset) % STREAMS for offset in sorted(offsets)]


def branch(xp, w, *xs):
    return mlp(xp, w, sum((i + 1) * x for i, x in enumerate(xs)))


def scale_and_shift(xp, w, x):
    return 0.2 * mlp(xp, w, x), mlp(xp, w, -2 * x)


def scale(xp, w, power, state):
    return (state[0] * xp.exp(power * w[1][0]), *state[1:])


def layer(xp, w, state):
    return (mlp(xp, w, state[0] * state[1]), *state[1:])


def phase(xp, x, tick):
    return xp.exp(1j * x) * xp.astype(tick % 3, x.dtype)


def measure(xp, wave):
    return xp.sin(xp.real(wave) - xp.imag(wave) / 2)


def interpret(xp, ws, program, state):
    """The state is three real streams, a complex one and a counter."""
    for kind, *args in program:
        state = list(state)
        if kind == "tick":
            state[4] = state[4] + 1
        elif kind == "phase":
            state[3] = state[3] + phase(xp, state[args[0]], state[4])
        elif kind == "measure":
            state[args[0]] = state[args[0]] + measure(xp, state[3])
        elif kind == "add":
            target, offsets, w = args
            state[target] = state[target] + branch(
                xp, ws[w], *(state[i] for i in reads(target, offsets))
            )
        elif kind == "affine":
            target, offsets, w = args
            log_scale, shift = scale_and_shift(
                xp, ws[w], state[reads(target, offsets)[0]]
            )
            state[target] = state[target] * xp.exp(log_scale) + shift
        elif kind == "rotate":
            state = [*state[1:3], state[0], *state[3:]]
        elif kind == "scale":
            state = scale(xp, ws[args[0]], 1, state)
        elif kind == "layer":
            state = layer(xp, ws[args[0]], state)
        else:
            state = interpret(xp, ws, args[0] * args[1], state)
    return tuple(state)


def step(xp, ws, kind, *args):
    if kind == "tick":
        return rc.Coupling(partial(xp.asarray, 1), update=4, reads=[])
    if kind == "phase":
        return rc.Coupling(partial(phase, xp), update=3, reads=[args[0], 4])
    if kind == "measure":
        return rc.Coupling(partial(measure, xp), update=args[0], reads=[3])
    if kind in ("add", "affine"):
        target, offsets, w = args
        fn, combine = (
            (branch, rc.add) if kind == "add" else (scale_and_shift, rc.affine)
        )
        return rc.Coupling(
            partial(fn, xp, ws[w]), combine, update=target, reads=reads(target, offsets)
        )
    if kind == "rotate":
        return rc.Rearrange(
            lambda s: (*s[1:3], s[0], *s[3:]), lambda s: (s[2], *s[:2], *s[3:])
        )
    if kind == "scale":
        return rc.Bijection(
            *(partial(scale, xp, ws[args[0]], power) for power in (1, -1))
        )
    if kind == "layer":
        return rc.Layer(partial(layer, xp, ws[args[0]]))
    return rc.Repeat(
        lambda _: [step(xp, ws, *inner) for inner in args[0]], length=args[1]
    )


@pytest.mark.slow
def test_random_programs_match_the_interpreter(backend):
    xp = backend.xp
    inputs = backend.arrays((weights(WEIGHTS), tuple(normal(3, *[(2, 6)] * STREAMS))))

    # Each JAX example is a compilation.
    @settings(max_examples=150 if backend.name == "torch" else 10)
    @given(programs, strategies, st.booleans())
    def law(program, memory, exact):
        def loss(run, ws, state):
            *reals, wave, _ = run(ws, (*state, 1j * state[0], xp.asarray(1)))
            return score(xp, (*reals, measure(xp, wave)))

        def run(ws, state):
            steps = [step(xp, ws, *instruction) for instruction in program]
            return rc.forward(steps, state, memory=memory, exact=exact)

        plain = partial(loss, lambda ws, state: interpret(xp, ws, program, state))
        want = backend.gradients(plain, *inputs)
        # Up to thirty steps, some of which stretch what an inverse must shrink again.
        assert_close(backend.gradients(partial(loss, run), *inputs), want, 1e-11)

    law()
