"""Fit a pair potential to a radial distribution function, through the dynamics, in JAX.

Liquid argon in a periodic box, with Lennard-Jones forces and velocity Verlet, which is its
own inverse with time reversed. A step's activations hold every pair of atoms, and its carry
only the atoms. Units are nm, ps, daltons and kJ/mol.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import revcore as rc

SIDE, BOX, MASS, DT = 4, 1.46, 39.948, 0.01  # 64 atoms, at 1.36 g/cm^3.
THERMAL = 0.008314 * 90  # kT at 90 K.
ARGON, GUESS = np.log([0.3405, 0.996]), np.log([0.32, 1.1])  # Of sigma and epsilon.
RADII = np.linspace(0.28, 0.7, 22)
PAIRS = np.triu_indices(SIDE**3, 1)


def distances(positions):
    """Between nearest images, so positions need no wrapping, which could not be undone."""
    gaps = positions[PAIRS[0]] - positions[PAIRS[1]]
    return jnp.linalg.norm(gaps - BOX * jnp.round(gaps / BOX), axis=-1)


def energy(parameters, positions):
    (sigma, epsilon), r = jnp.exp(parameters), distances(positions)
    taper = jnp.clip(1 - (2 * r / BOX) ** 8, min=0) ** 2  # To zero at half the box.
    return jnp.sum(4 * epsilon * ((sigma / r) ** 12 - (sigma / r) ** 6) * taper)


def verlet(parameters, dt, atoms):
    positions, velocities = atoms
    positions = positions + dt / 2 * velocities
    velocities = velocities - dt / MASS * jax.grad(energy, 1)(parameters, positions)
    return positions + dt / 2 * velocities, velocities


def radial_distribution(positions):
    """With a Gaussian for each bin, so that it has a derivative."""
    width, r = RADII[1] - RADII[0], distances(positions)
    density = jax.scipy.stats.norm.pdf(r[:, None], RADII, width).mean(0)
    return density * BOX**3 / (4 * np.pi * RADII**2)


def simulate(parameters, atoms, steps, plain=False):
    """The last positions and velocities, and the mean distribution on the way."""

    def step(atoms, _):
        atoms = verlet(parameters, DT, atoms)
        return atoms, radial_distribution(atoms[0])

    def unstep(atoms, *_):
        return verlet(parameters, -DT, atoms)

    scan = jax.lax.scan if plain else partial(rc.scan, inverse=unstep)
    atoms, seen = scan(step, atoms, length=steps)
    return atoms, seen.mean(0)


def misfit(parameters, atoms, target, steps, plain=False):
    return jnp.mean((simulate(parameters, atoms, steps, plain)[1] - target) ** 2)


def liquid():
    """A cubic lattice, melted for 3 ps."""
    lattice = np.indices((SIDE,) * 3).reshape(3, -1).T * BOX / SIDE
    velocities = (
        np.random.default_rng(0).normal(size=lattice.shape) * (THERMAL / MASS) ** 0.5
    )
    return simulate(
        ARGON, (jnp.asarray(lattice), jnp.asarray(velocities)), 300, plain=True
    )[0]


def draw(path, curves, history):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    for (name, curve), style in zip(curves.items(), ("ko", "--", "-"), strict=True):
        left.plot(RADII, curve, style, label=name)
    left.set(xlabel="Distance (nm)", ylabel="g(r)")
    left.legend()
    right.semilogy(history)
    right.set(xlabel="Iteration", ylabel="Misfit")
    figure.savefig(path, dpi=90)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    # The liquid is chaotic, so over more than a picosecond or two gradients are noise.
    parser.add_argument("--steps", type=int, default=80, help="of 10 fs")
    parser.add_argument("--iterations", type=int, default=60)
    parser.add_argument("--picture", help="where to save a PNG")
    args = parser.parse_args(argv)

    atoms, parameters = liquid(), jnp.asarray(GUESS)
    observe = jax.jit(lambda parameters: simulate(parameters, atoms, args.steps)[1])
    loss = partial(misfit, atoms=atoms, target=observe(ARGON), steps=args.steps)
    ours, plain = (
        jax.jit(jax.value_and_grad(partial(loss, plain=p))).lower(parameters).compile()
        for p in (False, True)
    )
    got, want = (f(parameters)[1] for f in (ours, plain))
    error = float(jnp.linalg.norm(got - want) / jnp.linalg.norm(want))
    sizes = [f.memory_analysis().temp_size_in_bytes / 2**20 for f in (ours, plain)]
    print(f"{sizes[0]:.1f} MiB, against {sizes[1]:.1f} for lax.scan")
    print(f"their gradients differ by {error:.0e}")

    optimiser, history = optax.adam(0.005, b1=0.7), []
    state = optimiser.init(parameters)
    for _ in range(args.iterations):
        value, gradient = ours(parameters)
        update, state = optimiser.update(gradient, state)
        parameters = optax.apply_updates(parameters, update)
        history.append(float(value))
    sigma, epsilon = np.exp(parameters)
    print(f"misfit {history[0]:.1e} -> {history[-1]:.1e}")
    print(f"sigma {sigma:.4f} nm, epsilon {epsilon:.3f} kJ/mol")
    if args.picture:
        sets = {"Argon": ARGON, "First guess": GUESS, "Fitted": parameters}
        draw(args.picture, {name: observe(own) for name, own in sets.items()}, history)
    return error, history


if __name__ == "__main__":
    main()
