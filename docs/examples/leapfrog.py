"""The gradient of a 100,000-step simulation, in JAX.

These are the chains of Fermi, Pasta, Ulam and Tsingou: masses joined by slightly
nonlinear springs. Energy leaves the lowest mode, and much later comes back. We ask how
the share that is in that mode at the end depends on the nonlinearity.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import revcore as rc
from revcore import blocks

MASSES, DT, NONLINEARITY = 32, 0.1, 0.25
WAVES = np.pi * np.arange(1, 4) / (MASSES + 1)  # Of the three lowest modes.
MODES = np.sin(np.arange(1, MASSES + 1)[:, None] * WAVES)
STRATEGIES = {
    "Store()": rc.Store(),
    "Reverse()": rc.Reverse(),
    'Reverse(on_drift="ignore")': rc.Reverse(on_drift="ignore"),
}


def force(nonlinearity, q):
    stretch = jnp.diff(jnp.pad(q, [(0, 0), (1, 1)]))
    return jnp.diff(stretch + nonlinearity * stretch**2)


def start(chains):
    """Each chain at rest in the lowest mode, with an amplitude of its own."""
    q = jnp.asarray(np.linspace(1, 0.8, chains)[:, None] * MODES[:, 0])
    return q, jnp.zeros_like(q)


def energies(q, p):
    return (p @ MODES) ** 2 + (2 * np.sin(WAVES / 2) * (q @ MODES)) ** 2


def share(nonlinearity, state, length, memory):
    """Of the energy, in the lowest mode after `length` steps."""
    steps = blocks.leapfrog(partial(force, nonlinearity), DT, length=length)
    end = rc.forward(steps, state, memory=memory)
    return jnp.mean(energies(*end)[:, 0] / energies(*state)[:, 0])


def compiled(state, length, memory):
    differentiate = jax.value_and_grad(partial(share, length=length, memory=memory))
    return jax.jit(differentiate).lower(NONLINEARITY, state).compile()


def temporary_bytes(program):
    return program.memory_analysis().temp_size_in_bytes


def draw(path, state, length, lengths, memory):
    from matplotlib.figure import Figure

    stride = max(length // 200, 1)
    steps = blocks.leapfrog(partial(force, NONLINEARITY), DT, length=stride)
    advance, history = jax.jit(partial(rc.forward, steps)), []
    for _ in range(length // stride + 1):
        history.append(energies(*state)[0])
        state = advance(state)
    figure = Figure(figsize=(8, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    shares = np.array(history) / history[0][0]
    left.plot(
        stride * np.arange(len(shares)), shares, label=["Mode 1", "Mode 2", "Mode 3"]
    )
    left.set(xlabel="Step", ylabel="Share of the first chain's energy", ylim=(0, 1.2))
    for name, sizes in memory.items():
        right.loglog(lengths, np.array(sizes) / 2**20, ".-", label=name)
    right.set(xlabel="Steps", ylabel="Memory for the gradient (MiB)")
    right.margins(y=0.15)
    left.legend(loc="upper center", ncols=3, fontsize=8)
    right.legend(loc="upper left", fontsize=8)
    figure.savefig(path, dpi=90)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=100_000, help="time steps")
    parser.add_argument("--chains", type=int, default=64)
    parser.add_argument(
        "--compare",
        type=int,
        nargs="*",
        default=[1000, 10_000, 100_000],
        help="the numbers of steps at which to compare the strategies' memory",
    )
    parser.add_argument("--picture", help="where to save a PNG")
    args = parser.parse_args(argv)

    state = start(args.chains)
    program = compiled(state, args.length, rc.Reverse())
    value, slope = map(float, program(NONLINEARITY, state))
    print(f"share in the lowest mode {value:.5f}, its derivative {slope:.5f}")
    # These programs are compiled and never run: the largest would need over a gigabyte.
    lengths = args.compare
    memory = {
        name: [temporary_bytes(compiled(state, n, strategy)) for n in lengths]
        for name, strategy in STRATEGIES.items()
    }
    for name, sizes in memory.items():
        print(
            f"{name}: bytes by number of steps", dict(zip(lengths, sizes, strict=True))
        )
    if args.picture:
        draw(args.picture, state, args.length, lengths, memory)
    return value, slope, temporary_bytes(program), memory


if __name__ == "__main__":
    main()
