"""Every kind of public object that needs no framework, and a use for each."""

from functools import partial

import numpy as np

import revcore as rc
from revcore import blocks
from tests.stored import functions as f

X = np.sin(np.arange(32.0) ** 2).reshape(2, 2, 2, 4)
CHANNELS = np.array([0.1, -0.2, 0.3, 0.0])


def pair():
    return rc.alternate([f.bend, f.bend])


def run(steps, x, **options):
    (a, b), log_det, aux = rc.run(steps, (x, 0.5 * x), **options)
    extras = [*aux, *([] if log_det is None else [log_det])]
    return a * b + sum(extra.sum() for extra in extras)


def run_on_one(steps, x):
    y, log_det, _ = rc.run(steps, x)
    return y * y + log_det.sum()


def under(memory, x):
    return run([pair(), rc.Layer(f.mix), pair()], x, memory=memory)


def call(fn, x):
    return fn(x + 0)


def in_place(ops, x):
    scale_where, leaky_relu, batch_norm = ops
    gain = 1 + 0 * x[0, 0, 0]
    y, _ = batch_norm(x + 0, gain, 0 * gain, axis=-1)
    return leaky_relu(y * x) + scale_where(x + 0, x > 0, 3.0)


def solve(solver, x):
    return solver(2 + x[0, 0, 0, :3], x[1, 1, 1, :2])


def through(functions, x):
    forward, inverse, alternate, run = functions
    steps = alternate([f.bend, f.bend])
    a, b = forward(steps, (x, x))
    return inverse(steps, (b, a))[0] * run(steps, (a, b)).state[1]


def computations():
    """From a name to an object, and how to make an array from it and from `X`."""
    strategies = {
        "store": rc.Store(),
        "reverse": rc.Reverse(every=2, tolerance=1e-3, offload="host"),
        "checkpoint": rc.Checkpoint(2, on_drift="nan"),
        "budget": rc.Budget("1MiB"),
    }
    steps = [
        rc.Coupling(f.bend_with_aux, update=1, reads=[0], has_aux=True),
        rc.Rearrange(f.swap, f.swap),
        rc.Coupling(f.scale_and_shift, rc.affine, update=0),
        rc.Coupling(f.bend, rc.Combine(f.blend, f.unblend), update=1),
        rc.Bijection(f.double, f.halve, log_det=f.log_two),
        rc.Layer(f.mix),
        rc.Repeat(partial(f.always, pair()), length=2),
    ]
    coupling_blocks = [
        blocks.affine_coupling(f.scale_and_shift, update=0, bound=1.5),
        blocks.momentum([f.bend], gamma=0.8),
        blocks.grouped([f.bend, f.bend]),
        blocks.leapfrog(f.bend, 0.1, mass=2.0, length=3),
    ]
    array_blocks = [
        blocks.actnorm(CHANNELS, -CHANNELS),
        blocks.lu_linear(np.outer(CHANNELS, CHANNELS), [1, 0, 3, 2], [1.0, -1, 1, 1]),
        blocks.permute([3, 0, 2, 1]),
        blocks.squeeze(),
        blocks.unsqueeze(),
        blocks.split([1, 3]),
        blocks.join([1, 3]),
        blocks.residual(f.bend, log_det=True),
        blocks.residual(f.bend, tolerance=1e-12, log_det=f.same),
    ]
    ops = rc.ops.scale_where, rc.ops.leaky_relu, rc.ops.batch_norm_leaky_relu
    return {
        "steps": (steps, run),
        "coupling_blocks": (coupling_blocks, run),
        "array_blocks": (array_blocks, run_on_one),
        **{name: (memory, under) for name, memory in strategies.items()},
        "chunked": (rc.chunked(f.bend, 2, axis=1), call),
        "rule": (rc.Rule(f.square, f.square_backward), call),
        "host_rule": (rc.HostRule(f.square, f.square_backward, out_like=f.same), call),
        "ops": (ops, in_place),
        "sparse_solver": (rc.ops.SparseSolver([0, 0, 1], [0, 1, 1], 2), solve),
        "functions": ((rc.forward, rc.inverse, rc.alternate, rc.run), through),
    }


def value_and_gradient(backend, use, thing):
    x = backend.arrays(X)
    (gradient,) = backend.gradients(lambda x: backend.xp.sin(use(thing, x)).sum(), x)
    return [backend.numpy(use(thing, x)), gradient]
