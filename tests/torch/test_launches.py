"""What a bfloat16 coupling adds to plain recomputation on an accelerator.

The meta device takes CUDA's path. Triton's launches are noted, and not made.
"""

import contextlib
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from revcore_torch import _fused, _update
from revcore_torch._replay import sketches
from tests.conformance.models import plain_couplings
from tests.torch.models import couple

pytestmark = pytest.mark.on_cpu("counts on the meta device")
SHAPE, FREE = (
    (8, 2048, 1024),
    ("empty", "new_empty", "detach", "_unsafe_view", "set_", "is_set_to"),
)


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches, self.bytes = Counter(), 0

    def note(self, name, *operands):
        tensors = [x for x in tree_leaves(operands) if isinstance(x, torch.Tensor)]
        if any(x.is_meta and x.numel() for x in tensors):
            self.launches[name] += 1
            self.bytes += sum(x.nbytes for x in tensors)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view and not op.__name__.startswith(FREE):
            self.note(op.__name__, args, result)
        return result


class Noted:
    """Stands for `_kernels`."""

    def __init__(self, traffic):
        self.traffic = traffic

    @property
    def update(self):
        def launch(x, count, plane, *others):  # The plane is read and written.
            self.traffic.note("update", x, plane, plane, others)

        return Grid(launch)


class Grid:
    def __init__(self, launch):
        self.launch = launch

    def __getitem__(self, programs):
        return self.launch


def traffic_of(monkeypatch, run, depth):
    traffic, kernels = Traffic(), object.__new__(_fused.Kernels)
    vars(kernels).update(_source=Noted(traffic), _index=-1, _width=128, _tile=4096)
    for module in _update, sketches:
        monkeypatch.setattr(module, "kernels_for", lambda x: kernels)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    with torch.device("meta"):
        fs = [
            nn.Sequential(
                nn.LayerNorm(1024),
                nn.Linear(1024, 4096),
                nn.GELU(),
                nn.Linear(4096, 1024),
            ).bfloat16()
            for _ in range(depth)
        ]
        x = torch.empty(SHAPE, dtype=torch.bfloat16, requires_grad=True)
    sum(run(fs, (x, x))).sum().backward()
    traffic.__init__()
    with traffic:
        sum(run(fs, (x, x))).sum().backward()
    return traffic


def recomputed(fs, state):
    options = {"use_reentrant": True, "preserve_rng_state": False}
    return plain_couplings(
        [lambda x, f=f: checkpoint(f, x, **options) for f in fs], state
    )


def test_a_coupling_adds_few_launches_and_bytes(monkeypatch):
    ours, theirs = (
        [traffic_of(monkeypatch, run, depth) for depth in (4, 20)]
        for run in (couple, recomputed)
    )
    launches, size = (
        (of(ours[1]) - of(ours[0]) - of(theirs[1]) + of(theirs[0])) / 16
        for of in (
            lambda t: t.launches.total(),
            lambda t: t.bytes / torch.Size(SHAPE).numel(),
        )
    )
    assert launches <= 10
    assert size <= 50
