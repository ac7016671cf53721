"""Flax Linen modules have their variables and their keys threaded, from `init` on."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import revcore as rc
from revcore.flax import LinenSequential
from tests.conformance.models import normal, plain_couplings, score
from tests.harness import ROUNDING, assert_close
from tests.harness.on_jax import quick_compile
from tests.jax.replay.test_sharding import mesh

quick_jit = partial(jax.jit, compiler_options=quick_compile())
STATE = tuple(jnp.asarray(x, "float32") for x in normal(0, (8, 4), (8, 4)))
RNGS = {"params": jax.random.key(0), "dropout": jax.random.key(1)}


class Block(nn.Module):
    rate: float = 0.3

    @nn.compact
    def __call__(self, x, train=True):
        x = nn.BatchNorm(not train)(nn.Dense(4, use_bias=False)(x))
        return nn.Dropout(self.rate)(jnp.tanh(x), deterministic=not train)


class Host(nn.Module):
    """Runs `code` as its compact method."""

    code: Callable

    @nn.compact
    def __call__(self, state):
        return self.code(state)


def step(model, variables=None, **keywords):
    """The variables from `init`, and one step's gradients and new variables."""
    variables = variables or quick_jit(model.init)(RNGS, STATE)

    def loss(params):
        given = {"params": params, "batch_stats": variables["batch_stats"]}
        out, new = model.apply(
            given, STATE, rngs=RNGS, mutable=["batch_stats", "losses"], **keywords
        )
        return score(jnp, out) + sum(jax.tree.leaves(new.get("losses"))), new

    return variables, *quick_jit(jax.grad(loss, has_aux=True))(variables["params"])


def couple(branches, state):
    return rc.forward(rc.alternate(branches), state)


class WithSetup(nn.Module):
    def setup(self):
        self.block = Block()

    def __call__(self, x):
        self.sow("losses", "size", jnp.mean(x**2))
        return self.block(x)


@pytest.mark.slow
def test_a_list_draws_the_keys_of_the_plain_loop():
    def code(run, state):
        shared, chain = WithSetup(), nn.Sequential([Block(), nn.Dense(4)])
        a, b = run([shared, partial(Block(), train=True), chain, shared], state)
        return shared(a), b

    got, want = (step(Host(partial(code, run))) for run in (couple, plain_couplings))
    assert_close(got, want, ROUNDING["float32"])


@pytest.mark.slow
def test_tied_under_repeat():
    def code(state):
        f, g = Block(0.0), Block(0.0)
        return rc.forward(rc.Repeat(lambda _: rc.alternate([f, g]), length=3), state)

    want = step(
        Host(lambda state: plain_couplings([Block(0.0), Block(0.0)] * 3, state))
    )
    assert_close(step(Host(code)), want, ROUNDING["float32"])


@pytest.mark.slow
def test_stacked_under_repeat():
    def code(state):
        return rc.forward(
            rc.Repeat(rc.alternate, [Block(0.0), Block(0.0)], length=3), state
        )

    def unstack(tree):
        if "Block_0" not in tree:
            return {name: unstack(part) for name, part in tree.items()}
        return {
            f"Block_{i}": jax.tree.map(lambda x, i=i: x[i // 2], tree[f"Block_{i % 2}"])
            for i in range(6)
        }

    got = list(map(unstack, step(Host(code))))
    kernels = [
        block["Dense_0"]["kernel"].tobytes() for block in got[0]["params"].values()
    ]
    assert len(set(kernels)) == 6
    want = step(
        Host(lambda state: plain_couplings([Block(0.0) for _ in range(6)], state)),
        got[0],
    )
    assert_close(got, list(want), ROUNDING["float32"])


class Mask(nn.Module):
    @nn.compact
    def __call__(self, x):
        mask = nn.Dropout(0.5, deterministic=False)(jnp.ones_like(x))
        return jnp.sin(x) * mask, mask


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.slow
def test_each_pass_has_its_own_dropout_mask_and_replays_it(tied):
    def code(state):
        mask = Mask()

        def body(x):
            return [rc.Coupling(x or mask, update=i, has_aux=True) for i in (0, 1)]

        return rc.run(rc.Repeat(body, None if tied else mask, length=3), state)

    def loss(state):
        result = Host(code).apply({}, state, rngs=RNGS)
        return score(jnp, result.state), result.aux

    got, masks = quick_jit(jax.grad(loss, has_aux=True))(STATE)
    masks = [np.asarray(masks[j][i]) for i in range(3) for j in range(2)]
    assert len({mask.tobytes() for mask in masks}) == 6
    fs = [lambda x, mask=mask: jnp.sin(x) * mask for mask in masks]
    assert_close(
        got,
        quick_jit(jax.grad(lambda s: score(jnp, plain_couplings(fs, s))))(STATE),
        ROUNDING["float32"],
    )


@pytest.mark.parametrize(
    "hidden",
    [Block(0.0), nn.Dropout(0.5, deterministic=False)],
    ids=["variables", "keys"],
)
def test_a_stateful_module_in_a_lambda_is_refused(hidden):
    def code(state):
        module = hidden.copy(name="hidden")
        return couple([Block(), lambda x: module(x)], state)

    with pytest.raises(TypeError, match=r"Step 1.*hidden in a lambda.*partial"):
        step(Host(code))


def test_a_stateless_module_in_a_lambda_is_fine():
    def code(run, state):
        return run([Block(), lambda x: nn.Dense(4)(x)], state)

    got, want = (step(Host(partial(code, run))) for run in (couple, plain_couplings))
    assert_close(got, want, ROUNDING["float32"])


def test_a_module_made_in_the_body_of_a_repeat_is_refused():
    model = Host(
        lambda state: rc.forward(
            rc.Repeat(lambda _: rc.alternate([Block()]), length=2), state
        )
    )
    with pytest.raises(TypeError, match=r"Step 0.*Create the module outside"):
        jax.eval_shape(model.init, RNGS, STATE)


def call(block, x, train=True):
    return block(x, train)


@pytest.mark.slow
@pytest.mark.parametrize("train", [True, False])
def test_sequential_adopts_its_modules_under_stable_names(train):
    def plain(state):
        fs = [Block(name="branch_0"), Block(name="branch_1_0")]
        return plain_couplings([partial(f, train=train) for f in fs], state)

    model = LinenSequential(rc.alternate([Block(), partial(call, Block())]))
    got = step(model, train=train)
    assert list(got[0]["params"]) == ["branch_0", "branch_1_0"]
    assert_close(got, step(Host(plain)), ROUNDING["float32"])


@pytest.mark.slow
def test_sequential_stacks_splits_and_inverts():
    model = LinenSequential(
        rc.Repeat(rc.alternate, [nn.Dense(4), nn.Dense(4)], length=2), split_axis=1
    )
    x = jnp.concat(STATE, axis=1)
    variables = model.init(RNGS, x)
    assert variables["params"]["xs_0_1"]["kernel"].shape == (2, 4, 4)
    back = model.apply(variables, model.apply(variables, x), method="inverse")
    assert_close(back, x, ROUNDING["float32"])


def test_stacked_parameters_keep_their_partitioning():
    init = nn.with_partitioning(nn.initializers.lecun_normal(), ("x", None))
    branches = [nn.Dense(4, use_bias=False, kernel_init=init) for _ in range(2)]
    model, x = (
        rc.flax.LinenSequential(rc.Repeat(rc.alternate, branches, length=3)),
        jnp.ones((2, 4)),
    )
    variables = model.init(jax.random.key(0), x, x)
    assert (
        jax.tree.leaves(nn.get_partition_spec(variables))
        == [jax.P(None, "x", None)] * 2
    )
    want = model.apply(nn.unbox(variables), x, x)
    # As an earlier release stored them.
    stored = nn.meta.remove_axis(variables, 0, {nn.PARTITION_NAME: None})
    with jax.set_mesh(mesh()):
        for own in variables, stored:
            got, after = jax.jit(partial(model.apply, mutable=True))(own, x, x)
            assert_close(jax.device_get(got), jax.device_get(want), 1e-6)
            assert jax.tree.structure(after) == jax.tree.structure(own)


def test_it_is_a_sequence_of_its_steps():
    model = LinenSequential(rc.alternate([nn.Dense(4) for _ in range(4)]))
    assert (len(model), [step.update for step in model[1:]]) == (4, [1, 0, 1])
    bound = model.bind(model.init(jax.random.key(0), *STATE))
    assert_close(
        plain_couplings([step.branch for step in bound], STATE), bound(*STATE), 1e-5
    )
