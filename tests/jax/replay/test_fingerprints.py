"""Fingerprints in wrapping integers: what they measure, and what they cost."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import revcore as rc
from revcore_jax._replay.fingerprints import fingerprint, misfit
from tests.benchmarks import on_jax as benchmarks
from tests.conformance.models import normal
from tests.harness import assert_close
from tests.harness.on_jax import quick_compile

EPS, TOLERANCE = 2.0**-23, 1e-5
(NOISE,) = normal(0, (64, 128))
X = (np.sign(NOISE) + NOISE / 4).astype("float32")


def error(x, guess):
    kept = fingerprint(jnp.asarray(x), EPS, TOLERANCE, in_loop=True)
    return float(misfit(jnp.asarray(guess), kept, EPS, TOLERANCE, in_loop=True))


def with_first(value):
    x = X.copy()
    x[0, 0] = value
    return x


@pytest.mark.parametrize("first", [1, 0, 1e-20, 1e6, np.inf, np.nan])
def test_a_misfit_is_about_the_relative_error(first):
    """Only the first of these arrays is ordinary, and so takes the shortcut."""
    x = with_first(first)
    guess = np.where(x == first, x, x * (1 + 1e-4 * NOISE[::-1])).astype("float32")
    assert error(x, x) == 0
    assert 3e-5 < error(x, guess) < 3e-4


@pytest.mark.parametrize(
    ("true", "guess"), [(0, 1e-9), (1e-20, 2e-20), (1, np.nan), (1, 1e30), (1, -1)]
)
def test_one_wrong_element_shows(true, guess):
    assert error(with_first(true), with_first(guess)) > TOLERANCE


def test_what_is_not_finite_leaves_the_other_terms_as_they_are():
    assert error(with_first(np.inf), with_first(np.nan)) == 0


@pytest.mark.parametrize("axis", [0, 1])
def test_two_lines_that_have_changed_places_show(axis):
    order = np.arange(X.shape[axis])
    for k in range(1, 40):
        swapped = np.where(order == k, 0, np.where(order == 0, k, order))
        assert error(X, X.take(swapped, axis)) > 100 * TOLERANCE


def damped(is_ours, x):
    def step(x, _):
        return x / 3 + 1, x**2

    scan = (
        partial(rc.scan, inverse=lambda y, *_: 3 * y - 3) if is_ours else jax.lax.scan
    )
    return jnp.sum(scan(step, x, length=20)[1])


def in_shards(f, x):
    mesh = jax.make_mesh((1,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(jax.grad(f), mesh=mesh, in_specs=P("d"), out_specs=P("d"))(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "transform",
    [lambda f, x: jax.vmap(jax.grad(f))(jnp.stack([x, 0 * x])), in_shards],
    ids=["vmap", "shard_map"],
)
def test_the_shortcut_under_a_transformation(transform):
    got, want = (
        jax.jit(partial(transform, partial(damped, is_ours)))(X)
        for is_ours in (True, False)
    )
    assert_close(got, want, 1e-5)


def compiled(model):
    programs, (_, x) = benchmarks.compiled(*model, only="revcore")
    return programs["revcore"], x


@pytest.mark.slow
def test_a_transformer_holds_three_matrices_of_scores(monkeypatch):
    """Each is 16 streams. Nor does XLA keep the projections' weights as constants.

    The CPU compiler of JAX 0.12 makes a fourth, as it no longer fuses the mask.
    """
    matrices = 3 if jax.__version_info__ < (0, 11) else 4
    compile_ = partial(jax.stages.Lowered.compile, compiler_options=quick_compile())
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda self: compile_(self))
    program, x = compiled(benchmarks.transformer(2, (8, 256, 64)))
    assert program.memory_analysis().temp_size_in_bytes < 16 * (matrices + 1) * x.nbytes
    assert not re.search(r"s32\[8,256,64\]\S* constant", program.as_text())


@pytest.mark.parametrize("lost", [0, 1], ids=["healthy", "a seed is lost"])
def test_a_small_exact_stream_is_repaired_only_if_it_has_lost_digits(lost):
    seed = jnp.asarray(X[:4] * (1e-30 if lost else 1))
    steps = rc.alternate([jnp.sin, jnp.zeros_like, jnp.sin, jnp.abs, jnp.cos, jnp.sin])
    report = rc.check(steps, (jnp.asarray(X[4:8]), seed))
    assert report.ok
    assert bool(report.repairs) == lost
