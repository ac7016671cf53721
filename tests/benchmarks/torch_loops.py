"""`scan` and `while_loop` on Torch, beside `torch.utils.checkpoint` in groups."""

import math
import multiprocessing
import time
from functools import partial

import array_api_compat.torch as xp
import torch
from torch.utils.checkpoint import checkpoint

import revcore as rc
from tests.benchmarks.measure import interleaved, ratio, relative_times, table, verdict
from tests.benchmarks.simulation import SLOTS, Wave
from tests.harness import relative_error
from tests.harness.on_torch import peak_bytes

PLAIN, GROUPS = "Plain loop", "`torch.utils.checkpoint`, in groups"
SCAN, WHILE = "`scan`", "`while_loop`"
GROUPS_UNTIL = "`torch.utils.checkpoint`, in groups, until a condition"


def loop(f, carry, xs):
    ys = []
    for x in xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


def in_groups(f, carry, xs):
    ys = []
    for own in xs.split(math.isqrt(len(xs))):
        carry, y = checkpoint(loop, f, carry, own, use_reentrant=False)
        ys.append(y)
    return carry, torch.cat(ys)


def until(run, f, carry, xs):
    """The same steps as a loop with a condition, which adds up the squares of its `y`s."""

    def body(own):
        i, total, carry = own
        carry, y = f(carry, xs[i])
        return i + 1, total + y.square().mean(), carry

    start = torch.tensor(0), torch.zeros(()), carry
    _, total, carry = run(lambda own: own[0] < len(xs), body, start, max_steps=len(xs))
    return carry, (total / len(xs)).sqrt()


def while_in_groups(cond, body, carry, max_steps):
    def group(carry):
        for _ in range(math.isqrt(max_steps)):
            if not cond(carry):
                break
            carry = body(carry)
        return carry

    while cond(carry):
        carry = checkpoint(group, carry, use_reentrant=False)
    return carry


LOOPS = {
    PLAIN: loop,
    GROUPS: in_groups,
    SCAN: rc.scan,
    GROUPS_UNTIL: partial(until, while_in_groups),
    WHILE: partial(until, rc.while_loop),
    "`Checkpoint(10)`": partial(rc.scan, memory=rc.Checkpoint(SLOTS)),
}


def compare(title, loops, f, init, xs, weight, seconds):
    def gradient(run):
        return torch.autograd.grad(run(f, init, xs)[1].square().mean(), weight)[0].cpu()

    runs = {name: partial(gradient, run) for name, run in loops.items()}
    want, times = runs[PLAIN](), interleaved(runs, seconds, least=5)
    state = sum(x.nbytes for x in init)
    peaks = {name: peak_bytes(run) / state for name, run in runs.items()}
    columns = {
        "Time": relative_times(times, PLAIN),
        "Peak, in states": {name: f"{peak:.1f}" for name, peak in peaks.items()},
        "Gradient error": {
            name: f"{relative_error(run(), want):.0e}" for name, run in runs.items()
        },
    }
    table(f"Torch: {title}, {len(xs):,} steps", columns)
    print()
    verdict("`scan`, time", ratio(times, SCAN, [GROUPS]), 1.0)
    verdict("`scan`, peak", peaks[SCAN] / peaks[GROUPS], 1.0)
    verdict("`while_loop`, time", ratio(times, WHILE, [GROUPS_UNTIL]), 1.3)


def wave(side, length, seconds):
    own = Wave(xp, side, length, 0.9)
    speed, rest = own.speed.requires_grad_(), torch.zeros_like(own.speed)
    inverted = partial(
        rc.scan, inverse=partial(own.unstep, speed), memory=rc.Reverse(slots=SLOTS)
    )
    loops = LOOPS | {"`inverse=`, 10 slots": inverted}
    f = partial(own.step, speed)
    compare("a damped wave", loops, f, (rest, rest), own.pulses, speed, seconds)


def cell(length, seconds):
    torch.manual_seed(0)
    w, u = (torch.randn(2, 32, 32) / 8).unbind()

    def step(carry, x):
        h = torch.tanh(carry[0] @ w + x @ u)
        return (h,), h[:, 0]

    init, xs = (torch.zeros(32, 32),), torch.randn(length, 32, 32)
    compare("a recurrent cell", LOOPS, step, init, xs, w.requires_grad_(), seconds)


def pendulum(name, length):
    """Solves a small ODE. Gives the seconds for each step, and the resident bytes added."""
    stiffness, h = torch.tensor(1.0, requires_grad=True), 0.001

    def slope(y):
        return torch.stack([y[1], -stiffness * y[0].sin() - 0.01 * y[1]])

    def step(y, _):
        a = slope(y)
        b = slope(y + h / 2 * a)
        c = slope(y + h / 2 * b)
        return y + h / 6 * (a + 2 * b + 2 * c + slope(y + h * c)), None

    def solve(length):
        y = torch.ones(2, 16)
        for _ in range(length if name == PLAIN else 0):
            y, _ = step(y, None)
        (y if name == PLAIN else rc.scan(step, y, length=length)[0]).sum().backward()
        with open("/proc/self/status") as status:
            return next(1024 * int(x.split()[1]) for x in status if "VmHWM" in x)

    before, start = solve(16), time.perf_counter()
    added = solve(length) - before
    return (time.perf_counter() - start) / length, added


def long_loops():
    """Each in a process of its own."""
    cases = [(PLAIN, 4096), (SCAN, 4096), (SCAN, 1000), (SCAN, 100_000)]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        found = pool.starmap(pendulum, cases, chunksize=1)
    rows = {
        f"{name}, {n:,} steps": own for (name, n), own in zip(cases, found, strict=True)
    }
    columns = {
        "Microseconds a step": {
            name: f"{1e6 * x:.0f}" for name, (x, _) in rows.items()
        },
        "Resident MiB added": {
            name: f"{x / 2**20:.1f}" for name, (_, x) in rows.items()
        },
    }
    table("Torch: a small ODE", columns)
    print()
    verdict("Resident memory", found[1][1] / found[0][1], 0.25)
    verdict("A step's time, at 100,000 against 1,000", found[3][0] / found[2][0], 1.1)


def report(side, length, seconds):
    wave(side, length, seconds)
    cell(length, seconds)
    if torch.get_default_device().type == "cpu":
        long_loops()
