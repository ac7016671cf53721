"""Blocks made of couplings."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from functools import partial
from numbers import Real
from typing import Any

from .._base.arguments import natural, require_callable
from .._base.backend import describe, framework_of, wide
from .._base.callables import name_of
from .._base.types import Array, Function, Tree
from .._steps.combine import Combine, add, affine
from .._steps.steps import Coupling, Repeat, Step
from ._operands import device_of, namespace_of, operand


def affine_coupling(
    branch: Function,
    *,
    update: int,
    reads: Sequence[int] | None = None,
    bound: float = 2.0,
    has_aux: bool = False,
) -> Coupling:
    """An `affine` coupling whose scale can neither vanish nor explode.

    The stream becomes `x * exp(bound * tanh(log_scale / bound)) + shift`. Small log
    scales pass unchanged, so a branch that starts at zero starts as the identity. The
    other arguments are those of `Coupling`.

    Args:
        branch: Returns `(log_scale, shift)`.
        bound: The scale stays between `exp(-bound)` and `exp(bound)`.

    Examples:
        >>> step = affine_coupling(lambda x: (x, x), update=1, bound=1.0)
    """
    if not isinstance(bound, Real) or not 0 < float(bound) < math.inf:
        raise ValueError(
            f"affine_coupling: `bound` must be a positive number, but got {bound!r}. "
            "For no bound, use `Coupling(branch, affine, ...)`."
        )
    assert affine.log_det is not None
    parts = affine.forward, affine.inverse, affine.log_det
    combine = Combine(*(partial(_bounded, part, float(bound)) for part in parts))
    return Coupling(branch, combine, update=update, reads=reads, has_aux=has_aux)


def momentum(branches: Iterable[Function], *, gamma: Any = 0.9) -> list[Coupling]:
    """Momentum residual steps on the streams `(x, v)`, two for each branch `f`.

        v = gamma * v + (1 - gamma) * f(x)
        x = x + v

    Any residual branch becomes invertible in this way. Start `v` at zero. Each undoing
    divides by `gamma`, which magnifies rounding, so a deep stack needs a `gamma` near 1
    or `Reverse(every=k)`.

    Args:
        branches: Each maps `x` to an array of its shape.
        gamma: Between 0 and 1: a number, or an array that broadcasts to `v`.

    Examples:
        >>> [step.update for step in momentum([abs, abs])]
        [1, 0, 1, 0]
    """
    if isinstance(gamma, Real) and not 0 < float(gamma) < 1:
        raise ValueError(
            f"momentum: `gamma` must lie strictly between 0 and 1, but got {gamma!r}. "
            "At 0 the step has no inverse; use a `Layer` or `residual` for that."
        )
    blend = Combine(*(partial(f, gamma) for f in (_blend, _unblend, _blend_log_det)))
    move = Coupling(_velocity, update=0, reads=[1])
    return [
        step
        for f in _listed("momentum", branches)
        for step in (Coupling(f, blend, update=1, reads=[0]), move)
    ]


def grouped(branches: Iterable[Function], combine: Combine = add) -> list[Coupling]:
    """Couple n streams in a ring, one branch for each, as deep GNNs do.

        y[0] = x[0] + f[0](x[1] + ... + x[n - 1])
        y[i] = x[i] + f[i](y[i - 1])

    Each branch is 1/n as wide as the state. With `add`, the steps reverse exactly.

    Args:
        branches: At least two. Streams beyond their number are left alone.
        combine: How each value enters its stream.

    Examples:
        >>> [step.reads for step in grouped([abs, abs, abs])]
        [(1, 2), (0,), (1,)]
    """
    fs = _listed("grouped", branches)
    if len(fs) < 2:
        raise ValueError(
            f"grouped needs one branch for each of at least two streams, but got "
            f"{len(fs)}. To share one, repeat it: `grouped([f] * n)`."
        )
    require_callable("grouped", branch=fs[0])
    first = partial(_first_group, fs[0])
    return [
        Coupling(first, combine, update=0, reads=range(1, len(fs))),
        *(Coupling(fs[i], combine, update=i, reads=[i - 1]) for i in range(1, len(fs))),
    ]


def leapfrog(
    force: Function, dt: Any, *, mass: Any = 1.0, length: int = 1
) -> list[Step]:
    """Advance positions and momenta `(q, p)` by `length` time steps, reversibly.

        p += dt / 2 * force(q)
        q += dt * p / mass
        p += dt / 2 * force(q)

    The steps only add, so the backward retraces the trajectory bit for bit, even a
    chaotic one. Neighbouring half kicks are merged and the rest is a `Repeat`: `force`
    is evaluated `length + 1` times, and JAX traces it only three times.

    Args:
        force: Maps `q` to an array shaped like `p`.
        dt: The time step: a number or an array, which gets its gradient.
        mass: Likewise. It broadcasts to `p`.
        length: The number of time steps.

    Examples:
        >>> oscillator = leapfrog(lambda q: -q, 0.01, length=100_000)
    """
    require_callable("leapfrog", force=force)
    length = natural("leapfrog", "length", length)
    if isinstance(mass, Real) and not float(mass) > 0:
        raise ValueError(f"leapfrog: `mass` must be positive, but got {mass!r}.")
    half, whole = (
        Coupling(partial(_kick, force, dt, share), update=1, reads=[0])
        for share in (0.5, 1.0)
    )
    drift = Coupling(partial(_drift, dt, mass), update=0, reads=[1])
    if length < 2:
        return [half, drift, half] if length else []
    middle = Repeat(partial(_leapfrog, [drift, whole]), length=length - 1)
    return [half, middle, drift, half]


def _listed(block: str, branches: Iterable[Function]) -> list[Function]:
    if not isinstance(branches, Iterable):
        raise TypeError(
            f"`{block}` takes a list of branches, but got {name_of(branches)}. Write "
            f"`{block}([f, g])`."
        )
    return list(branches)


def _coefficient(block: str, name: str, value: Any, x: Array) -> Any:
    """A number as a float, which changes no dtype, and anything else as an array."""
    return float(value) if isinstance(value, Real) else operand(block, name, value, x)


def _bounded(combine: Function, bound: float, x: Array, value: Tree) -> Array:
    if not isinstance(value, tuple | list) or (
        list(map(framework_of, value)) != [framework_of(x)] * 2
    ):
        raise TypeError(
            f"affine_coupling: the branch returned {describe(value)}, but two "
            f"{framework_of(x)} arrays are needed. Return `(log_scale, shift)`."
        )
    xp = namespace_of(x)
    # Under autocast the value is narrower than the stream, and exp(-s) would then not
    # undo exp(s) to the stream's precision.
    log_scale = xp.astype(value[0], xp.result_type(x, value[0]), copy=False)
    return combine(x, (bound * xp.tanh(log_scale / bound), value[1]))


def _blend(gamma: Any, v: Array, value: Array) -> Array:
    if framework_of(value) != framework_of(v) or value.shape != v.shape:
        raise ValueError(
            f"momentum: a branch returned {describe(value)}, but the velocity is "
            f"{describe(v)}. Return one array of that shape."
        )
    gamma = _coefficient("momentum", "gamma", gamma, v)
    return gamma * v + (1 - gamma) * value


def _unblend(gamma: Any, v: Array, value: Array) -> Array:
    gamma = _coefficient("momentum", "gamma", gamma, v)
    return (v - (1 - gamma) * value) / gamma


def _blend_log_det(gamma: Any, v: Array, value: Array) -> Array:
    xp, gamma = namespace_of(v), _coefficient("momentum", "gamma", gamma, v)
    dtype = wide(xp, v.dtype)
    if isinstance(gamma, float):
        term = xp.full((), math.log(gamma), dtype=dtype, device=device_of(v))
    else:
        term = xp.log(xp.abs(xp.astype(gamma, dtype)))
    return xp.broadcast_to(term, v.shape)


def _velocity(v: Array) -> Array:
    return v


def _first_group(branch: Function, *others: Array) -> Tree:
    if len(shapes := {tuple(x.shape) for x in others}) > 1:
        raise ValueError(
            f"grouped: the first branch reads the sum of the other streams, but their "
            f"shapes are {sorted(shapes)}. Split the state into equal parts."
        )
    return branch(functools.reduce(operator.add, others))


def _kick(force: Function, dt: Any, share: float, q: Array) -> Array:
    value = force(q)
    if framework_of(value) != framework_of(q):
        raise TypeError(
            f"leapfrog: `force` returned {describe(value)}. Return one "
            f"{framework_of(q)} array, shaped like the momenta."
        )
    return share * _coefficient("leapfrog", "dt", dt, q) * value


def _drift(dt: Any, mass: Any, p: Array) -> Array:
    dt = _coefficient("leapfrog", "dt", dt, p)
    return dt / _coefficient("leapfrog", "mass", mass, p) * p


def _leapfrog(steps: list[Coupling], _: None) -> list[Coupling]:
    return steps
