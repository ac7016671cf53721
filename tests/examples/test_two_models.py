"""The two-model example trains as one joint model does."""

import runpy

import numpy as np
import pytest

from tests.examples import EXAMPLES
from tests.harness import ROUNDING
from tests.harness.stores import files

EXAMPLE = EXAMPLES / "two_models.py"


def joint_descent(a, b, x, y, rate, steps):
    """The losses of backpropagation written out in NumPy."""
    ws, losses = [w.astype("float64") for w in a + b], []
    for _ in range(steps):
        hs = [x]
        for w in ws:
            hs.append(np.tanh(hs[-1] @ w))
        losses.append(np.square(hs[-1] - y).sum() / len(x))
        g = 2 * (hs[-1] - y) / len(x)
        for i in reversed(range(len(ws))):
            g = g * (1 - hs[i + 1] ** 2)
            g, ws[i] = g @ ws[i].T, ws[i] - rate * hs[i].T @ g
    return losses


@pytest.mark.parametrize("to_disk", [False, True])
def test_two_models(backend, to_disk, tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    options = ["--steps=4", "--width=8", "--depth=2", f"--backend={backend.name}"]
    got = example["main"]([*options, f"--offload={tmp_path if to_disk else 'host'}"])
    want = joint_descent(*example["problem"](8, 2), example["RATE"], 4)
    assert got == pytest.approx(want, rel=ROUNDING["float32"])
    assert got[-1] < got[0]
    assert not files(tmp_path)
