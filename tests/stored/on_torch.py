"""A Torch container with every kind of part."""

from functools import partial

import torch
from torch import nn

import revcore as rc
from tests.stored import functions as f
from tests.stored.objects import X


def plain():
    """One that `weights_only=True` can load, which takes no `partial`."""
    branches = [nn.Linear(2, 2).double() for _ in range(2)]
    return rc.torch.Sequential(rc.alternate(branches), split_axis=-1)


def container():
    return rc.torch.Sequential(
        rc.alternate([nn.Linear(2, 2), rc.chunked(nn.Linear(2, 2), 2)]),
        rc.Coupling(partial(f.gated, nn.Parameter(torch.randn(2))), update=0),
        rc.Repeat(partial(f.always, rc.alternate([nn.Linear(2, 2)])), length=2),
        rc.blocks.join(),
        rc.blocks.actnorm(nn.Parameter(torch.randn(4)), torch.randn(4)),
        rc.Layer(nn.Linear(4, 4)),
        memory=rc.Checkpoint(),
        exact=2.0**-40,
        split_axis=-1,
    ).double()


def outputs(model):
    y = model(torch.tensor(X))
    gradients = torch.autograd.grad(y.sin().sum(), list(model.parameters()))
    return [x.numpy(force=True) for x in (y, *gradients)]
