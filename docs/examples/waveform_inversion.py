"""Find a buried body from the sound that passes through it, in JAX.

Shots on each side of a square of rock are heard all around it. The border absorbs,
so the time step loses information there, and its inverse holds only for a few dozen steps.
`scan` repairs that from a few kept states. All quantities are in SI units.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import revcore as rc

CELLS, BORDER, DX, DT = 72, 12, 10.0, 1.5e-3  # In cells, cells, m and s.
ROCK, FREQUENCY = 2000.0, 15.0  # In m/s and Hz.
Z, X = np.indices((CELLS, CELLS))
DEPTH = np.maximum(BORDER - np.minimum.reduce([Z, X, CELLS - 1 - Z, CELLS - 1 - X]), 0)
KEEP = np.exp(-150.0 * DT * (DEPTH / BORDER) ** 2)  # A damping of up to 150 per second.
NEAR, FAR = BORDER + 1, CELLS - BORDER - 2
EDGE = np.maximum(abs(2 * Z - NEAR - FAR), abs(2 * X - NEAR - FAR)) == FAR - NEAR
RECEIVERS = tuple(index[::4] for index in np.nonzero(EDGE))
SHOTS = np.array(
    [(NEAR, 30), (FAR, 42), (42, NEAR), (30, FAR), (NEAR, FAR), (FAR, NEAR)]
)
TRUTH = ROCK + 200 * np.exp(-((Z - 38) ** 2 + (X - 32) ** 2) * DX**2 / 80.0**2)


def ricker(steps):
    """The source's strength at each step, in Pa/s^2."""
    phase = (np.pi * (FREQUENCY * DT * np.arange(steps) - 1.2)) ** 2
    return 1e6 * (1 - 2 * phase) * np.exp(-phase)


def acceleration(speed, source, pressure, strength):
    p = jnp.pad(pressure, 1)
    laplacian = (
        p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * pressure
    ) / DX**2
    return speed**2 * laplacian + strength * source


def step(force, carry, strength):
    pressure, rate = carry
    rate = KEEP * (rate + DT * force(pressure, strength))
    pressure = pressure + DT * rate
    return (pressure, rate), pressure[RECEIVERS]


def unstep(force, carry, strength, heard):
    pressure, rate = carry
    pressure = pressure - DT * rate
    return pressure, rate / KEEP - DT * force(pressure, strength)


def survey(speed, steps, plain=False):
    """What the receivers hear of each shot, in Pa."""

    def shot(place):
        force = partial(acceleration, speed, (place[0] == Z) & (place[1] == X))
        scan = (
            jax.lax.scan if plain else partial(rc.scan, inverse=partial(unstep, force))
        )
        return scan(partial(step, force), (jnp.zeros_like(speed),) * 2, ricker(steps))[
            1
        ]

    return jax.vmap(shot)(SHOTS)


def misfit(speed, observed, plain=False):
    residual = survey(speed, observed.shape[1], plain) - observed
    return jnp.sum(residual**2) / jnp.sum(observed**2)


def draw(path, speed, history):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.8), layout="constrained")
    *maps, curve = figure.subplots(1, 3)
    for axes, field, title in zip(
        maps, (TRUTH, speed), ("True", "Recovered"), strict=True
    ):
        image = axes.imshow(
            field,
            vmin=ROCK - 20,
            vmax=TRUTH.max(),
            extent=(0, CELLS * DX, CELLS * DX, 0),
        )
        axes.set(title=title, xlabel="m")
    figure.colorbar(image, label="Speed of sound (m/s)")
    curve.semilogy(history)
    curve.set(xlabel="Iteration", ylabel="Misfit")
    figure.savefig(path, dpi=90)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="of time, in each shot")
    parser.add_argument("--iterations", type=int, default=40)
    parser.add_argument("--picture", help="where to save a PNG")
    args = parser.parse_args(argv)

    observed, speed = (
        survey(jnp.asarray(TRUTH), args.steps, plain=True),
        jnp.full(TRUTH.shape, ROCK, float),
    )
    ours, plain = (
        jax.jit(jax.value_and_grad(partial(misfit, plain=p)))
        .lower(speed, observed)
        .compile()
        for p in (False, True)
    )
    got, want = (f(speed, observed)[1] for f in (ours, plain))
    error = float(jnp.linalg.norm(got - want) / jnp.linalg.norm(want))
    sizes = [f.memory_analysis().temp_size_in_bytes / 2**20 for f in (ours, plain)]
    print(f"{sizes[0]:.1f} MiB, against {sizes[1]:.1f} for lax.scan")
    print(f"their gradients differ by {error:.0e}")

    # Steps of up to 8 m/s. The large `eps` spares cells that the sound says little of.
    optimiser, history = optax.adam(8.0, eps=0.1 * float(jnp.abs(got).max())), []
    state = optimiser.init(speed)
    for _ in range(args.iterations):
        value, gradient = ours(speed, observed)
        update, state = optimiser.update(gradient, state)
        speed = optax.apply_updates(speed, update)
        history.append(float(value))
    print(f"misfit {history[0]:.1e} -> {history[-1]:.1e}")
    if args.picture:
        draw(args.picture, speed, history)
    return error, history


if __name__ == "__main__":
    main()
