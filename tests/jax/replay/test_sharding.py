"""On four devices, gradients are those of one, and nothing more is gathered."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import revcore as rc
from tests.conformance.models import (
    branches,
    normal,
    plain_couplings,
    repeated,
    score,
    stacked,
    unstacked,
    weights,
)
from tests.harness import ROUNDING, assert_close
from tests.harness.on_jax import quick_compile

WIDTH = 32
if jax.device_count() < 4:
    pytestmark = pytest.mark.on_cpu("needs four devices")


def mesh(kind=AxisType.Auto):
    """Host devices stand in where there are not four accelerators."""
    devices = jax.devices() if len(jax.devices()) >= 4 else jax.devices("cpu")
    return jax.make_mesh((4,), ("x",), (kind,), devices=devices[:4])


def inputs(backend, layers=3, rows=8):
    return backend.arrays(
        (stacked(weights(2 * layers, WIDTH)), *normal(0, (rows, 16, WIDTH))), "float32"
    )


def loss(xs, x, **options):
    first = rc.alternate(branches(jnp, unstacked(xs)[:2]))
    return score(jnp, rc.forward([first, repeated(jnp, xs)], (x, x), **options))


def plain(xs, x):
    ws = unstacked(xs)
    return score(jnp, plain_couplings(branches(jnp, ws[:2] + ws), (x, x)))


def checkpointed(xs, x):
    def layer(state, pair):
        for i, f in enumerate(branches(jnp, pair)):
            state = (
                (state[0] + jax.checkpoint(f)(state[1]), state[1])
                if i == 0
                else (state[0], state[1] + jax.checkpoint(f)(state[0]))
            )
        return state, None

    return score(jnp, jax.lax.scan(layer, layer((x, x), unstacked(xs)[:2])[0], xs)[0])


def compiled(f, *args):
    return (
        jax.jit(jax.grad(f, (0, 1)), compiler_options=quick_compile())
        .lower(*args)
        .compile()
    )


LAYOUTS = {
    "data": (P(), P("x")),
    "sequence": (P(), P(None, "x")),
    "fully sharded": (P(None, "x"), P("x")),
}


def placed(args, layout, kind=AxisType.Auto):
    return [
        jax.device_put(x, NamedSharding(mesh(kind), spec))
        for x, spec in zip(args, LAYOUTS[layout], strict=True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_named_sharding(on_jax, layout):
    args = placed(whole := inputs(on_jax), layout)
    ours, theirs = compiled(loss, *args), compiled(checkpointed, *args)
    assert_close(
        on_jax.numpy(ours(*args)), on_jax.gradients(plain, *whole), ROUNDING["float32"]
    )
    # Those of a run that does not drift.
    pattern = r" (all-gather|all-to-all)(-start)?\((?!.*revcore_repair)"
    gathers = [len(re.findall(pattern, c.as_text())) for c in (ours, theirs)]
    assert gathers[0] <= gathers[1]


@pytest.mark.slow
def test_explicit_sharding(on_jax):
    args = placed(whole := inputs(on_jax), "data", AxisType.Explicit)
    with jax.set_mesh(mesh(AxisType.Explicit)):
        got = on_jax.numpy(compiled(loss, *args)(*args))
    assert_close(got, on_jax.gradients(plain, *whole), ROUNDING["float32"])


def mapped(f):
    return jax.shard_map(
        lambda *args: jax.lax.psum(f(*args), "x"),
        mesh=mesh(),
        in_specs=LAYOUTS["data"],
        out_specs=P(),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"exact": False, "memory": rc.Reverse(every=4)}],
    ids=["exact", "every"],
)
def test_shard_map(on_jax, options):
    args = placed(whole := inputs(on_jax), "data")
    ours = compiled(mapped(partial(loss, **options)), *args)
    assert_close(
        on_jax.numpy(ours(*args)), on_jax.gradients(plain, *whole), ROUNDING["float32"]
    )
    assert "all-gather" not in ours.as_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap", [lambda f: f, mapped], ids=["NamedSharding", "shard_map"]
)
def test_memory_stays_flat(on_jax, wrap):
    def rolled(xs, x):
        return score(jnp, rc.forward(repeated(jnp, xs), (x, x)))

    shallow, deep = (
        on_jax.peak(wrap(rolled), *placed(inputs(on_jax, n, 8192), "data"))
        for n in (4, 64)
    )
    assert deep <= 1.05 * shallow


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((32, 100_000), 1),
        ((2, 5000), 1),
        ((1, 5000), 1),
        ((5000,), 0),
        ((2, 64, 16), 2),
        ((8, 4, 4), 1),
        ((1000, 12), 0),
        ((1000, 12), 1),
    ],
    ids=str,
)
def test_the_guard_gathers_no_axis_of_any_length(on_jax, kind, shape, axis):
    def ours(a, b):
        return score(jnp, rc.forward(rc.alternate([jnp.sin, jnp.tanh]), (a, b)))

    def theirs(a, b):
        return score(jnp, plain_couplings([jnp.sin, jnp.tanh], (a, b)))

    whole = on_jax.arrays(normal(0, shape, shape), "float32")
    with jax.set_mesh(mesh(kind)):
        args = jax.device_put(whole, P(*[None] * axis, "x"))
        program = compiled(ours, *args)
        got = on_jax.numpy(program(*args))
    assert_close(got, on_jax.gradients(theirs, *whole), ROUNDING["float32"])
    assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())
