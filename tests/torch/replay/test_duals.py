"""`forward_ad` duals, in the state and in the weights, with a backward through them."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import revcore as rc
from tests.conformance.models import plain_couplings

# Torch's own, as it loads the formulas for forward mode.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
STRATEGIES = [rc.Reverse(), rc.Checkpoint(), rc.Checkpoint(2), rc.Budget("1MiB")]


def slopes(run, x, w):
    with forward_ad.dual_level():
        x, w = (forward_ad.make_dual(t, t.detach().cos()) for t in (x, w))
        a, b = run([lambda x: (x @ w).tanh()] * 5, (x, 2 * x))
        return forward_ad.unpack_dual(a * b)


@pytest.mark.parametrize("memory", STRATEGIES, ids=repr)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_tangents_and_their_gradients(memory, dtype):
    torch.manual_seed(0)
    args = [(0.5 * torch.randn(4, 4, dtype=dtype)).requires_grad_() for _ in range(2)]
    want = slopes(plain_couplings, *args)
    got = slopes(lambda fs, s: rc.forward(rc.alternate(fs), s, memory=memory), *args)
    torch.testing.assert_close(got, want)
    with pytest.warns(RuntimeWarning, match="dual_level.*keeps all its activations"):
        found = torch.autograd.grad(sum(got).mean(), args)
    torch.testing.assert_close(found, torch.autograd.grad(sum(want).mean(), args))


def test_a_wrapped_model():
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(4))
    )
    x = torch.randn(3, 4)

    def gradients():
        with forward_ad.dual_level():
            slope = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent
        return torch.autograd.grad(slope.sum(), model[0].parameters())

    want = gradients()
    with rc.torch.wrap(model), pytest.warns(RuntimeWarning, match="dual_level"):
        torch.testing.assert_close(gradients(), want)
