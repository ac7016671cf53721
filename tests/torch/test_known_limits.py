"""Limits that the manual lists, each as the test that passes once it is lifted."""

import itertools
from functools import partial

import pytest
import torch

import revcore as rc
from tests.harness import gap
from tests.harness.on_torch import peak_bytes
from tests.torch.models import couple, data, score, stack

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")


def assert_flat(work):
    state = data(2**10)
    few, many = (peak_bytes(partial(work, stack(n), state)) for n in (4, 24))
    assert many <= 1.5 * few


@gap("Only a sample of the residuals is guarded", pytest.fail.Exception)
def test_a_sparse_mask_that_changes_before_a_zero_weight():
    rows = itertools.count(1)
    x, gain = torch.ones(1000), torch.zeros((), requires_grad=True)

    def branch(x):
        return gain * x.index_fill(0, torch.tensor([next(rows)]), 0)

    with pytest.raises(rc.ReconstructionError):
        couple([branch], (x, x))[0].sum().backward()


@gap("The graph of a backward holds its residuals")
def test_second_derivatives_in_constant_memory():
    def work(fs, state):
        x = state[0].detach().requires_grad_()
        (slope,) = torch.autograd.grad(score(couple(fs, (x, x))), x, create_graph=True)
        slope.square().sum().backward()

    assert_flat(work)


@gap("torch.func refuses saved-tensor hooks")
@pytest.mark.filterwarnings("ignore:torch.func transforms:RuntimeWarning")
def test_torch_func_in_constant_memory():
    assert_flat(
        lambda fs, state: torch.func.grad(lambda s: score(couple(fs, s)))(state)
    )


@pytest.mark.slow
@gap("The engine cannot be traced", RuntimeError)
def test_fullgraph():
    model, state = rc.torch.Sequential(rc.alternate(stack(2))), data()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(state), model(state))


@gap("The implicit backward builds no graph", NotImplementedError)
def test_second_derivatives_of_an_inverted_residual():
    y = torch.randn(2, 2, dtype=torch.float64, requires_grad=True)
    step = rc.blocks.residual(lambda x: 0.5 * x.sin())
    assert torch.autograd.gradgradcheck(partial(rc.inverse, step), y)
