"""Learn a damped pendulum's dynamics with a neural ODE and a reversible solver, in JAX.

McCallum and Foster (arXiv 2410.11648) make any one-step method algebraically reversible, by
carrying two copies of the solution that advance in turn. So the gradient is that of the
computed solution, in constant memory. The state is an angle in rad and its rate in rad/s.
"""

import argparse
import timeit
from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax

import revcore as rc

DT, COUPLING = (
    0.01,
    0.99,
)  # In s. A coupling nearer 1 is less stable, and inverts better.
SCALE = np.array([1.0, 3.0], "float32")  # The usual sizes of the angle and the rate.


def pendulum(y):
    """One metre long, with a damping of 0.5 per second."""
    angle, rate = y.T
    return jnp.stack([rate, -9.81 * jnp.sin(angle) - 0.5 * rate], -1)


def network(weights, y):
    first, bias, second = weights
    return 3 * SCALE * (jnp.tanh(y / SCALE @ first + bias) @ second)


def midpoint(field, dt, y):
    """The increment of the underlying method."""
    return dt * field(y + dt / 2 * field(y))


def step(field, carry, _):
    y, z = carry
    y = COUPLING * y + (1 - COUPLING) * z + midpoint(field, DT, z)
    return (y, z - midpoint(field, -DT, y)), y


def unstep(field, carry, *_):
    y, z = carry
    z = z + midpoint(field, -DT, y)
    return (y - (1 - COUPLING) * z - midpoint(field, DT, z)) / COUPLING, z


def solve(field, start, steps):
    return rc.scan(
        partial(step, field),
        (start, start),
        length=steps,
        inverse=partial(unstep, field),
    )[1]


def solve_plainly(field, start, steps):
    return jax.lax.scan(partial(step, field), (start, start), length=steps)[1]


def solve_with_diffrax(field, start, steps):
    """The underlying method alone, which takes half the evaluations, with checkpoints."""
    term, saved = diffrax.ODETerm(lambda t, y, _: field(y)), diffrax.SaveAt(steps=True)
    grid = diffrax.StepTo(DT * jnp.arange(steps + 1))
    options = {"saveat": saved, "stepsize_controller": grid, "max_steps": steps}
    return diffrax.diffeqsolve(
        term, diffrax.Midpoint(), 0, grid.ts[-1], None, start, **options
    ).ys


def misfit(solve, weights, start, observed):
    return jnp.mean(
        ((solve(partial(network, weights), start, len(observed)) - observed) / SCALE)
        ** 2
    )


def draw(path, observed, predicted, history):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(*np.moveaxis(observed[:, :4], -1, 0), "k:")
    left.plot(*np.moveaxis(predicted[:, :4], -1, 0))
    left.set(
        xlabel="Angle (rad)",
        ylabel="Rate (rad/s)",
        title="Pendulum (dotted) and network",
    )
    right.semilogy(history)
    right.set(xlabel="Iteration", ylabel="Misfit")
    figure.savefig(path, dpi=90)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150, help="of 10 ms")
    parser.add_argument("--iterations", type=int, default=400)
    parser.add_argument("--picture", help="where to save a PNG")
    args = parser.parse_args(argv)

    normal = np.random.default_rng(0).normal
    start = jnp.asarray(0.6 * SCALE * normal(size=(64, 2)))
    weights = [
        jnp.asarray(size * normal(size=shape))
        for size, shape in ((0.5, (2, 64)), (0.5, 64), (0.01, (64, 2)))
    ]
    data, programs = (start, solve_with_diffrax(pendulum, start, args.steps)), {}
    for solver in solve, solve_plainly, solve_with_diffrax:
        f = (
            jax.jit(jax.value_and_grad(partial(misfit, solver)))
            .lower(weights, *data)
            .compile()
        )
        seconds = min(
            timeit.repeat(
                lambda f=f: jax.block_until_ready(f(weights, *data)), number=1, repeat=9
            )
        )
        size = f.memory_analysis().temp_size_in_bytes
        print(f"{solver.__name__}: {1000 * seconds:.1f} ms, {size / 2**20:.2f} MiB")
        programs[solver] = f
    got, want = (
        jnp.concat(programs[s](weights, *data)[1], axis=None)
        for s in (solve, solve_plainly)
    )
    error = float(jnp.linalg.norm(got - want) / jnp.linalg.norm(want))
    print(f"gradients differ from lax.scan's by {error:.0e}")

    optimiser, history = (
        optax.adam(optax.cosine_decay_schedule(0.01, args.iterations)),
        [],
    )
    state = optimiser.init(weights)
    for _ in range(args.iterations):
        value, gradient = programs[solve](weights, *data)
        update, state = optimiser.update(gradient, state)
        weights = optax.apply_updates(weights, update)
        history.append(float(value))
    print(f"misfit {history[0]:.1e} -> {history[-1]:.1e}")
    if args.picture:
        beyond = 5 * args.steps  # Well past what it was trained on.
        predicted = solve(partial(network, weights), start, beyond)
        draw(
            args.picture,
            solve_with_diffrax(pendulum, start, beyond),
            predicted,
            history,
        )
    return error, history


if __name__ == "__main__":
    main()
