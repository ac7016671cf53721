from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import revcore as rc
from tests.conformance.models import REPEAT
from tests.harness import ROUNDING, assert_close


def decayed(length, slots, x):
    step = rc.Layer(lambda x: x - 1e-5 * x**2)
    return rc.forward(
        rc.Repeat(lambda _: step, length=length), x, memory=rc.Checkpoint(slots)
    ).sum()


@pytest.mark.slow
def test_a_hundred_thousand_steps_in_twenty_slots(on_jax):
    x = on_jax.arrays(np.linspace(0.5, 1.5, 64))
    short, long = (
        jax.jit(jax.grad(partial(decayed, n, 20))).lower(x) for n in (997, 100_000)
    )
    assert long.as_text().count("\n") == short.as_text().count("\n")
    assert len(long.as_text()) < 1.05 * len(short.as_text())
    compiled = long.compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 50 * x.nbytes
    y, want = np.asarray(x), 1.0
    for _ in range(100_000):
        y, want = y - 1e-5 * y**2, want * (1 - 2e-5 * y)
    assert_close(on_jax.numpy(compiled(x)), want, 1e-11)  # 100,000 roundings each.


@pytest.mark.slow
@pytest.mark.parametrize(
    "memory", [rc.Checkpoint(), rc.Checkpoint(2), rc.Budget("1MB")], ids=str
)
def test_grad_of_vmap_of_jit(on_jax, memory):
    def batched(loss):
        return lambda xs, state: jax.vmap(jax.jit(loss), (None, 0))(xs, state).sum()

    losses = REPEAT.loss(jnp, memory=memory), REPEAT.plain_loss(jnp)
    assert_close(
        *(on_jax.gradients(batched(f), *REPEAT.inputs(on_jax)) for f in losses),
        ROUNDING["float64"],
    )


def test_a_step_that_talks_to_the_host_is_not_recomputed():
    def noisy(x):
        return x * io_callback(lambda: np.float32(np.random.rand()), jnp.float32(0))

    with pytest.raises(
        rc.ReconstructionError, match=r"Step 0 \(noisy\).*io_callback.*Store"
    ):
        rc.forward(rc.Layer(noisy), jnp.ones(2))


def test_each_repeat_needs_a_slot():
    loop = rc.Repeat(lambda _: rc.Layer(jnp.sin), length=3)
    with pytest.raises(ValueError, match=r"Checkpoint\(1\).*Pass 2 or more"):
        rc.forward([loop, loop], jnp.ones(2), memory=rc.Checkpoint(1))
