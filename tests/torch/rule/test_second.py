"""A forward's code is vetted in every way that Torch takes a second derivative."""

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

from tests.conformance.rule.test_second import (
    REFUSAL,
    SOUND,
    UNSOUND,
    newton,
    root,
    second,
)
from tests.torch.rule.test_rule import forward_mode

pytestmark = [pytest.mark.usefixtures("on_torch"), forward_mode]


def dual_over_reverse(f):
    def differentiated(a):
        with forward_ad.dual_level():
            a = forward_ad.make_dual(a.clone().requires_grad_(), torch.ones_like(a))
            (slope,) = torch.autograd.grad(f(a), a, create_graph=True)
            return forward_ad.unpack_dual(slope).tangent

    return differentiated


@pytest.mark.parametrize(
    "twice",
    [
        func.hessian,
        lambda f: func.grad(func.grad(f)),
        lambda f: func.jacrev(func.jacfwd(f)),
        lambda f: func.jacfwd(func.jacfwd(f)),
        dual_over_reverse,
    ],
    ids=[
        "hessian",
        "reverse twice",
        "reverse over forward",
        "forward twice",
        "dual tensors",
    ],
)
def test_transforms(twice):
    a = torch.tensor(2.0)
    for name in "Newton", "residual that is the output":
        assert_close(twice(SOUND[name])(a), -(a**-1.5) / 4)
    for name in "bisection", "detached residual":
        with pytest.raises(RuntimeError, match=REFUSAL):
            twice(UNSOUND[name])(a)


def test_two_forward_modes_around_vmap_are_refused():
    with pytest.raises(NotImplementedError, match="two forward modes"):
        func.jacfwd(func.jacfwd(func.vmap(SOUND["closed form"])))(torch.ones(2))


def test_a_first_derivative_in_forward_mode_is_not_refused():
    a = torch.tensor(2.0)
    assert_close(func.jacfwd(UNSOUND["bisection"])(a), 0.5 / a**0.5)


@pytest.mark.parametrize("twice", [func.hessian, lambda f: func.grad(func.grad(f))])
def test_under_vmap_the_wrong_example_is_nan(twice):
    rule = root(lambda a: newton(a, 4))
    got = func.vmap(twice(rule))(torch.tensor([1.0, 1e4]))
    assert_close(got, torch.tensor([-0.25, torch.nan]), equal_nan=True)


@pytest.mark.parametrize(
    "solve",
    [
        torch.no_grad()(torch.sqrt),
        lambda a: torch.tensor([a.item() ** 0.5]),
        lambda a: torch.from_numpy(np.sqrt(a.detach().cpu().numpy())).to(a.device),
        lambda a: torch.empty_like(a).copy_(a.detach().sqrt()),
    ],
    ids=["no_grad", "item", "numpy", "copy"],
)
def test_a_forward_with_no_graph_is_refused(on_torch, solve):
    with pytest.raises(RuntimeError, match="Keep only arguments and outputs"):
        second(on_torch, root(solve), np.array([2.0]), "float32")
