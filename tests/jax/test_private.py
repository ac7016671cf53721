"""Each private JAX and Flax call still does what we rely on. Most are only traced."""

import re
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.experimental import io_callback
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from revcore_jax import _private
from revcore_jax._trace import analysis

X = np.arange(3, dtype="float32")


def code(f, *args):
    return _private.without_constants(jax.make_jaxpr(f)(*args))


def inside(transform, ask, x=X):
    """What `ask(x)` gives while `transform` traces it."""
    answers = []
    jax.make_jaxpr(transform(lambda x: answers.append(ask(x)) or x))(x)
    return answers[0]


def mesh():
    return jax.make_mesh((1,), ("x",), (AxisType.Auto,))


def mapped(f):
    return jax.shard_map(f, mesh=mesh(), in_specs=P("x"), out_specs=P("x"))


def test_a_transformation_has_its_own_trace_and_tracers():
    assert _private.current_trace() == _private.current_trace()
    assert (
        inside(jax.vmap, lambda _: _private.current_trace()) != _private.current_trace()
    )
    assert inside(jax.vmap, _private.is_traced)
    assert not _private.is_traced(jnp.asarray(X))


def test_code_runs_on_other_constants_and_without_unused_arguments():
    w = jnp.asarray(X)
    jaxpr, (constant,) = code(lambda x, unused: w * x, X, X)
    assert constant is w
    assert len(_private.parameters(jaxpr)) == 3
    assert analysis.used(jaxpr) == [True, True, False]
    assert _private.evaluate(jaxpr, [X + 1], [X, 9 * X])[0].tolist() == [0, 2, 6]


def test_an_atom_is_a_variable_or_a_literal():
    jaxpr, _ = code(lambda x: jax.lax.mul(x, np.float32(2)), X)
    values = {jaxpr.invars[0]: 5}
    assert [analysis.value_of(v, values) for v in jaxpr.eqns[0].invars] == [5, 2]


def test_the_code_inside_an_equation_is_found():
    jaxpr, _ = code(lambda p: jax.lax.cond(p, lambda: 1.0, lambda: 2.0), True)
    assert len(analysis.called(jaxpr.eqns[-1])) == 2
    assert not analysis.called(code(jax.lax.sin, X)[0].eqns[0])


def test_only_a_jit_without_shardings_is_inlinable():
    def inlined(f):
        return analysis.inlinable(code(f, X)[0].eqns[0])

    jaxpr, _ = inlined(jax.jit(jax.lax.sin))
    assert [equation.primitive.name for equation in jaxpr.eqns] == ["sin"]
    assert inlined(jax.lax.sin) is None
    sharding = NamedSharding(mesh(), P("x"))
    assert inlined(jax.jit(jax.lax.sin, out_shardings=sharding)) is None


def test_the_parts_of_a_cut_hand_on_only_what_is_read_later():
    jaxpr, _ = code(lambda x: (x * x + x) * x, X)
    first, second = _private.cut(jaxpr, [jaxpr.eqns[:2], jaxpr.eqns[2:]])
    (middle,) = _private.evaluate(first, [], [X])
    assert _private.evaluate(second, [], [middle, X])[0].tolist() == [0, 2, 12]


def test_outputs_know_what_they_depend_on():
    w = jnp.asarray(X)
    jaxpr, _ = code(lambda a, b: (a * w + 1, b, 1.0), X, X)
    assert analysis.dependencies(jaxpr) == [{0, 1}, {2}, set()]


def test_a_scans_constants_and_carry_are_counted():
    def loop(w, a, b, xs):
        return jax.lax.scan(lambda c, x: ((c[1] * w, c[0] + x), x * x), (a, b), xs)

    assert _private.scan_sizes(code(loop, X, X, X, X)[0].eqns[-1]) == (1, 2)


def test_io_is_told_from_printing():
    assert _private.does_io(code(lambda x: io_callback(abs, X, x), X)[0])
    assert not _private.does_io(code(lambda x: jax.debug.print("{}", x), X)[0])


def test_new_results_leave_out_repeats_and_given_arguments():
    closed = jax.make_jaxpr(lambda w, x: (-w, w, x, y := x[:1], y))(X, X[:2])
    found = analysis.new_results(closed, skip=1, given=1)
    assert [aval.shape for aval in found] == [(2,), (1,)]


@pytest.mark.parametrize(
    ("f", "elements", "terms", "times"),
    [
        (lambda: jnp.matmul(np.ones((2, 5), "f"), np.ones((5, 3), "f")), 6, 5, 1),
        (
            lambda: jax.lax.conv(
                np.ones((1, 2, 6), "f"), np.ones((5, 2, 3), "f"), [1], "VALID"
            ),
            20,
            6,
            1,
        ),
        (lambda: jax.lax.scan(lambda x, _: (x * x, None), X, length=7), 3, 0, 7),
    ],
    ids=["product", "convolution", "scan"],
)
def test_effort_counts_elements_and_products(f, elements, terms, times):
    cost = times * elements * (10 + 2 * terms)
    assert analysis.effort(jax.make_jaxpr(f)().jaxpr.eqns, 10) == (cost, 4 * elements)


def test_named_axes_are_noticed():
    def named(transform):
        return inside(transform, lambda _: _private.under_named_axes())

    assert named(mapped)
    assert named(lambda f: jax.vmap(f, axis_name="batch"))
    assert not named(jax.vmap)


def test_zeros_vary_over_the_axes_of_their_type():
    def axes(x):
        arrays = x, _private.zeros(jax.typeof(x)), jnp.zeros(3)
        return list(map(_private.varying_axes, arrays))

    assert inside(mapped, axes) == [{"x"}, {"x"}, set()]
    assert _private.zeros(jax.typeof(X)).tolist() == [0, 0, 0]


def test_types_of_cotangents_slices_and_stacks():
    row, table = jax.typeof(X), jax.typeof(np.stack([X, X]))
    assert _private.sliced(table) == row
    assert _private.stacked(2, row) == table
    assert _private.cotangent_type(row) == row
    assert _private.cotangent_type(jax.typeof(X > 0)).dtype == jax.dtypes.float0


def test_an_nnx_variable_remembers_its_trace():
    outer = nnx.Variable(X)

    def is_local(x):
        here = _private.current_trace()
        return [_private.nnx_trace(v) == here for v in (outer, nnx.Variable(x))]

    assert inside(jax.vmap, is_local) == [False, True]


def test_a_linen_method_finds_its_scope_and_the_table_behind_it(monkeypatch):
    class Probe(nn.Module):
        def __call__(self):
            assert _private.linen_scope() is self.scope
            _private.linen_variables(self.scope)["notes"] = {"a": 1}
            return self.get_variable("notes", "a")

    assert Probe().apply({}) == 1
    assert _private.linen_scope() is None
    monkeypatch.delitem(sys.modules, "flax.linen.module")
    assert _private.linen_scope() is None


def test_a_stand_in_has_one_value_and_the_others_derivatives_even_in_a_scan():
    def f(x):
        def step(x, _):
            return _private.standing_for(jnp.full_like(x, 7), x**3), None

        return jax.lax.scan(step, x, length=1)[0]

    def orders(x):
        return f(x), jax.grad(f)(x), jax.grad(jax.grad(f))(x)

    assert np.array_equal(jax.jit(jax.vmap(orders))(X), [[7] * 3, 3 * X**2, 6 * X])
    assert _private.standing_for(jnp.asarray(X), X + 1).tolist() == [0, 1, 2]


def test_a_linear_map_is_pushed_forward_and_pulled_back():
    """The two disagree here, to show which one runs."""

    @jax.custom_jvp
    def f(x):
        return x

    @f.defjvp
    def _(primals, tangents):
        (x,), (t,) = primals, tangents
        push, pull = (lambda x, t: 2 * x * t), (lambda r, g: r * g)
        return x, _private.linear_map(push, x, pull, 3 * x, t, jax.typeof(x))

    for derivative, factor in [(jax.jacfwd, 2), (jax.grad, 3)]:
        assert np.array_equal(jax.jit(jax.vmap(derivative(f)))(X), factor * X)


def test_an_unsplit_scan_keeps_its_constants_inside():
    def loop(x):
        return jax.lax.scan(lambda x, _: (x + jnp.arange(3.0), None), x, length=2)[0]

    def outside(call):
        f = jax.custom_jvp(loop)
        f.defjvp(lambda primals, tangents: (call(loop, *primals), tangents[0]))
        jaxpr = jax.make_jaxpr(jax.value_and_grad(lambda x: f(x).sum()))(X)
        return {equation.primitive.name for equation in jaxpr.eqns}

    hoists = jax.__version_info__ < (0, 12, 2)  # Later ones keep it inside anyway.
    assert ("iota" in outside(lambda fn, x: fn(x))) == hoists
    assert "iota" not in outside(_private.unsplit)


def test_a_quiet_callback_is_no_effect_and_runs_while_its_result_is_used():
    seen = []

    def f(x):
        note = partial(jax.debug.callback, seen.append)
        return _private.tied(x * x, _private.quietly(note, jnp.ones(())))

    assert not jax.make_jaxpr(f)(X).effects
    jax.jit(lambda x: (f(x), x)[1])(X).block_until_ready()
    assert not seen
    for count, (g, want) in enumerate([(f, X * X), (jax.grad(f), 2 * X)], 1):
        np.testing.assert_array_equal(jax.jit(jax.vmap(g))(X), want)
        assert len(seen) == count


def test_equations_are_found_at_any_depth():
    inner = jax.jit(
        lambda x: jax.lax.scan(lambda x, _: (jnp.sin(x), None), x, length=2)
    )
    found = analysis.equations(jax.make_jaxpr(inner)(X).jaxpr)
    assert [equation.primitive.name for equation in found] == ["jit", "scan", "sin"]


def test_a_derived_output_has_the_tangent_of_its_rule_in_a_scan_and_a_vmap():
    def doubled(x, _):
        rule = lambda outputs, operands, own, given: {0: 2 * given[0]}  # noqa: E731
        return _private.derived([jnp.round(x)], [x], rule)[0], None

    slopes = jax.grad(
        lambda x: jax.vmap(lambda x: jax.lax.scan(doubled, x, length=3)[0])(x).sum()
    )
    np.testing.assert_array_equal(slopes(jnp.ones(2)), [8, 8])


def test_tangents_and_needs_are_followed_round_a_scans_carry():
    def loop(*carry):
        return jax.lax.scan(
            lambda c, _: ((c[1] + 1, c[2] + 1, c[2] * 2, c[3] * 2), None),
            carry,
            length=1,
        )[0]

    closed = jax.make_jaxpr(loop)(*[1.0] * 4)
    assert analysis.with_tangents(closed, [False, False, True, False]) == [
        True,
        True,
        True,
        False,
    ]
    assert _private.needed(closed, [True, False, False, False]) == [
        True,
        True,
        True,
        False,
    ]


def test_code_is_rewired_to_some_of_its_arguments_and_results():
    jaxpr, _ = code(lambda a, unused, b: (a - b, a * b), X, X, X)
    (product,) = _private.evaluate(_private.rewired(jaxpr, [2, 0], [1]), [], [X, X + 1])
    assert product.tolist() == [0, 2, 6]


def test_a_false_flag_is_batched_with_its_arrays():
    flags = jax.vmap(
        lambda x: (_private.never(x), _private.never(X)), out_axes=(0, None)
    )
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(jax.jit(flags)(X))) == (
        [False] * 3,
        False,
    )


def test_an_output_is_batched_only_as_in_the_plain_function():
    def f(x, w):
        outputs = [2 * x, 2 * w + 0 * x]
        return _private.batched_as(lambda xs: [2 * x for x in xs], [x, w], outputs)

    xs, w = jax.vmap(f, (0, None), [0, None])(X, jnp.float32(4))
    assert (xs.tolist(), w) == ([0, 2, 4], 8)


@pytest.mark.parametrize(
    ("f", "count"),
    [
        (jax.jit(jnp.sin), 1),
        (jax.checkpoint(jnp.sin), 1),
        (lambda x: jax.lax.scan(lambda x, _: (jnp.sin(x), None), x, length=3)[0], 3),
    ],
)
def test_the_code_inside_an_equation_is_run_by_another_function(f, count):
    def counted(*args):
        return _private.evaluate(*args), jnp.ones(())

    (equation,) = code(f, X)[0].eqns
    assert analysis.has(equation, lambda inner: inner.primitive.name == "sin")
    (result,), runs = analysis.with_inner(equation, counted, [X])
    np.testing.assert_array_equal(result, f(X))
    assert runs == count


def test_a_backward_needs_the_values_that_are_not_used_linearly():
    closed = jax.make_jaxpr(lambda a, b: jnp.sin(a) + 2 * b)(X, X)
    assert analysis.needed_by_backward(closed) == [True, False]


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64"])
def test_bits_are_drawn_by_position(dtype):
    with jax.enable_x64():
        key, places = jax.random.key(7), jnp.array([5, 0, 3], "uint32")
        want = jax.random.bits(key, (2, 3), dtype).ravel()[places]
        np.testing.assert_array_equal(_private.bits_at(key, places, want.dtype), want)


@pytest.mark.parametrize(
    ("impl", "is_partitionable"),
    [("threefry2x32", True), ("threefry2x32", False), ("rbg", True)],
)
def test_only_partitionable_threefry_hashes_positions(impl, is_partitionable):
    with jax.threefry_partitionable(is_partitionable):
        jaxpr, _ = code(
            lambda key: jax.random.bits(key, (3,)), jax.random.key(0, impl=impl)
        )
    assert _private.hashes_positions(jaxpr.eqns[-1]) == (
        is_partitionable and impl != "rbg"
    )


def test_an_equation_is_run_with_other_parameters_and_knows_its_source():
    (equation,) = code(lambda x: jax.lax.integer_pow(x, 2), X)[0].eqns
    assert _private.bind(equation, X, y=3)[0].tolist() == [0, 1, 8]
    assert re.fullmatch(r"test_private.py:\d+", _private.source_of(equation))


def test_a_print_is_an_effect_and_a_collective_is_not():
    def f(x):
        jax.debug.print("{}", x)
        return jax.lax.psum(x, "i")

    jaxpr = jax.make_jaxpr(f, axis_env=[("i", 2)])(X).jaxpr
    assert list(map(_private.has_effects, jaxpr.eqns)) == [True, False]


def test_the_parts_of_a_jaxpr_are_told_apart():
    closed = jax.make_jaxpr(lambda x: jax.jit(jnp.add)(x, 2.0))(1.0)
    (call,) = closed.eqns
    assert [_private.is_literal(atom) for atom in call.invars] == [False, True]
    (inner,) = _private.jaxprs_in(call.params)
    assert _private.is_jaxpr(inner)
    assert _private.is_closed_jaxpr(closed)
    assert not _private.is_jaxpr(call)
    assert not _private.is_closed_jaxpr(call)
