"""Blocks that act on the channels alike at every position."""

from functools import partial
from typing import Any

from .._base.backend import backend_of, describe, framework_of, widened
from .._base.types import Array, Function, State
from .._steps.combine import affine
from .._steps.steps import Bijection
from ._operands import Site, detach, device_of, known, namespace_of, require_permutation


def actnorm(
    log_scale: Array, shift: Array, *, axis: int = -1, stream: int | None = None
) -> Bijection:
    """`x * exp(log_scale) + shift`, with one scale and one shift for each channel.

    Args:
        log_scale: A vector over the channels. `actnorm_init` gives a start for both.
        shift: Another.
        axis: The channel axis.
        stream: The stream to act on, if the state is a tuple.

    Examples:
        >>> step = actnorm([0.0, -1.0], [0.5, 0.5], axis=1)
    """
    how = Site("actnorm", axis, stream), log_scale, shift
    return Bijection(
        partial(_actnorm, *how, affine.forward),
        partial(_actnorm, *how, affine.inverse),
        log_det=partial(_actnorm_log_det, *how[:2]),
    )


def actnorm_init(
    x: Array, *, axis: int = -1, epsilon: float = 1e-6
) -> tuple[Array, Array]:
    """The `(log_scale, shift)` that give each channel of `x` mean 0 and variance 1.

    Args:
        x: A batch, as it reaches the block. No gradient flows to it.
        axis: Its channel axis.
        epsilon: Added to each variance, for channels that are constant.
    """
    x = _detached("actnorm_init", "x", x)
    xp, channel = namespace_of(x), Site("actnorm_init", axis, None).axis_in(x)
    rows = xp.reshape(xp.moveaxis(widened(xp, x), channel, -1), (-1, x.shape[channel]))
    if rows.shape[0] < 2:
        raise ValueError(
            f"actnorm_init: `x` is {describe(x)}, which has too few values in each "
            "channel for a variance. Pass a whole batch."
        )
    log_scale = -0.5 * xp.log(xp.var(rows, axis=0) + epsilon)
    shift = -xp.mean(rows, axis=0) * xp.exp(log_scale)
    return xp.astype(log_scale, x.dtype), xp.astype(shift, x.dtype)


def lu_linear(
    factors: Array,
    order: Any = None,
    sign: Any = None,
    *,
    axis: int = -1,
    stream: int | None = None,
) -> Bijection:
    """An invertible matrix on the channels: a linear map, or a 1x1 convolution.

    The matrix is `W = (L @ U)[order]`, and each position's channels `v` become `W @ v`.
    It stays invertible whatever `factors` learns, and its log-determinant is a sum.
    Products are made in at least float32, even under autocast, or it would not invert.

    Args:
        factors: The square matrix to train. Below its diagonal lies `L`, whose own
            diagonal is 1; above it lies `U`; on it lie the logarithms of the magnitudes
            on the diagonal of `U`. All zeros give the identity.
        order: A fixed permutation of the rows. By default, none.
        sign: The fixed signs on the diagonal of `U`, each 1 or -1. By default, all 1.
        axis: The channel axis.
        stream: The stream to act on, if the state is a tuple.

    Examples:
        >>> swap = lu_linear([[0.0, 0.0], [0.0, 0.0]], order=[1, 0])
    """
    if order is not None:
        require_permutation("lu_linear", order)
    signs = None if sign is None else known(sign)
    if signs is not None and (
        not isinstance(signs, list) or any(s not in (1, -1) for s in signs)
    ):
        raise ValueError(
            f"lu_linear: `sign` must be a vector of 1 and -1, but got {sign!r}. "
            "Magnitudes go on the diagonal of `factors`, as logarithms."
        )
    site = Site("lu_linear", axis, stream)
    return Bijection(
        partial(_lu_linear, site, factors, order, sign, False),
        partial(_lu_linear, site, factors, order, sign, True),
        log_det=partial(_lu_log_det, site, factors),
    )


def lu_init(matrix: Array) -> tuple[Array, Array, Array]:
    """The `(factors, order, sign)` with which `lu_linear` applies `matrix`.

    Args:
        matrix: Square and invertible, such as a random rotation. No gradient flows to it.
    """
    matrix = _detached("lu_init", "matrix", matrix)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(
            f"lu_init: `matrix` must be square, but is {describe(matrix)}."
        )
    xp = namespace_of(matrix)
    rows, lower, upper = backend_of(matrix).lu(widened(xp, matrix))
    diagonal = xp.linalg.diagonal(upper)
    if 0 in (known(diagonal) or ()):
        raise ValueError(
            "lu_init: `matrix` is singular. Start from an invertible one, such as the Q "
            "of a random matrix's QR decomposition."
        )
    factors = xp.tril(lower, k=-1) + xp.triu(upper, k=1)
    factors += _identity(factors) * xp.log(xp.abs(diagonal))
    factors, sign = (xp.astype(x, matrix.dtype) for x in (factors, xp.sign(diagonal)))
    return factors, xp.argmax(rows, axis=1), sign


def _detached(block: str, name: str, x: Array) -> Array:
    if framework_of(x) is None:
        raise TypeError(
            f"{block}: `{name}` is {describe(x)}, but must be one torch.Tensor or "
            "jax.Array. Convert it with `torch.as_tensor` or `jax.numpy.asarray`."
        )
    return detach(x)


def _identity(like: Array) -> Array:
    xp = namespace_of(like)
    return xp.eye(like.shape[0], dtype=like.dtype, device=device_of(like))


def _along_channels(site: Site, x: Array, **vectors: Any) -> tuple[Array, ...]:
    shape = (x.shape[site.axis_in(x)],) + (1,) * (x.ndim - 1 - site.axis_in(x))
    return tuple(
        namespace_of(x).reshape(site.per_channel(name, vector, x), shape)
        for name, vector in vectors.items()
    )


def _actnorm(
    site: Site, log_scale: Array, shift: Array, combine: Function, state: State
) -> State:
    x = site.pick(state)
    value = _along_channels(site, x, log_scale=log_scale, shift=shift)
    return site.replace(state, combine(x, value))


def _actnorm_log_det(site: Site, log_scale: Array, state: State) -> Array:
    x = site.pick(state)
    (terms,) = _along_channels(site, x, log_scale=log_scale)
    xp = namespace_of(x)
    return xp.broadcast_to(widened(xp, terms), x.shape)


def _lu_linear(
    site: Site, factors: Array, order: Any, sign: Any, undo: bool, state: State
) -> State:
    x = site.pick(state)
    xp, backend, axis = namespace_of(x), backend_of(x), site.axis_in(x)
    factors = site.per_channel("factors", factors, x, rank=2)
    dtype = xp.result_type(x.dtype, factors.dtype)
    factors, x = (widened(xp, xp.astype(a, dtype, copy=False)) for a in (factors, x))
    diagonal = xp.exp(xp.linalg.diagonal(factors))
    if sign is not None:
        diagonal = diagonal * xp.astype(site.per_channel("sign", sign, x), x.dtype)
    identity = _identity(factors)
    lower = xp.tril(factors, k=-1) + identity
    upper = xp.triu(factors, k=1) + identity * diagonal
    if undo:
        matrix = backend.matmul(
            backend.invert_triangle(upper, upper=True),
            backend.invert_triangle(lower, upper=False),
        )
    else:
        matrix = backend.matmul(lower, upper)
    if order is not None:
        # Reordering a matrix's rows reorders its inverse's columns in the same way.
        matrix = xp.take(matrix, site.per_channel("order", order, x), axis=int(undo))
    y = xp.moveaxis(backend.matmul(xp.moveaxis(x, axis, -1), matrix.T), -1, axis)
    return site.replace(state, xp.astype(y, dtype, copy=False))


def _lu_log_det(site: Site, factors: Array, state: State) -> Array:
    x = site.pick(state)
    xp, positions = namespace_of(x), list(x.shape)
    positions[site.axis_in(x)] = 1
    factors = site.per_channel("factors", factors, x, rank=2)
    total = xp.sum(widened(xp, xp.linalg.diagonal(factors)))
    return xp.broadcast_to(total, tuple(positions))
