"""Host rules under Torch's transforms."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import func
from torch.testing import assert_close

import revcore as rc
from tests.conformance.rule.test_host_rule import SOLVE, A, B
from tests.torch.rule.test_rule import KEEPERS, compiles, keepers

TRANSFORMS = {
    "jacrev": lambda f: func.jacrev(f, (0, 1)),
    "vmap of grad": lambda f: (
        lambda a, b: func.vmap(func.grad(f), (None, 1))(a, b[..., None])
    ),
    "grad of vmap": lambda f: func.grad(
        lambda a, b: func.vmap(f, (None, 1))(a, b[..., None]).sum(), (0, 1)
    ),
    "compile": lambda f: (
        lambda *a: torch.autograd.grad(torch.compile(f, backend="aot_eager")(*a), a)
    ),
}


@pytest.mark.slow
@compiles
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(on_torch, name):
    args = [x.requires_grad_() for x in on_torch.arrays((A, B))]
    got = TRANSFORMS[name](lambda a, b: SOLVE({"a": a}, b).sin().sum())(*args)
    want = TRANSFORMS[name](lambda a, b: torch.linalg.solve(a, b).sin().sum())(*args)
    assert_close(got, want)


def test_an_empty_batch(on_torch):
    a, b = on_torch.arrays((A, B))
    assert func.vmap(lambda b: SOLVE({"a": a}, b))(b[None][:0]).shape == (0, 4, 3)


@keepers
@pytest.mark.parametrize("backwards", [0, 2])
def test_residuals_are_private_copies_that_live_with_the_graph(
    on_torch, holder, backwards
):
    kept = []

    def square(x):
        kept.append(weakref.ref(x))
        return x * x, x

    rule = rc.HostRule(square, lambda x, g, n: 2 * x * g, out_like=lambda x: x, keep=0)
    x = on_torch.arrays(B).requires_grad_()
    gc.disable()
    try:
        loss = KEEPERS[holder](rule, h := x * 1).sum()
        assert kept[0]() is not None
        if holder != "checkpoint":
            h.detach().zero_()
        for remaining in reversed(range(backwards)):
            (got,) = torch.autograd.grad(loss, x, retain_graph=remaining > 0)
            assert np.array_equal(on_torch.numpy(got), 2 * B)
        if not backwards:
            del loss
        assert not any(reference() is not None for reference in kept)
    finally:
        gc.enable()
