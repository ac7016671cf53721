"""`scan` and `while_loop` on a 2-D wave, beside what their users would type instead."""

import math
import statistics
import time
from functools import partial

import numpy as np

import revcore as rc
from tests.benchmarks.measure import interleaved, ratio, relative_times, table, verdict
from tests.harness import relative_error

SIZES = {
    "cpu": (96, 4096),
    "device": (1024, 4096),
}  # The side of the grid, and the steps.
SLOTS = 10


class Wave:
    """Leapfrog, with a source, receivers, and a border that keeps `keep` a step."""

    def __init__(self, xp, side, length, keep):
        self.xp, self.length = xp, length
        edge = np.minimum(
            *np.meshgrid(*[np.minimum(np.arange(side), np.arange(side)[::-1])] * 2)
        )
        sponge = 1 - (1 - keep) * np.clip(1 - edge / 10, 0, None) ** 2
        spot = np.exp(-((np.indices((side, side)) - side / 3) ** 2).sum(0) / 4)
        t = np.arange(length)
        pulses = np.sin(t / 4) * np.sin(np.pi * t / 256) ** 2
        speed = 0.2 + 0.1 * np.sin(np.indices((side, side)).sum(0) / 9)
        self.sponge, self.spot, self.pulses, self.speed = (
            xp.asarray(x, dtype=xp.float32) for x in (sponge, spot, pulses, speed)
        )

    def push(self, speed, u, pulse):
        around = sum(self.xp.roll(u, s, axis=a) for s in (1, -1) for a in (0, 1))
        return speed * (around - 4.01 * u) + pulse * self.spot

    def step(self, speed, carry, pulse):
        u, v = carry
        v = self.sponge * (v + self.push(speed, u, pulse))
        u = u + v
        return (u, v), u[12, ::3]

    def unstep(self, speed, carry, pulse, _=None):
        u, v = carry
        u = u - v
        return u, v / self.sponge - self.push(speed, u, pulse)

    def loss(self, scan, speed):
        rest = self.xp.zeros_like(speed)
        return self.xp.mean(scan(self, speed, (rest, rest))[1] ** 2)


def ours(wave, speed, init, *, inverse=False, memory=None):
    undo = partial(wave.unstep, speed) if inverse else None
    return rc.scan(
        partial(wave.step, speed), init, wave.pulses, inverse=undo, memory=memory
    )


def two_levels(wave, speed, init):
    import jax

    def inner(carry, pulses):
        return jax.lax.scan(partial(wave.step, speed), carry, pulses)

    groups = next(
        n for n in range(math.isqrt(wave.length), 0, -1) if wave.length % n == 0
    )
    return jax.lax.scan(
        jax.checkpoint(inner, prevent_cse=False), init, wave.pulses.reshape(groups, -1)
    )


def plain(wave, speed, init):
    import jax

    return jax.lax.scan(partial(wave.step, speed), init, wave.pulses)


def equinox(wave, speed, init):
    from equinox.internal import scan

    return scan(
        partial(wave.step, speed),
        init,
        wave.pulses,
        kind="checkpointed",
        checkpoints=SLOTS,
    )


def reversing(wave, speed, init):
    import jax

    @jax.custom_vjp
    def run(speed, init):
        return plain(wave, speed, init)

    def forward(speed, init):
        last, ys = run(speed, init)
        return (last, ys), (speed, last)

    def backward(kept, cotangents):
        speed, last = kept

        def undo(carry, given):
            (state, g, total), (pulse, of_y) = carry, given
            state = wave.unstep(speed, state, pulse)
            term, g = jax.vjp(lambda s, c: wave.step(s, c, pulse), speed, state)[1](
                (g, of_y)
            )
            return (state, g, total + term), None

        start, given = (last, cotangents[0], 0 * speed), (wave.pulses, cotangents[1])
        _, g, total = jax.lax.scan(undo, start, given, reverse=True)[0]
        return total, g

    run.defvjp(forward, backward)
    return run(speed, init)


def compare(title, losses, argument, unit, want, seconds):
    """Print a table. Gives the times, the peaks in `unit`s, and the errors."""
    import jax

    programs, compiling = {}, {}
    for name, loss in losses.items():
        start = time.perf_counter()
        programs[name] = jax.jit(jax.grad(loss)).lower(argument).compile()
        compiling[name] = time.perf_counter() - start
    peaks = {
        n: f.memory_analysis().temp_size_in_bytes / unit for n, f in programs.items()
    }
    errors = {n: relative_error(f(argument), want) for n, f in programs.items()}
    runs = {
        n: lambda f=f: jax.block_until_ready(f(argument)) for n, f in programs.items()
    }
    times = interleaved(runs, seconds, least=3)
    base = next(iter(losses))
    columns = {
        "Time": relative_times(times, base),
        "Peak, in states": {n: f"{x:.1f}" for n, x in peaks.items()},
        "Gradient error": {n: f"{x:.0e}" for n, x in errors.items()},
        "Compiling, s": {n: f"{x:.2f}" for n, x in compiling.items()},
    }
    table(title, columns)
    print(f"\nThe first takes {1000 * statistics.median(times[base]):.0f} ms.\n")
    return times, peaks, errors


def judge(results, name, rival, memory, speed, error, spare=0):
    times, peaks, errors = results
    verdict(f"{name}, memory", peaks[name] / (peaks[rival] + spare), memory)
    verdict(f"{name}, time", ratio(times, name, [rival]), speed)
    verdict(f"{name}, error over its target", errors[name] / error, 1)


def waves(side, length, seconds):
    import jax
    import jax.numpy as jnp

    def run(title, keep, scans):
        wave = Wave(jnp, side, length, keep)
        losses = {name: partial(wave.loss, scan) for name, scan in scans.items()}
        want = jax.jit(jax.grad(partial(wave.loss, two_levels)))(wave.speed)
        return compare(
            f"{title}, {length} steps",
            losses,
            wave.speed,
            2 * wave.speed.nbytes,
            want,
            seconds,
        )

    hand, theirs, custom = (
        "Two levels, by hand",
        "Equinox, 10 checkpoints",
        "`custom_vjp`, by hand",
    )
    default, slots, repaired = "`scan`", "`Checkpoint(10)`", "`inverse=`, 10 slots"
    repair = partial(ours, inverse=True, memory=rc.Reverse(slots=SLOTS))
    scans = {hand: two_levels, default: ours, theirs: equinox}
    scans |= {slots: partial(ours, memory=rc.Checkpoint(SLOTS)), repaired: repair}
    if side**2 * length < 2**26:
        scans["`lax.scan`"] = plain
    results = run("A damped wave", 0.9, scans)
    judge(results, default, hand, 1.05, 1.15, 1e-5)
    judge(results, slots, theirs, 1.1, 0.8, 1e-5)
    judge(results, repaired, theirs, 1.1, 0.5, 1e-4)
    results = run("No damping", 1.0, {custom: reversing, repaired: repair})
    judge(results, repaired, custom, 1.0, 1.2, 1e-4, spare=SLOTS)


def adaptive(side, end, max_steps, seconds):
    """Diffrax's own solver and controller, stepped by its loop and by ours."""
    import diffrax
    import jax
    import jax.numpy as jnp

    wave = Wave(jnp, side, 1, 0.9)
    term = diffrax.ODETerm(
        lambda t, y, speed: (
            y[1],
            wave.push(speed, y[0], jnp.sin(t / 4)) - (1 - wave.sponge) * y[1],
        )
    )
    solver, control = diffrax.Tsit5(), diffrax.PIDController(rtol=1e-4, atol=1e-6)
    y0 = (jnp.zeros_like(wave.speed),) * 2

    def theirs(speed, **options):
        options |= {"stepsize_controller": control, "max_steps": max_steps}
        return jnp.mean(
            diffrax.diffeqsolve(term, solver, 0.0, end, 0.1, y0, speed, **options).ys[0]
            ** 2
        )

    def ours(speed):
        order, t0 = solver.error_order(term), jnp.float32(0)
        t1, pid = control.init(
            term, t0, end, y0, jnp.float32(0.1), speed, solver.func, order
        )

        def body(carry):
            t0, t1, y, state, pid = carry
            new, error, _, after, _ = solver.step(term, t0, t1, y, speed, state, False)
            keep, t0, t1, _, pid, _ = control.adapt_step_size(
                t0, t1, y, new, speed, error, order, pid
            )
            y, state = jax.tree.map(partial(jnp.where, keep), (new, after), (y, state))
            return t0, jnp.minimum(t1, end), y, state, pid

        init = t0, t1, y0, solver.init(term, t0, t1, y0, speed), pid
        return jnp.mean(
            rc.while_loop(lambda c: c[0] < end, body, init, max_steps=max_steps)[2][0]
            ** 2
        )

    want = jax.jit(jax.grad(theirs))(wave.speed)
    losses = {"Diffrax": theirs, "`while_loop`": ours}
    title = f"Adaptive steps to t = {end:.0f}, at most {max_steps}"
    results = compare(title, losses, wave.speed, 2 * wave.speed.nbytes, want, seconds)
    judge(results, "`while_loop`", "Diffrax", 1.1, 1.0, 1e-4)


def report(where, seconds):
    side, length = SIZES[where]
    for times in (1, 10) if where == "cpu" else (1,):
        waves(side, times * length, seconds)
        adaptive(side, times * 300.0, times * 4096, seconds)
