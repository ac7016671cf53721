"""Limits that the manual lists, each as the test that passes once it is lifted."""

import numpy as np

import revcore as rc
from tests.harness import gap


@gap("A segment is exact as a whole or not at all")
def test_couplings_beside_a_bijection_are_exact(backend):
    xp = backend.xp
    steps = [rc.Coupling(lambda b: b * 2.0**-30, update=0)] * 256
    flip = rc.Bijection(lambda s: (s[0], -s[1]), lambda s: (s[0], -s[1]))
    a, _ = rc.forward([steps, flip], backend.arrays((np.ones(2),) * 2, "float32"))
    assert xp.all(a == 1 + 2.0**-22)
