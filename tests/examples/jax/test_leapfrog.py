import runpy

import numpy as np
import pytest

import revcore as rc
from tests.examples import EXAMPLES

EXAMPLE = EXAMPLES / "leapfrog.py"
LENGTH = 100_000


def plain_share(nonlinearity):
    """One chain in NumPy, with its ends fixed at zero."""
    angle = np.pi / 33
    mode = np.sin(angle * np.arange(34))
    q, p = mode.astype(complex), np.zeros(34, complex)
    for step in range(LENGTH + 1):
        stretch = q[1:] - q[:-1]
        tension = stretch + nonlinearity * stretch * stretch
        p[1:-1] += (0.1 if 0 < step < LENGTH else 0.05) * (tension[1:] - tension[:-1])
        if step < LENGTH:
            q += 0.1 * p
    frequency = 2 * np.sin(angle / 2)
    return ((p @ mode / frequency) ** 2 + (q @ mode) ** 2) / (mode @ mode) ** 2


def test_the_gradient_of_100_000_steps_in_flat_memory(on_jax):
    example = runpy.run_path(EXAMPLE)
    value, slope, size, _ = example["main"](["--chains", "1", "--compare"])
    want = plain_share(0.25 + 1e-30j)
    # The cotangents are float32, and are rounded at each of the steps.
    assert (value, slope) == pytest.approx((want.real, want.imag * 1e30), rel=1e-3)
    short = example["compiled"](example["start"](1), LENGTH // 100, rc.Reverse())
    per_step = (size - example["temporary_bytes"](short)) / (LENGTH - LENGTH // 100)
    assert per_step < 64  # The guard's. One state is 256 bytes, even of a single chain.
