"""What `wrap` saves, as compiled temporaries."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

import revcore as rc
from tests.benchmarks import jax_wrap
from tests.benchmarks.jax_loops import temporaries
from tests.jax.wrap.models import deep, normal

pytestmark = pytest.mark.slow

X = normal(0, 2048, 64)
WEIGHTS = [(normal(1, 64, 512), normal(2, 512, 64) / 8)] * 12
loss = partial(deep, x=X)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(
            case, id=case.name, marks=[pytest.mark.exhaustive] * ("GPT" in case.name)
        )
        for case in jax_wrap.CASES
        if case.small
    ],
)
def test_the_targets(case):
    ours, theirs = (jax_wrap.temporaries(case, own) for own in ("wrap", case.rival))
    assert ours <= case.most * theirs


def test_the_strategies_trade_time_for_memory():
    usual, lean = (
        temporaries(rc.jax.wrap(loss, memory=memory), WEIGHTS)
        for memory in (None, rc.Checkpoint(2))
    )
    assert lean < usual < 0.25 * temporaries(loss, WEIGHTS)


def test_a_budget_covers_the_whole_function():
    wrapped, weights = rc.jax.wrap(loss), (WEIGHTS[:6],)
    usual = rc.plan(wrapped, weights)
    for share in 0.8, 1.8:
        size = int(share * usual.peak)
        found = rc.plan(wrapped, weights, memory=rc.Budget(size))
        assert found.peak <= size
    assert found.extra_compute < usual.extra_compute


def test_a_budget_that_is_too_small_names_the_least():
    with pytest.raises(ValueError, match="The least possible is"):
        rc.jax.wrap(lambda x: jnp.sin(x @ x.T).sum(), memory=rc.Budget(100))(X)


def test_check_compares_it_with_the_plain_function():
    report = rc.check(rc.jax.wrap(loss), (WEIGHTS[:4],))
    assert report.ok
    assert report.peak < 0.5 * report.stored_peak


def test_equal_layers_share_a_trace():
    def lines(depth):
        gradient = jax.jit(jax.grad(rc.jax.wrap(loss, memory=rc.Checkpoint(99))))
        return gradient.lower(WEIGHTS[:depth]).as_text().count("stablehlo.dot_general")

    assert lines(12) == lines(6)


@pytest.mark.parametrize("tokens", [1024, 4096])
def test_layers_whose_weights_outweigh_their_activations_take_no_more_than_remat(
    tokens,
):
    def loss(around, weights):
        step = around(lambda x, w: (x + jax.nn.gelu(x @ w[0]) @ w[1], None))
        return jnp.mean(jax.lax.scan(step, weights[0], weights[1:])[0] ** 2)

    shapes = (tokens, 1024), (12, 1024, 4096), (12, 4096, 1024)
    weights = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    ours = temporaries(rc.jax.wrap(partial(loss, lambda step: step)), weights)
    assert ours <= 1.05 * temporaries(partial(loss, jax.checkpoint), weights)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_head_that_is_as_large_as_its_logits_takes_no_more_than_it_did(dtype):
    def loss(both):
        return jax.nn.logsumexp((both[0] @ both[1]).astype("float32"), 1).mean()

    both = [jax.ShapeDtypeStruct((2048, n), dtype) for n in (2048, 65536)]
    assert temporaries(rc.jax.wrap(loss), both) <= 1.05 * temporaries(loss, both)
