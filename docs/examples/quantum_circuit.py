"""Prepare the ground state of a ring of spins with a parametrised circuit, in PyTorch.

The Hamiltonian is the transverse-field Ising model at its critical point, -sum(ZZ + X), in
units of the coupling. Each layer is unitary, so its inverse is as stable as an inverse can
be, and the backward needs a few state vectors at any depth.
"""

import argparse
import math
from functools import partial

import torch

import revcore as rc


def bonds(qubits):
    """The sum of ZZ over neighbours, for each basis state."""
    spins = 1.0 - 2 * (torch.arange(2**qubits)[:, None] >> torch.arange(qubits) & 1)
    return (spins * spins.roll(1, 1)).sum(1)


def flip(state, qubit):
    return state.view(-1, 2, 2**qubit).flip(1).view(-1)


def qubits_of(state):
    return range(len(state).bit_length() - 1)


def mix(state, angle):
    """exp(i angle X) on every qubit."""
    for qubit in qubits_of(state):
        state = angle.cos() * state + 1j * angle.sin() * flip(state, qubit)
    return state


def layer(zz, state, angles):
    return mix(state * torch.exp(1j * angles[0] * zz), angles[1]), None


def unlayer(zz, state, angles, _):
    return mix(state, -angles[1]) * torch.exp(-1j * angles[0] * zz)


def energy(zz, angles, plain=False):
    state = torch.full(zz.shape, len(zz) ** -0.5, dtype=torch.complex64)
    if plain:
        for own in angles:
            state, _ = layer(zz, state, own)
    else:
        state, _ = rc.scan(
            partial(layer, zz), state, angles, inverse=partial(unlayer, zz)
        )
    return -torch.vdot(
        state, zz * state + sum(flip(state, q) for q in qubits_of(state))
    ).real


def draw(path, history, exact):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5, 3), layout="constrained")
    axes = figure.subplots()
    axes.semilogy([abs(value - exact) for value in history])
    axes.set(xlabel="Iteration", ylabel="Energy above the ground state")
    figure.savefig(path, dpi=90)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--qubits", type=int, default=12)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument("--picture", help="where to save a PNG")
    args = parser.parse_args(argv)

    # It starts as a fast annealing, from the field alone to the whole Hamiltonian.
    zz, ramp = bonds(args.qubits), torch.linspace(0, 1, args.layers)
    angles = (0.2 * torch.stack([ramp, 1 - ramp / 2], 1)).requires_grad_()
    got, want = (
        torch.autograd.grad(energy(zz, angles, p), angles)[0] for p in (False, True)
    )
    error = float((got - want).norm() / want.norm())
    print(f"gradients differ from the plain loop's by {error:.0e}")

    optimiser, history = torch.optim.Adam([angles], 0.005), []
    for _ in range(args.iterations):
        optimiser.zero_grad()
        (value := energy(zz, angles)).backward()
        optimiser.step()
        history.append(value.item())
    exact = -2 / math.sin(math.pi / (2 * args.qubits))
    print(
        f"energy {history[0]:.4f} -> {history[-1]:.4f}; the ground state has {exact:.4f}"
    )
    if args.picture:
        draw(args.picture, history, exact)
    return error, [value - exact for value in history]


if __name__ == "__main__":
    main()
