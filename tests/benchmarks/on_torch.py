"""revcore beside the plain loop, `torch.utils.checkpoint` and the reversible libraries."""

import statistics
import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import revcore as rc
from tests.benchmarks.measure import interleaved, ratio, relative_times, table, verdict
from tests.harness.on_torch import peak_bytes

with warnings.catch_warnings(action="ignore"):
    import memcnn
    import revlib
    import revtorch

warnings.filterwarnings("ignore", module="memcnn")

PEERS = ["memcnn", "revlib", "revtorch"]
OURS, FLOATING, CHUNKED = "revcore", "revcore, `exact=False`", "revcore, 8 chunks"
BUDGET = "revcore, `Budget` of half"


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.mix = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )

    def forward(self, x):
        q, k, v = (
            self.qkv(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        )
        return self.mix(
            F.scaled_dot_product_attention(q, k, v, is_causal=True)
            .transpose(1, 2)
            .flatten(2)
        )


def mlp(width):
    return nn.Sequential(
        nn.LayerNorm(width),
        nn.Linear(width, 4 * width),
        nn.GELU(),
        nn.Linear(4 * width, width),
    )


def conv(channels):
    return nn.Sequential(
        nn.GroupNorm(4, channels),
        nn.LeakyReLU(),
        nn.Conv3d(channels, channels, 3, padding=1),
    )


def tiny(width):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh())


class Workload:
    """Pairs of branches, a stream, and the axis along which the peers join two."""

    def __init__(self, makers, layers, shape, axis):
        torch.manual_seed(0)
        self.branches = [make(shape[axis]) for _ in range(layers) for make in makers]
        self.x, self.axis = torch.randn(shape, requires_grad=True), axis % len(shape)
        self.weights = [p for f in self.branches for p in f.parameters()]
        self.pairs = list(zip(self.branches[::2], self.branches[1::2], strict=True))

    def contenders(self):
        """From a name to `x -> (a, b)`, all on the same weights."""
        axis, steps = self.axis, rc.alternate(self.branches)
        couplings = (
            memcnn.AdditiveCoupling(f, g, split_dim=axis) for f, g in self.pairs
        )
        peers = {
            "memcnn": nn.Sequential(*map(memcnn.InvertibleModuleWrapper, couplings)),
            "revlib": revlib.ReversibleSequential(*self.branches, split_dim=axis),
            "revtorch": revtorch.ReversibleSequence(
                nn.ModuleList(
                    revtorch.ReversibleBlock(f, g, axis) for f, g in self.pairs
                )
            ),
        }
        sliced = rc.alternate(rc.chunked(f, 8) for f in self.branches)
        return {
            "plain": partial(self.loop, layer),
            "checkpoint": partial(
                self.loop, partial(checkpoint, layer, use_reentrant=False)
            ),
            **{name: partial(self.joined, peer) for name, peer in peers.items()},
            FLOATING: lambda x: rc.forward(steps, (x, x), exact=False),
            OURS: lambda x: rc.forward(steps, (x, x)),
            CHUNKED: lambda x: rc.forward(sliced, (x, x)),
        }

    def loop(self, layer, x):
        state = x, x
        for pair in self.pairs:
            state = layer(*pair, *state)
        return state

    def joined(self, peer, x):
        return peer(torch.cat([x, x], self.axis)).chunk(2, self.axis)

    def step(self, run):
        torch.add(*run(self.x)).square().mean().backward()
        if self.x.is_cuda:
            torch.cuda.synchronize()

    def gradient(self, run):
        for p in (self.x, *self.weights):
            p.grad = torch.zeros_like(p)
        self.step(run)
        return torch.cat([p.grad.flatten() for p in self.weights])

    def peak(self, run):
        """In streams, with the gradients' own memory set aside beforehand."""
        for p in (self.x, *self.weights):
            p.grad = torch.zeros_like(p)
        return peak_bytes(partial(self.step, run)) / self.x.nbytes


def layer(f, g, a, b):
    a = a + f(b)
    return a, b + g(a)


transformer = partial(Workload, [Attention, mlp], axis=-1)
WORKLOADS = {
    "Transformer": (
        partial(transformer, 16, (8, 256, 64)),
        partial(transformer, 8, (8, 128, 256)),
    ),
    "3-D convolutions": (partial(Workload, [conv, conv], 8, (8, 16, 12, 12, 12), 1),)
    * 2,
    "Tiny steps": (partial(Workload, [tiny, tiny], 100, (64, 32), -1),) * 2,
}


def compare(title, for_memory, for_time, seconds):
    work = for_memory()
    peaks = {name: work.peak(run) for name, run in work.contenders().items()}
    work = for_time()
    runs = work.contenders()
    half = rc.Budget(int(work.peak(runs["plain"]) * work.x.nbytes / 2))
    runs[BUDGET] = lambda x: rc.forward(
        rc.alternate(work.branches), (x, x), memory=half, exact=False
    )
    want = work.gradient(runs["plain"])
    errors = {
        name: float((work.gradient(run) - want).norm() / want.norm())
        for name, run in runs.items()
    }
    assert max(errors.values()) < 1e-2, errors
    times = interleaved(
        {name: partial(work.step, run) for name, run in runs.items()}, seconds
    )
    columns = {
        "Time against plain": relative_times(times, "plain"),
        "Peak, in streams": {name: f"{peak:.1f}" for name, peak in peaks.items()},
        "Gradient error": {name: f"{error:.0e}" for name, error in errors.items()},
    }
    table(f"Torch: {title}", columns)
    print(f"\nA plain step takes {1000 * statistics.median(times['plain']):.0f} ms.\n")
    best = min(peaks[name] for name in PEERS)
    verdict("Memory against the best peer", peaks[OURS] / best, 1.0)
    verdict("The same, with chunks", peaks[CHUNKED] / best, 0.5)
    verdict(
        "Time against the fastest peer, `exact=False`",
        ratio(times, FLOATING, PEERS),
        1.0,
    )
    verdict("The same, exact", ratio(times, OURS, PEERS), 1.03)
    verdict(
        "Half the memory against checkpointing's time",
        ratio(times, BUDGET, ["checkpoint"]),
        1.0,
    )


def depths(layers):
    """MiB at each depth, for a smaller transformer."""
    peaks = {}
    for depth in layers:
        work = transformer(depth, (2, 128, 64))
        runs = {
            name: run
            for name, run in work.contenders().items()
            if name not in (CHUNKED, FLOATING)
        }
        peaks[depth] = {
            name: work.peak(run) * work.x.nbytes / 2**20 for name, run in runs.items()
        }
    return peaks


def residual_net(depth=1000):
    """`Checkpoint` on an ordinary convolutional net."""
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1))
        for _ in range(depth)
    ]
    steps, x = (
        [rc.Layer(partial(lambda f, x: x + f(x), f)) for f in blocks],
        torch.randn(8, 16, 16, 16),
    )
    for p in nn.ModuleList(blocks).parameters():
        p.grad = torch.zeros_like(p)
    strategies = {
        "`Store()`": rc.Store(),
        "`Checkpoint()`": rc.Checkpoint(),
        "`Checkpoint(20)`": rc.Checkpoint(20),
    }
    peaks = {
        name: peak_bytes(lambda m=m: rc.forward(steps, x, memory=m).mean().backward())
        for name, m in strategies.items()
    }
    columns = {
        "Peak, MiB": {name: f"{peak / 2**20:.1f}" for name, peak in peaks.items()},
        "Times less": {
            name: f"{peaks['`Store()`'] / peak:.1f}" for name, peak in peaks.items()
        },
    }
    table(f"Torch: a residual net of {depth:,} layers", columns)
