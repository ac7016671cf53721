"""The training examples for Flax and Equinox."""

import runpy

import numpy as np
import pytest

from tests.examples import EXAMPLES

# The variance of |a| - |b| for normal a and b, which no linear model can lower.
LINEAR = 2 * (1 - 2 / np.pi)


@pytest.mark.parametrize(
    "command",
    [
        pytest.param("flax_nnx.py --layers 2", marks=pytest.mark.exhaustive),
        pytest.param("flax_nnx.py --layers 2 --repeat", marks=pytest.mark.exhaustive),
        "flax_linen.py --layers 2",
        pytest.param("flax_linen.py --layers 2 --repeat", marks=pytest.mark.exhaustive),
        pytest.param("equinox_optax.py --layers 2", marks=pytest.mark.exhaustive),
    ],
)
def test_the_loss_falls_below_what_the_stem_and_head_could_reach(on_jax, command):
    name, *argv = command.split()
    first, held_out = runpy.run_path(EXAMPLES / name)["main"](argv)
    assert held_out < min(first, LINEAR) / 10


def test_a_wrapped_language_model_learns_in_less_memory(on_jax):
    main = runpy.run_path(EXAMPLES / "flax_language_model.py")["main"]
    first, last, plain, wrapped = main(["--layers", "1", "--steps", "20"])
    assert last < 0.7 * first
    assert wrapped < 0.4 * plain
