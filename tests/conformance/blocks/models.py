"""Each block as steps and as a plain loop that uses no revcore code, and their oracles."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import optree
import pytest
from array_api_compat import array_namespace

import revcore as rc
from revcore import blocks
from tests.conformance.models import normal
from tests.harness import ROUNDING, finite_difference

C = 4
ORDER, SIGN = [2, 0, 3, 1], [1.0, -1.0, -1.0, 1.0]

# The default tolerance of a fixed-point inverse is 2e-12, or 6e-6 in float32. The other
# blocks get a few hundred roundings, magnified by a condition number of about 10.
TOLERANCE = {dtype: 10 * error for dtype, error in ROUNDING.items()}


def bend(w, x):
    """A contraction, for the small weights used here."""
    return array_namespace(x).tanh(x @ w)


def scale_and_shift(w, x):
    return 3 * x @ w[0], bend(w[1], x)


@dataclass(frozen=True)
class Block:
    """`steps(w)` and `plain(xp, w, state)` compute the same.

    Attributes:
        shapes: Of the weights.
        streams: The shape of one example in each stream; a bare shape for a bare array.
    """

    name: str
    shapes: list
    streams: object
    steps: object
    plain: object

    def data(self, batch=2):
        shapes = self.streams if isinstance(self.streams, list) else [self.streams]
        state = tuple(normal(2, *((batch, *shape) for shape in shapes)))
        bare = shapes is not self.streams
        return normal(1, *self.shapes, scale=0.15), state[0] if bare else state


def plain_squeeze(xp, x, factors, axis):
    """One strided slice for each position in a patch, interleaved with the channels."""
    axis %= x.ndim
    lead = (slice(None),) * (1 if axis == x.ndim - 1 else 2)
    corners = [
        x[lead + tuple(slice(i, None, f) for i, f in zip(at, factors, strict=True))]
        for at in np.ndindex(*factors)
    ]
    shape = corners[0].shape
    stack = xp.stack(corners, axis=axis + 1)
    return xp.reshape(stack, (*shape[:axis], -1, *shape[axis + 1 :]))


def squeezed(shape, factors, axis):
    options = {"factor": factors, "axis": axis}
    return Block(
        f"squeeze {len(factors)}d",
        [],
        shape,
        lambda w: blocks.squeeze(len(factors), **options),
        lambda xp, w, x: plain_squeeze(xp, x, factors, axis),
    )


def plain_lu(xp, factors, x):
    """Channels along axis 1, one by one: U, then L, then the permutation."""
    v = [x[:, i] for i in range(C)]
    v = [
        SIGN[i] * xp.exp(factors[i, i]) * v[i]
        + sum(factors[i, j] * v[j] for j in range(i + 1, C))
        for i in range(C)
    ]
    v = [v[i] + sum(factors[i, j] * v[j] for j in range(i)) for i in range(C)]
    return xp.stack([v[i] for i in ORDER], axis=1)


def plain_affine(xp, w, state):
    log_scale, shift = scale_and_shift(w, state[0])
    return state[0], state[1] * xp.exp(0.8 * xp.tanh(log_scale / 0.8)) + shift


def plain_momentum(gamma, ws, state):
    x, v = state
    for w in ws:
        v = gamma * v + (1 - gamma) * bend(w, x)
        x = x + v
    return x, v


def plain_grouped(xp, w, state):
    a = state[0] + bend(w[0], state[1] + state[2])
    b = state[1] + bend(w[1], a)
    return a, b, state[2] + bend(w[2], b)


def plain_leapfrog(xp, w, state):
    (q, p), dt, mass = state, 0.3 + w[1], 1 + w[2]
    for _ in range(3):
        p = p + dt / 2 * bend(w[0], q)
        q = q + dt * p / mass
        p = p + dt / 2 * bend(w[0], q)
    return q, p


def multiscale(w):
    """Rearrangements of single streams, within an exact segment."""
    return [
        blocks.split([2 * C, 1]),
        blocks.split(stream=0),
        rc.Coupling(partial(bend, w[0]), update=1, reads=[0]),
        blocks.permute(ORDER, stream=1),
        blocks.join([C, 1], stream=1),
    ]


def plain_multiscale(xp, w, x):
    b = x[..., C : 2 * C] + bend(w[0], x[..., :C])
    return x[..., :C], xp.concat([b[..., ORDER], x[..., 2 * C :]], axis=-1)


REARRANGEMENTS = [
    Block(
        "split",
        [],
        (6, 2),
        lambda w: blocks.split(3, axis=1),
        lambda xp, w, x: (x[:, :2], x[:, 2:4], x[:, 4:]),
    ),
    Block(
        "join",
        [],
        [(1,), (C,)],
        lambda w: blocks.join([1, C]),
        lambda xp, w, s: xp.concat(s, axis=-1),
    ),
    Block(
        "permute",
        [],
        (C, 2),
        lambda w: blocks.permute(ORDER, axis=1),
        lambda xp, w, x: xp.stack([x[:, i] for i in ORDER], axis=1),
    ),
    squeezed((6, 2), (3,), -1),
    squeezed((2, 2, 4), (2, 2), 1),
    squeezed((2, 2, 3, 2), (2, 1, 3), -1),
]
TRAINED = [
    Block("multiscale", [(C, C)], (2, 2 * C + 1), multiscale, plain_multiscale),
    Block(
        "actnorm",
        [(C,), (C,)],
        [(2,), (C, 3)],
        lambda w: blocks.actnorm(*w, axis=1, stream=1),
        lambda xp, w, s: (s[0], s[1] * xp.exp(w[0])[:, None] + w[1][:, None]),
    ),
    Block(
        "lu_linear",
        [(C, C)],
        (C, 2, 2),
        lambda w: blocks.lu_linear(w[0], ORDER, SIGN, axis=1),
        lambda xp, w, x: plain_lu(xp, w[0], x),
    ),
    Block(
        "affine_coupling",
        [(C, C)] * 2,
        [(2, C)] * 2,
        lambda w: blocks.affine_coupling(
            partial(scale_and_shift, w), update=1, bound=0.8
        ),
        plain_affine,
    ),
    Block(
        "residual",
        [(C, C)],
        (2, C),
        lambda w: blocks.residual(partial(bend, w[0]), log_det=True),
        lambda xp, w, x: x + bend(w[0], x),
    ),
    Block(
        "momentum",
        [(C, C)] * 2,
        [(C,)] * 2,
        lambda w: blocks.momentum(partial(bend, own) for own in w),
        lambda xp, w, state: plain_momentum(0.9, w, state),
    ),
    Block(
        "learnt momentum",
        [(C, C), (C,)],
        [(C,)] * 2,
        lambda w: blocks.momentum([partial(bend, w[0])], gamma=0.9 - w[1] ** 2),
        lambda xp, w, state: plain_momentum(0.9 - w[1] ** 2, w[:1], state),
    ),
    Block(
        "grouped",
        [(C, C)] * 3,
        [(C,)] * 3,
        lambda w: blocks.grouped(partial(bend, own) for own in w),
        plain_grouped,
    ),
    Block(
        "leapfrog",
        [(C, C), (), (C,)],
        [(C,)] * 2,
        lambda w: blocks.leapfrog(
            partial(bend, w[0]), 0.3 + w[1], mass=1 + w[2], length=3
        ),
        plain_leapfrog,
    ),
]


def sandwich(w):
    """Every kind of rearrangement, around a coupling, and back to the same shape."""
    return [
        blocks.squeeze(1),
        blocks.split(),
        rc.Coupling(partial(bend, w[0]), update=1, reads=[0]),
        blocks.permute(ORDER, stream=0),
        blocks.join(),
        blocks.unsqueeze(1),
    ]


SANDWICH = Block("rearrangements", [(C, C)], (2, C), sandwich, None)


def flat(state):
    return np.concatenate([x.reshape(len(x), -1) for x in optree.tree_leaves(state)], 1)


def dense_log_det(fn, state):
    """Each example's log |det| of a NumPy function, by complex-step derivatives."""
    leaves, structure = optree.tree_flatten(state)
    rows = flat(state)
    edges = np.cumsum([x[0].size for x in leaves])[:-1]

    def column(direction):
        parts = np.split(rows + 1e-30j * direction, edges, axis=1)
        nudged = [part.reshape(x.shape) for part, x in zip(parts, leaves, strict=True)]
        return flat(fn(structure.unflatten(nudged))).imag * 1e30

    columns = [column(direction) for direction in np.eye(rows.shape[1])]
    return np.linalg.slogdet(np.stack(columns, axis=-1))[1]


def exact_gradients(loss, *args):
    """Of a NumPy function, by complex steps: good to rounding, and nothing to compile."""
    leaves, structure = optree.tree_flatten(args)

    def slope(i, index):
        nudged = [np.array(x, complex) for x in leaves]
        nudged[i][index] += 1e-30j
        return loss(*structure.unflatten(nudged)).imag * 1e30

    return structure.unflatten(
        np.reshape([slope(i, index) for index in np.ndindex(np.shape(x))], np.shape(x))
        for i, x in enumerate(leaves)
    )


def weighted(xp, log_det):
    return xp.sum(xp.sin(log_det + 1))


def assert_slope(gradients, loss, args):
    """Along a random direction. A central difference of step 1e-6 is good to 1e-8."""
    rng = np.random.default_rng(5)
    direction = optree.tree_map(lambda x: rng.normal(size=np.shape(x)), args)
    slope = sum(optree.tree_leaves(optree.tree_map(np.vdot, gradients, direction)))
    assert slope == pytest.approx(finite_difference(loss, args, direction), rel=1e-6)


def values(backend, fn, *args):
    """`fn(*args)` in NumPy. Eager JAX would compile each operation on its own."""
    if backend.name == "jax":
        import jax

        from tests.harness.on_jax import quick_compile

        fn = jax.jit(fn, compiler_options=quick_compile())
    return backend.numpy(fn(*args))
