"""Fit the weights of a sparse diffusion system through 1,000 implicit time steps.

Heat spreads round a ring. Each edge has its own conductance, and a steady wind makes
the matrix unsymmetric. From snapshots of a few experiments we recover the conductances.
Each evaluation of the loss and its gradient factorises the matrix once.

    python docs/examples/sparse_diffusion.py --backend torch
"""

import argparse

import numpy as np
from array_api_compat import array_namespace
from scipy.optimize import minimize

from revcore.ops import SparseSolver

WIND, DURATION, SNAPSHOTS = 0.5, 2.0, 10


class Ring:
    """Backward Euler steps: (I + dt L) u' = u, where L moves heat along the edges."""

    def __init__(self, nodes, steps):
        here = np.arange(nodes)
        there = (here + 1) % nodes
        self.solve = SparseSolver(
            rows=np.concatenate([here, there, here, there]),
            columns=np.concatenate([here, here, there, there]),
            size=nodes,
        )
        self.stride, self.dt = steps // SNAPSHOTS, DURATION / steps

    def values(self, log_conductance):
        """The matrix's entries. The solver sums the two that each diagonal gets."""
        xp = array_namespace(log_conductance)
        back = self.dt * xp.exp(log_conductance)
        forth = back + self.dt * WIND
        return xp.concat([1 + forth, -forth, -back, back])


def on_torch(ring, start):
    """The snapshots, and the misfit with its gradient, as functions of NumPy arrays."""
    import torch

    def snapshots(weights):
        values, heat, seen = ring.values(weights), torch.tensor(start), []
        for _ in range(SNAPSHOTS):
            for _ in range(ring.stride):
                heat = ring.solve(values, heat)
            seen.append(heat)
        return torch.stack(seen)

    def misfit(weights, observed):
        weights = torch.tensor(weights, requires_grad=True)
        loss = ((snapshots(weights) - observed) ** 2).sum()
        loss.backward()
        return loss.item(), weights.grad.numpy(force=True)

    return lambda weights: snapshots(torch.tensor(weights)), misfit


def on_jax(ring, start):
    """The same, with the loops as scans."""
    import jax

    jax.config.update("jax_enable_x64", True)

    def snapshots(weights):
        values = ring.values(weights)

        def interval(heat, _):
            heat = jax.lax.fori_loop(
                0, ring.stride, lambda _, heat: ring.solve(values, heat), heat
            )
            return heat, heat

        return jax.lax.scan(interval, start, length=SNAPSHOTS)[1]

    def loss(weights, observed):
        return ((snapshots(weights) - observed) ** 2).sum()

    return jax.jit(snapshots), jax.jit(jax.value_and_grad(loss))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["torch", "jax"], default="torch")
    parser.add_argument("--nodes", type=int, default=64)
    parser.add_argument("--steps", type=int, default=1000, help="solves per simulation")
    parser.add_argument("--iterations", type=int, default=25)
    options = parser.parse_args(argv)
    if options.steps < 1 or options.steps % SNAPSHOTS:
        parser.error(f"--steps must be a positive multiple of {SNAPSHOTS}")

    rng = np.random.default_rng(0)
    truth = rng.normal(scale=0.5, size=options.nodes)
    start = rng.normal(size=(options.nodes, 8))  # Eight experiments at once.
    lower = on_torch if options.backend == "torch" else on_jax
    snapshots, misfit = lower(Ring(options.nodes, options.steps), start)

    fit = minimize(
        misfit,
        x0=np.zeros(options.nodes),
        args=(snapshots(truth),),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": options.iterations},
    )
    error = np.abs(fit.x - truth).max()
    print(f"{fit.nfev} gradients, each through {options.steps} solves")
    print(f"worst log-conductance error: {np.abs(truth).max():.2f} -> {error:.1e}")
    return error


if __name__ == "__main__":
    main()
