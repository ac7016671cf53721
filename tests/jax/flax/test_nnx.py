"""Flax NNX modules have their state and their keys threaded."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import revcore as rc
from revcore.flax import Sequential
from tests.conformance.models import normal, plain_couplings, score
from tests.harness import ROUNDING, assert_close
from tests.harness.on_jax import quick_compile

strategies = pytest.mark.parametrize(
    "memory",
    [rc.Reverse(), rc.Store(), rc.Checkpoint(3)],
    ids=lambda m: type(m).__name__,
)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(4, 4, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x, gain=1.0):
        return gain * self.dropout(jnp.tanh(self.norm(self.linear(x))))


def blocks(count):
    return nnx.List(Block(nnx.Rngs(i)) for i in range(count))


def state():
    return tuple(jnp.asarray(x, "float32") for x in normal(0, (8, 4), (8, 4)))


def step(model, run):
    """The gradients of one step, and all of the model's state after it."""
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, rest):
        model = nnx.merge(graph, params, rest, copy=True)
        return score(jnp, run(model)), nnx.state(
            model, nnx.Not((nnx.Param, nnx.RngKey))
        )

    result = jax.jit(jax.grad(loss, has_aux=True), compiler_options=quick_compile())(
        params, rest
    )
    return jax.tree.leaves(result)


def agree(model, run, plain):
    assert_close(step(model, run), step(model, plain), ROUNDING["float32"])


def doubled(block, x):
    return 2 * block(x)


@pytest.mark.slow
@strategies
def test_in_a_list(memory):
    def branches(m):
        return [m[0], partial(doubled, m[1]), m[0].__call__]

    def run(m):
        return rc.forward(
            [
                rc.alternate(branches(m)),
                rc.Layer(partial(lambda f, s: f(s[0]) * s[1], m[1])),
            ],
            state(),
            memory=memory,
        )

    def plain(m):
        a, b = plain_couplings(branches(m), state())
        return m[1](a) * b

    agree(blocks(2), run, plain)


@pytest.mark.slow
@strategies
def test_tied_under_repeat(memory):
    def run(m):
        inner = rc.Repeat(lambda _: rc.alternate([m[0], m[1]]), length=2)
        return rc.forward(
            [rc.Repeat(lambda _: inner, length=2), rc.alternate([m[1]])],
            state(),
            memory=memory,
        )

    agree(blocks(2), run, lambda m: plain_couplings([*list(m) * 4, m[1]], state()))


def stacked(*modules):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *modules)


@pytest.mark.slow
@strategies
def test_stacked_under_repeat(memory):
    def run(m):
        twice = [rc.Repeat(rc.alternate, list(m))] * 2
        return rc.forward(twice, state(), memory=memory)

    fs = blocks(6)
    got = step(nnx.List([stacked(*fs[::2]), stacked(*fs[1::2])]), run)
    want = step(fs, lambda m: plain_couplings(list(m) * 2, state()))
    # Each block has three parameters, and then three other variables.
    halves = want[:18], want[18:]
    want = [
        jnp.stack(half[3 * j + k :: 6])
        for half in halves
        for j in range(2)
        for k in range(3)
    ]
    assert_close(got, want, ROUNDING["float32"])


def test_a_stateful_module_in_a_lambda_is_refused_and_a_stateless_one_is_not():
    (block,) = blocks(1)
    steps = rc.alternate([jnp.sin, lambda x: block(x)])
    with pytest.raises(TypeError, match=r"Step 1.*hidden in a lambda.*partial"):
        rc.forward(steps, state())
    block.eval()
    assert_close(
        rc.forward(steps, state()), plain_couplings([jnp.sin, block], state()), 1e-6
    )


def test_a_module_that_creates_a_variable_is_refused():
    class Sowing(nnx.Module):
        def __call__(self, x):
            self.seen = nnx.Intermediate(x)
            return x

    with pytest.raises(TypeError, match=r"Step 0.*`seen`.*has_aux"):
        rc.forward(rc.alternate([Sowing()]), state())


def test_a_loss_that_a_module_adds_up_gets_its_gradient():
    class Penalised(nnx.Module):
        def __init__(self):
            self.w, self.penalty = (
                nnx.Param(jnp.arange(4.0)),
                nnx.Variable(jnp.zeros(())),
            )

        def __call__(self, x):
            self.penalty[...] += jnp.sum(jnp.sin(x * self.w))
            return jnp.tanh(x * self.w)

    def run(m):
        rc.forward(
            [rc.alternate([m, m]), rc.Repeat(lambda _: rc.alternate([m, m]), length=2)],
            state(),
        )
        return m.penalty[...] / 100

    def plain(m):
        plain_couplings([m] * 6, state())
        return m.penalty[...] / 100

    agree(Penalised(), run, plain)


def test_sequential_owns_its_modules_and_routes_keywords():
    def make():
        f, g = blocks(2)
        return Sequential(rc.alternate([f, partial(doubled, g)]), split_axis=-1)

    x = jnp.concat(state(), axis=-1)

    def plain(seq):
        f, g = seq.steps[0]["branch"], seq.steps[1]["branch"][0]
        return jnp.concat(
            plain_couplings([partial(f, gain=3.0), partial(doubled, g)], state()),
            axis=-1,
        )

    agree(make(), lambda seq: seq(x, gain=3.0), plain)
    with pytest.raises(TypeError, match="'gian', which none"):
        make()(x, gian=3.0)
    seq = nnx.clone(make())
    seq.eval()
    assert_close(seq.inverse(nnx.jit(lambda seq: seq(x))(seq)), x, ROUNDING["float32"])


def test_sequential_state_paths_are_a_stored_format():
    linear = partial(nnx.Linear, 4, 4, use_bias=False, rngs=nnx.Rngs(0))
    seq = Sequential(
        rc.alternate([linear(), partial(doubled, linear())]),
        rc.Repeat(rc.Layer, stacked(linear(), linear())),
    )
    assert [path for path, _ in nnx.to_flat_state(nnx.state(seq))] == [
        ("steps", 0, "branch", "kernel"),
        ("steps", 1, "branch", 0, "kernel"),
        ("steps", 2, "xs", "kernel"),
    ]


@pytest.mark.slow
def test_check_leaves_the_modules_alone():
    fs = blocks(2)
    before = jax.tree.leaves(nnx.state(fs, nnx.Not(nnx.RngKey)))
    assert rc.check(rc.Repeat(lambda _: rc.alternate(list(fs)), length=2), state()).ok
    assert_close(jax.tree.leaves(nnx.state(fs, nnx.Not(nnx.RngKey))), before, 0)


def test_a_dict_goes_through_by_its_keys():
    (e, h), (f, g) = state(), (nnx.Linear(4, 4, rngs=nnx.Rngs(i)) for i in range(2))
    model = Sequential([rc.Coupling(f, update="E"), rc.Coupling(g, update="H")])
    want = dict(zip("EH", plain_couplings([f, g], (e, h)), strict=True))
    assert_close(model({"H": h, "E": e}), want, ROUNDING["float32"])


class Builder(nnx.Module):
    def __init__(self):
        self.gain = nnx.Param(jnp.ones(()))
        self.own = self.reversible()

    def branch(self, x):
        return self.gain * x

    def reversible(self):
        return rc.flax.Sequential(rc.alternate([self.branch]))


def test_it_says_so_if_it_does_not_own_the_module_that_built_it():
    builder, x = Builder(), jnp.ones(2)
    assert builder.own(x, x)[0][0] == 2
    with pytest.warns(RuntimeWarning, match="does not own that module"):
        builder.reversible()(x, x)


def test_it_is_a_sequence_of_its_steps():
    fs, x = [nnx.Linear(2, 2, rngs=nnx.Rngs(i)) for i in range(4)], jnp.ones(2)
    model = rc.flax.Sequential(rc.alternate(fs))
    assert (len(model), model[-1].branch, [step.branch for step in model]) == (
        4,
        fs[3],
        fs,
    )
    assert_close(model[2:](model[:2](x, x)), model(x, x), 1e-6)
