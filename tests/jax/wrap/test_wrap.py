"""Nothing changes but memory."""

import dataclasses
import pickle
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from jax.experimental import io_callback

import revcore as rc
from revcore_jax._trace import analysis
from tests.harness import assert_close, relative_error
from tests.jax.wrap.models import WEIGHTS, X, compiled, deep, layer, normal, same

pytestmark = pytest.mark.usefixtures("_small_is_large")


def scaled(transform):
    """Of the loss as a function of two gains."""
    return lambda f: (
        lambda weights: transform(
            lambda s: f([(s[0] * a, s[1] * b) for a, b in weights])
        )(jnp.array([0.9, 1.1]))
    )


TRANSFORMS = {
    "value": lambda f: f,
    "grad of jit": lambda f: jax.grad(jax.jit(f)),
    "jvp": scaled(jax.jacfwd),
    "linearize": scaled(lambda f: lambda s: jax.linearize(f, s)[1](s)),
    "vmap": scaled(lambda f: lambda s: jax.vmap(jax.grad(f))(jnp.stack([s, s / 2]))),
    "hessian": scaled(jax.hessian),
    "grad of grad": scaled(lambda f: jax.grad(lambda s: jax.grad(f)(s).sum())),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_composes(name):
    fn = partial(deep, layer=partial(layer, activation=jax.nn.softplus))
    report = same(fn, WEIGHTS, under=TRANSFORMS[name], tolerance=1e-4)
    assert "Tiled f32[12,32] at models.py" in report
    assert "(3 times)" in report
    assert "Recomputed" in report


def test_other_arguments_and_results_pass_through():
    @rc.jax.wrap
    def loss(weights, rows, *, name):
        """Its own."""
        return deep(weights, X[rows > 0]), {
            "name": name,
            "count": len(rows),
            "none": None,
        }

    rows = np.arange(12)
    (got, aux), _ = jax.value_and_grad(loss, has_aux=True)(WEIGHTS, rows, name="a")
    assert_close(got, deep(WEIGHTS, X[1:]), 1e-6)
    assert aux == {"name": "a", "count": 12, "none": None}
    assert (loss.__name__, loss.__doc__) == ("loss", "Its own.")


def test_it_wraps_a_method_and_is_pickled():
    class Model:
        gain = 2

        @rc.jax.wrap
        def twice(self, x):
            return self.gain * x

    assert Model().twice(jnp.float32(3)) == 6
    assert pickle.loads(pickle.dumps(rc.jax.wrap(abs)))(jnp.int32(-3)) == 3


def test_an_eager_call_is_compiled_once_and_is_never_stale(caplog):
    gain = 1.0
    fn = lambda weights: gain * deep(weights[:1])  # noqa: E731
    gradient = jax.grad(rc.jax.wrap(fn))
    first = gradient(WEIGHTS)
    with jax.log_compiles():
        gradient(WEIGHTS)
    assert not [record for record in caplog.records if "Compiling" in record.message]
    gain = 2.0
    assert_close(gradient(WEIGHTS), jax.tree.map(lambda x: 2 * x, first), 1e-6)


def with_backward(backward):
    rule = jax.custom_vjp(lambda x: x)
    rule.defvjp(lambda x: (x, None), lambda _, g: (backward(g),))
    return rule


@pytest.mark.parametrize(
    ("backward", "verdict"),
    [
        (lambda g: jnp.clip(g, -0.01, 0.01) + 0.1, "Tiled"),
        (lambda g: g / jnp.linalg.norm(g), "independent through `custom_vjp_call`"),
    ],
    ids=["each element", "the whole"],
)
def test_a_custom_rule_is_obeyed(backward, verdict):
    own = partial(layer, activation=with_backward(backward))
    assert verdict in same(lambda w: 100 * deep(w, X[:11], own), WEIGHTS)


def test_equal_forwards_keep_their_own_rules():
    def loss(weights):
        x = X
        for i, w in enumerate(weights * 2):
            x = layer(x, w, with_backward(lambda g, i=i: g * i))
        return x.sum()

    assert "Tiled" in same(loss, WEIGHTS)


def test_a_rule_that_closes_over_a_traced_array_is_left_to_jax():
    def loss(weights):
        count = jnp.sum(weights[0][0] > 0)
        own = partial(layer, activation=with_backward(lambda g: g / count))
        return deep(weights, layer=own)

    assert "closes over a traced array" in same(loss, WEIGHTS)


def test_what_has_no_gradient_is_not_differentiated():
    def loss(weights, data):
        x, flags, size = X, jnp.sin(data), 0.0
        for w in weights * 2:
            size += jnp.sqrt(jnp.sum(0 * x))
            x = layer(x, w) + lax.while_loop(
                lambda y: y.max() > 0.5, lambda y: y / 2, flags
            )
            flags = jnp.sin(flags)
        return x.sum() * (1 + lax.stop_gradient(size)), size

    under = partial(jax.value_and_grad, has_aux=True)
    assert "Recomputed" in same(loss, WEIGHTS, X, under=under)


@pytest.mark.parametrize(
    ("is_scanned", "call_back"),
    [
        (False, lambda act, *x, **how: io_callback(act, None, *x, **how)),
        (True, jax.debug.callback),
    ],
    ids=["listed", "scanned"],
)
def test_effects_happen_once_and_in_order(is_scanned, call_back):
    heard = []

    def say(word, x):
        act = lambda _: heard.append(word)  # noqa: E731
        call_back(act, lax.stop_gradient(x), ordered=True)

    def noisy(x, w):
        say("before", x)
        x = layer(x, w)
        say("after", x)
        return x

    def loss(weights):
        if not is_scanned:
            return deep(weights, layer=noisy)
        stacks = jax.tree.map(lambda *ws: jnp.stack(ws), *weights)
        return lax.scan(lambda x, w: (noisy(x, w), None), X, stacks)[0].sum()

    assert "Tiled" in same(loss, WEIGHTS)
    jax.effects_barrier()
    assert heard == ["before", "after"] * 6


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_random_draws_are_the_same_bits(impl):
    def counts(x):
        key = jax.random.key(3, impl=impl)
        return jnp.sum(
            jax.random.bernoulli(key, 0.5, (12, 32)) * (x @ WEIGHTS[0][0] < 99), 1
        )

    assert "Tiled" in same(counts, X, under=lambda f: f, tolerance=0)


class Normed(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(4, 32, rngs=rngs), nnx.Linear(32, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        for _ in range(3):
            x = self.norm(self.down(self.dropout(nnx.relu(self.up(x)))))
            self.means = nnx.Intermediate(x.mean(0))
        return jnp.sin(x).sum()


@pytest.mark.parametrize("has_gradient", [True, False])
def test_nnx_state_advances_once(has_gradient):
    def outcome(fn):
        model = Normed(nnx.Rngs(0))
        step = nnx.jit(nnx.value_and_grad(fn)) if has_gradient else fn
        result = step(model, X)
        state = nnx.state(model, nnx.BatchStat, nnx.RngCount, nnx.Intermediate)
        # The gradient of a bias before a norm is all rounding.
        return jnp.concatenate(
            [jnp.ravel(x) * 1.0 for x in jax.tree.leaves((result, state))]
        )

    wrapped = rc.jax.wrap(Normed.__call__)
    assert_close(outcome(wrapped), outcome(Normed.__call__), 1e-5)
    assert "Tiled" in repr(wrapped)


def test_a_failed_call_leaves_a_module_usable():
    model = Normed(nnx.Rngs(0))
    with pytest.raises(jax.errors.TracerBoolConversionError) as caught:
        rc.jax.wrap(lambda: 1 if model(X) > 0 else 2)()
    assert "jax.lax.cond" in "".join(caught.value.__notes__)
    assert not hasattr(model, "means")
    assert_close(model(X), Normed(nnx.Rngs(0))(X), 0)


def test_linens_mutable_collections_and_equinoxs_modules():
    norm = partial(linen.BatchNorm, use_running_average=False, use_bias=False)
    model = linen.Sequential(
        [linen.Dense(32), linen.relu, linen.Dense(4, use_bias=False), norm()]
    )
    variables = compiled(model.init)(jax.random.key(0), X)
    mlp = eqx.nn.MLP(4, 4, 32, 1, key=jax.random.key(0))

    def loss(both):
        own = variables | {"params": both[0]}
        y, state = model.apply(own, X, mutable=["batch_stats"])
        return jnp.sin(jax.vmap(both[1])(y)).sum(), state

    wrapped = rc.jax.wrap(loss)
    got, want = (
        eqx.filter_jit(eqx.filter_value_and_grad(f, has_aux=True))(
            (variables["params"], mlp)
        )
        for f in (wrapped, loss)
    )
    assert_close(jax.tree.leaves(got), jax.tree.leaves(want), 1e-4)
    assert "Tiled" in repr(wrapped)


def test_arrays_in_a_result_that_is_no_pytree_are_refused():
    box = dataclasses.make_dataclass("Box", ["x"])
    with pytest.raises(TypeError, match="inside a Box, which is not a pytree"):
        rc.jax.wrap(lambda x: box(2 * x))(X)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"fn": 3}, "must be callable"),
        ({"fn": deep, "memory": "2GiB"}, "must be a strategy"),
    ],
)
def test_bad_arguments(options, match):
    with pytest.raises(TypeError, match=match):
        rc.jax.wrap(**options)


def test_a_wide_result_is_left_whole_and_says_so():
    fn = lambda w: (y := jnp.tanh(jnp.sin(X) @ w), y)[::-1][0]  # noqa: E731
    assert "it is among the results" in same(fn, WEIGHTS[0][0], under=lambda f: f)


def test_gradients_in_16_bits_are_as_good_as_the_plain_ones():
    x, weights = normal(0, 2048, 8), (normal(1, 8, 512), normal(2, 512, 8) / 8)

    def loss(w):
        y = jnp.tanh(jnp.sin(x).astype(w[0].dtype) @ w[0]) @ w[1]
        return jnp.sum(jnp.sin(y.astype("float32")))

    short = jax.tree.map(lambda w: w.astype("bfloat16"), weights)
    widened = partial(jax.tree.map, lambda w: w.astype("float32"))
    want, wrapped = compiled(jax.grad(loss))(widened(short)), rc.jax.wrap(loss)
    ours, plain = (
        relative_error(widened(compiled(jax.grad(f))(short)), want)
        for f in (wrapped, loss)
    )
    assert "128 tiles" in repr(wrapped)
    assert ours <= 1.25 * plain


def collectives(fn, *args):
    text = compiled(jax.grad(fn)).lower(*args).compile().as_text()
    return [text.count(f" {name}(") for name in ("all-gather", "all-to-all")]


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_rows_stay_sharded(kind):
    mesh = jax.make_mesh((jax.device_count(),), ("d",), (jax.sharding.AxisType[kind],))
    with jax.set_mesh(mesh):
        x = jax.device_put(normal(0, 64, 4), jax.P("d"))
        assert "Tiled" in same(deep, WEIGHTS, x)
        assert collectives(rc.jax.wrap(deep), WEIGHTS, x) == [0, 0]


@pytest.mark.parametrize("is_inside", [False, True])
def test_shard_map(is_inside):
    mesh = jax.make_mesh((jax.device_count(),), ("d",), (jax.sharding.AxisType.Auto,))
    mapped = partial(
        jax.shard_map, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P()
    )

    def loss(weights, x):
        return lax.psum(deep(weights, x), "d")

    under = (lambda f: jax.grad(mapped(f))) if is_inside else jax.grad
    report = same(
        loss if is_inside else mapped(loss), WEIGHTS, normal(0, 48, 4), under=under
    )
    assert "Tiled" in report
    assert "Recomputed" in report


@pytest.mark.parametrize("place", ["forward", "backward"])
def test_an_effect_on_a_wide_array_is_kept(place):
    heard = []

    def say(x):
        jax.debug.callback(lambda x: heard.append(x.shape), x)
        return x

    own = partial(layer, activation=say if place == "forward" else with_backward(say))
    assert "whole" in same(lambda w: own(X, w).sum(), WEIGHTS[0])
    jax.effects_barrier()
    assert heard == [(12, 32)] * 2


@pytest.mark.parametrize(
    "read",
    [
        lambda z: jax.nn.logsumexp(z, 0).sum() + jax.nn.logsumexp(z, 1).sum(),
        lambda z: jnp.sin(z[1:]).sum(1).max(),
    ],
    ids=["twice", "in part"],
)
def test_a_backward_that_is_not_linear_gets_its_whole_cotangent(read):
    rule = with_backward(lambda g: jnp.clip(g, -0.01, 0.01) + 0.1)
    same(lambda w: read(rule(X @ w)), WEIGHTS[0][0])


def test_a_long_chain_that_needs_no_argument_is_not_remade_from_its_start():
    def size(steps):
        def loss(x):
            forcing = jnp.arange(64.0)
            for _ in range(steps):
                forcing = jnp.sin(forcing)
                x = jnp.tanh(x + forcing)
            return x.sum()

        jaxpr = jax.make_jaxpr(rc.jax.wrap(loss))(jnp.ones(64)).jaxpr
        return sum(e.primitive.name == "sin" for e in analysis.equations(jaxpr))

    assert size(300) <= 2 * 300


def test_a_modules_containers_keep_their_order_and_no_tracer():
    model = Normed(nnx.Rngs(0))
    table, log = model.table, model.log = {"z": jnp.exp, "a": jnp.sin}, []

    @rc.jax.wrap
    def fn(model, x):
        model.log.append(x.sum())
        return x.sum()

    with jax.checking_leaks():
        fn(model, X)
    rc.plan(fn, (model, X))
    assert model.table is table
    assert (list(table), log) == (["z", "a"], [X.sum()])


def test_plan_leaves_a_module_usable_that_went_through_a_transform():
    model, loss = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.remat(lambda m: m(X).sum())
    want = nnx.grad(loss)(model)
    rc.plan(rc.jax.wrap(loss), (model,))
    assert_close(*map(jax.tree.leaves, (nnx.grad(loss)(model), want)), 0)
