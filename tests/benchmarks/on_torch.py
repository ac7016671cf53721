"""revcore beside the plain loop, `torch.utils.checkpoint` and the reversible libraries."""

import gc
import multiprocessing
import statistics
import warnings
from functools import partial

import torch
import torch._dynamo  # One step of any optimiser loads it, so users have it.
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
        heads = max(4, x.shape[-1] // 128)
        q, k, v = (
            self.qkv(self.norm(x)).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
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

    def __init__(self, makers, layers, shape, axis, dtype=torch.float32):
        torch.manual_seed(0)
        self.branches = [
            make(shape[axis]).to(dtype) for _ in range(layers) for make in makers
        ]
        self.x, self.axis = (
            torch.randn(shape, dtype=dtype, requires_grad=True),
            axis % len(shape),
        )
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
        return torch.cat([p.grad.flatten() for p in self.weights]).float()

    def peak(self, run):
        """In streams, with the gradients' own memory set aside beforehand."""
        for p in (self.x, *self.weights):
            p.grad = torch.zeros_like(p)
        return peak_bytes(partial(self.step, run)) / self.x.nbytes


def layer(f, g, a, b):
    a = a + f(b)
    return a, b + g(a)


transformer = partial(Workload, [Attention, mlp], axis=-1)
convolutions = partial(Workload, [conv, conv], 8, (8, 16, 12, 12, 12), 1)
tiny_steps = partial(Workload, [tiny, tiny], 100, (64, 32), -1)
# For each: the model whose memory is measured, the one that is timed, and the ratios to
# RevTorch's time and peak that revcore should keep within.
SMALL = {
    "Transformer": (
        partial(transformer, 16, (8, 256, 64)),
        partial(transformer, 8, (8, 128, 256)),
        1.0,
        1.0,
    ),
    "Transformer, bfloat16": (
        partial(transformer, 16, (8, 256, 64), dtype=torch.bfloat16),
        partial(transformer, 4, (8, 128, 128), dtype=torch.bfloat16),
        1.0,
        1.15,
    ),
    "3-D convolutions": (convolutions, convolutions, 1.1, 1.0),
    "Tiny steps": (tiny_steps, tiny_steps, 2.0, 1.0),
}
large_transformer = partial(transformer, 24, (32, 2048, 1024), dtype=torch.bfloat16)
large_convolutions = partial(
    Workload, [conv, conv], 16, (8, 64, 64, 64, 64), 1, dtype=torch.bfloat16
)
LARGE = {
    "Transformer, bfloat16": (large_transformer, large_transformer, 1.0, 1.15),
    "3-D convolutions, bfloat16": (large_convolutions, large_convolutions, 1.1, 1.15),
    "Tiny steps": SMALL["Tiny steps"],
}
WORKLOADS = {"cpu": SMALL, "device": LARGE}


def release():
    """Leave the card to the next framework."""
    gc.collect()
    torch.cuda.empty_cache()


def compare(title, for_memory, for_time, most_time, most_memory, seconds):
    work = for_memory()
    peaks = {name: work.peak(run) for name, run in work.contenders().items()}
    work = for_time()
    runs = work.contenders()
    half = rc.Budget(int(work.peak(runs["plain"]) * work.x.nbytes / 2))
    runs[BUDGET] = lambda x: rc.forward(
        rc.alternate(work.branches), (x, x), memory=half, exact=False
    )
    exact = for_time(dtype=torch.float32)
    for ours, theirs in zip(
        [exact.x, *exact.weights], [work.x, *work.weights], strict=True
    ):
        ours.data.copy_(theirs)
    want = exact.gradient(exact.contenders()["checkpoint"])
    del exact
    errors = {
        name: float((work.gradient(run) - want).norm() / want.norm())
        for name, run in runs.items()
    }
    assert max(errors.values()) < max(1e-2, 5 * errors["plain"]), errors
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
    verdict("Time against RevTorch", ratio(times, OURS, ["revtorch"]), most_time)
    verdict("Peak against RevTorch", peaks[OURS] / peaks["revtorch"], most_memory)


def compiled(seconds):
    """The transformer under Inductor, and in inference."""
    work = SMALL["Transformer"][1]()
    every, steps = work.contenders(), rc.alternate(work.branches)
    runs = {name: every[name] for name in ("revtorch", OURS)}
    runs["revcore, compiled"] = torch.compile(every[OURS])
    times = interleaved(
        {n: partial(work.step, run) for n, run in runs.items()}, seconds
    )
    table(
        "Torch: training", {"Time against RevTorch": relative_times(times, "revtorch")}
    )
    verdict("Compiled", ratio(times, "revcore, compiled", ["revtorch"]), 0.9)
    runs = {name: every[name] for name in ("plain", OURS)}
    runs['`exact="training"`'] = lambda x: rc.forward(steps, (x, x), exact="training")
    runs |= {
        f"{n}, compiled": torch.compile(runs[n], fullgraph=True)
        for n in ("plain", OURS)
    }
    with torch.no_grad():
        times = interleaved(
            {n: partial(run, work.x) for n, run in runs.items()}, seconds / 2
        )
    table("Torch: inference", {"Time against plain": relative_times(times, "plain")})
    verdict("Inference", ratio(times, OURS, ["plain"]), 1.1)
    verdict(
        "Inference, compiled",
        ratio(times, "revcore, compiled", ["plain, compiled"]),
        1.1,
    )


def resident_after(how, steps):
    """The most memory that this process has had, after a forward on 16 floats."""
    w, x = torch.tensor(1.0, requires_grad=True), torch.randn(16)

    def f(h):
        return 0.01 * torch.sin(h * w)

    state = x, x
    if how == "plain":
        for _ in range(steps // 2):
            state = layer(f, f, *state)
    else:
        rc.forward(rc.Repeat(lambda _: rc.alternate([f, f]), length=steps // 2), state)
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if "VmHWM" in line)


def host_memory(few=1000, many=101_000):
    """What each step of a long, small loop adds, each size in a process of its own."""
    cases = [(how, steps) for how in ("plain", OURS) for steps in (few, many)]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        a, b, c, d = pool.starmap(resident_after, cases, chunksize=1)
    sizes = {"plain": (b - a) // (many - few), OURS: (d - c) // (many - few)}
    table("Torch: host memory", {"Bytes for each step": sizes})
    verdict("Against the plain loop", sizes[OURS] / sizes["plain"], 1.5)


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
