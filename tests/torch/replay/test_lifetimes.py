"""Nothing leaks, even with the cycle collector off, and nothing strays to the host."""

import contextlib
import gc
import warnings

import pytest
import torch
import torch._dynamo  # A budget loads it, and with it SymPy, which adds warning filters.
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import revcore as rc
from revcore_torch._replay import host
from tests.harness.on_torch import peak_bytes
from tests.torch.models import WIDTH, couple, data, every_run, score, stack


def live_tensors():
    return sum(issubclass(type(x), torch.Tensor) for x in gc.get_objects())


def full_step(run, fs, state):
    score(run(fs, state)).backward()


def forward_alone(run, fs, state):
    run(fs, state)


def part_of_a_retained_graph(run, fs, state):
    torch.autograd.grad(score(run(fs, state)), fs[2][1].weight, retain_graph=True)


def failing(calls):
    def step(run, fs, state):
        left = [calls]

        def flaky(x):
            left[0] -= 1
            return fs[0](x) * (1 / max(left[0], 0))

        with contextlib.suppress(ZeroDivisionError):
            score(run([fs[1], flaky, *fs[2:]], state)).backward()
        assert left[0] <= 0

    return step


STEPS = {
    "full step": full_step,
    "forward alone": forward_alone,
    "part of a retained graph": part_of_a_retained_graph,
    "a branch that raises": failing(1),
    "a replay that raises": failing(2),
}


@pytest.mark.slow
@every_run
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_fifty_steps_leak_nothing(run, step):
    fs, state = stack(extra=lambda: [nn.Dropout(), nn.BatchNorm1d(16)]), data()
    filters = list(warnings.filters)
    gc.freeze()  # Counting only younger objects is quick.
    gc.disable()
    try:
        for _ in range(2):
            step(run, fs, state)
        before = live_tensors()
        for _ in range(50):
            step(run, fs, state)
        assert live_tensors() <= before
    finally:
        gc.enable()
        gc.unfreeze()
    assert not nn.modules.module._global_forward_pre_hooks
    assert warnings.filters == filters


def peak(depth, work, extra=lambda: [nn.Dropout(0.1)]):
    fs, state = stack(depth, extra, torch.float32), data(2**14, torch.float32)
    for p in fs.parameters():
        p.grad = torch.zeros_like(p)
    return peak_bytes(lambda: work(fs, state))


def with_context(fs, state):
    context = fs[0](state[0])
    score(couple([lambda x, f=f: f(x) * context for f in fs], state)).backward()


def with_aux(fs, state):
    losses = []

    def branch(f, x):
        losses.append((y := f(x)).square().mean())
        return y

    couple([lambda x, f=f: branch(f, x) for f in fs], state)
    sum(losses).backward()


def twice(fs, state):
    loss = score(couple(fs, state))
    loss.backward(retain_graph=True)
    loss.backward()


def nested(fs, state):
    score(
        couple([lambda x, f=f: sum(couple([f, f], (x, x))) / 4 for f in fs], state)
    ).backward()


def autocast(fs, state):
    with torch.autocast(state[0].device.type, torch.bfloat16):
        loss = score(couple(fs, state))
    loss.backward()


@pytest.mark.slow
@pytest.mark.parametrize("work", [with_context, with_aux, twice, nested, autocast])
def test_everyday_uses_stay_flat(work):
    assert peak(24, work) <= 1.05 * peak(4, work)


@pytest.mark.parametrize("shape", [(512, 512), (2**18,)])
def test_a_large_constant_buffer_is_not_kept_per_step(shape):
    class Masked(nn.Identity):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.ones(shape))

    def work(fs, state):
        score(couple(fs, state)).backward()

    assert peak(24, work, lambda: [Masked()]) <= 1.05 * peak(
        4, work, lambda: [Masked()]
    )


def test_autocast_keeps_no_copy_of_each_steps_weights():
    def peak(depth):
        fs, x = (
            nn.ModuleList(nn.Linear(256, 256) for _ in range(depth)),
            torch.randn(8, 256),
        )
        for p in fs.parameters():
            p.grad = torch.zeros_like(p)
        return peak_bytes(lambda: autocast(fs, (x, x)))

    assert peak(24) <= 1.05 * peak(4)


def test_a_spent_graph_holds_no_state():
    def held():
        return sum(
            type(x).__name__ in ("SavedState", "Frame") for x in gc.get_objects()
        )

    gc.collect()
    before = held()
    loss = score(couple(stack(), data()))
    assert held() == before + 6
    loss.backward()
    assert held() == before


def test_a_step_is_done_before_the_next_is_replayed():
    fs, events = stack(3), []
    for i, f in enumerate(fs):
        f[0].weight.register_post_accumulate_grad_hook(
            lambda _, i=i: events.append(f"grad {i}")
        )
    branches = [
        lambda x, i=i: events.append(f"replay {i}") or fs[i](x) for i in range(3)
    ]
    loss = score(couple(branches, data()))
    events.clear()
    loss.backward()
    assert events == [f"{what} {i}" for i in (2, 1, 0) for what in ("replay", "grad")]


class Strays(TorchDispatchMode):
    """Notes operations that mix devices, or that would wait for one."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [
            x
            for x in tree_leaves((args, kwargs, result))
            if isinstance(x, torch.Tensor)
        ]
        if any(x.is_cpu and x.is_floating_point() and x.ndim for x in tensors):
            self.seen.append(func)
        return result


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("on_drift", ["raise", "nan"])
def test_no_tensor_strays_from_the_meta_device(exact, on_drift):
    """A meta tensor has no data, so reading one on the host would raise too."""
    fs = stack(
        extra=lambda: [nn.Dropout(), nn.BatchNorm1d(16)], dtype=torch.float32
    ).to("meta")
    x = torch.empty(5, WIDTH, device="meta")
    swap = rc.Rearrange(lambda s: s[::-1], lambda s: s[::-1])
    steps = [
        rc.alternate(fs[:2]),
        swap,
        rc.Layer(lambda s: (fs[2](s[0]), s[1])),
        rc.alternate(fs[3:]),
    ]
    with Strays() as strays:
        score(
            rc.forward(steps, (x, x), exact=exact, memory=rc.Reverse(on_drift=on_drift))
        ).backward()
    assert not strays.seen
    assert all(p.grad.is_meta for p in fs.parameters())


@pytest.mark.parametrize(
    ("on_drift", "waits"), [("raise", 1), ("nan", 0), ("ignore", 0)]
)
def test_the_backward_waits_for_the_device_at_most_once(monkeypatch, on_drift, waits):
    monkeypatch.setattr(host, "_DTYPES", set())  # As on a device, NumPy gets no view.
    fs, reads = stack(6), []
    steps = [rc.alternate(fs[:3]), rc.Layer(lambda s: s[::-1]), rc.alternate(fs[3:])]
    state = data()
    for _ in range(2):
        state = rc.forward(steps, state, memory=rc.Reverse(on_drift=on_drift))
    for name in ("tolist", "item", "__bool__", "__float__", "cpu", "numpy"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor, name, lambda x, f=original: reads.append(f) or f(x)
        )
    score(state).backward()
    assert len(reads) == waits


def test_exact_reversal_takes_one_plane_for_each_stream():
    fs = [
        nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).bfloat16()
        for _ in range(4)
    ]
    x = torch.randn(2048, 64, dtype=torch.bfloat16, requires_grad=True)

    def peak(**options):
        steps = rc.alternate(fs)
        return peak_bytes(
            lambda: torch.add(*rc.forward(steps, (x, x), **options)).sum().backward()
        )

    plane = 8 * x.numel()
    assert peak() - peak(exact=False) < 2 * plane
