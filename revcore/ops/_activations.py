"""Activations that keep their output, in their input's buffer, and nothing else large."""

import math
from numbers import Real
from typing import Any

from .._base.backend import describe, framework_of
from .._base.types import Array, Tree
from .._rule.rule import Rule
from ._pieces import overwrite, rules_of, total, wide_of, xp_of


def leaky_relu(x: Array, slope: float = 0.01) -> Array:
    """`where(x > 0, x, slope * x)`, written over `x`.

    Only the output is kept, which the next layer usually keeps anyway.

    Args:
        x: A floating array. On Torch it is overwritten, so it must not be a leaf.
        slope: Zero or more, so that the output's sign tells the input's.
    """
    rules_of(x, "leaky_relu")
    return _LEAKY_RELU(x, slope=_number("leaky_relu", "slope", slope, zero=True))


def batch_norm_leaky_relu(
    x: Array,
    weight: Array,
    bias: Array,
    *,
    slope: float = 0.01,
    eps: float = 1e-5,
    axis: int = 1,
    statistics: tuple[Array, Array] | None = None,
) -> tuple[Array, tuple[Array, Array]]:
    """Batch normalisation and then a leaky ReLU, written over `x`.

    Only the output is kept, and the backward inverts both layers to get the rest. That
    loses about `|bias / weight|` units in the last place. A weight of zero, or one that
    vanishes beside its bias, cannot be inverted: on the CPU an eager backward raises,
    and elsewhere that channel's gradients are NaN.

    Args:
        x: A floating array. On Torch it is overwritten, so it must not be a leaf.
        weight: The scale of each channel.
        bias: The shift of each channel.
        slope: Above zero. With 1 there is no activation.
        eps: Added to the variance.
        axis: The channel axis. Statistics are taken over all the others.
        statistics: A mean and a variance to use in place of the batch's.

    Returns:
        The output, and the mean and biased variance that were used. Those of a batch
        have at least 32 bits, and are differentiable: detach them for a running average.
    """
    op = "batch_norm_leaky_relu"
    xp = rules_of(x, op).backend.xp
    slope = _number(op, "slope", slope)
    eps = _number(op, "eps", eps, zero=True)
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"{op}: `axis` is {axis}, but `x` has {x.ndim} axes.")
    if statistics is None and math.prod(x.shape) <= x.shape[axis]:
        raise ValueError(
            f"{op}: `x` has shape {tuple(x.shape)}, but batch statistics need more than "
            "one value per channel. Pass a larger batch, or `statistics`."
        )
    shape = tuple([n if i == axis % x.ndim else 1 for i, n in enumerate(x.shape)])

    def spread(name: str, vector: Array) -> Array:
        if framework_of(vector) != framework_of(x) or vector.shape != (x.shape[axis],):
            raise ValueError(
                f"{op}: `{name}` is {describe(vector)}, but must be a {framework_of(x)} "
                f"array of shape ({x.shape[axis]},), as `x` has so many channels along "
                f"axis {axis}. For channels last, pass `axis=-1`."
            )
        return xp.reshape(xp.astype(vector, wide_of(x), copy=False), shape)

    weight = spread("weight", weight)
    bias = spread("bias", bias)
    if statistics is not None:
        given = spread("mean", statistics[0]), spread("variance", statistics[1])
        y, _ = _BATCH_NORM(x, weight, bias, given, slope=slope, eps=eps)
        return y, statistics
    y, (mean, variance) = _BATCH_NORM(x, weight, bias, None, slope=slope, eps=eps)
    return y, (xp.reshape(mean, (-1,)), xp.reshape(variance, (-1,)))


def _number(op: str, name: str, value: Any, *, zero: bool = False) -> float:
    number = float(value) if isinstance(value, (int, float, Real)) else math.nan
    if not (0 < number < math.inf or (zero and number == 0)):
        raise ValueError(
            f"{op}: `{name}` is {value!r}, but must be a finite Python number "
            f"{'of zero or more' if zero else 'above zero'}, or the backward could not "
            "work from the output alone."
        )
    return number


def _leak(x: Array, sign: Array, slope: float) -> Array:
    return xp_of(x).where(sign > 0, x, x * slope)


def _leaky_relu(x: Array, *, slope: float) -> tuple[Array, Tree]:
    y = overwrite(lambda x: _leak(x, x, slope), x)
    return y, (y, slope)


def _leaky_relu_backward(residuals: Tree, cotangent: Array, needs: Tree) -> Tree:
    y, slope = residuals
    return (overwrite(lambda g, y: _leak(g, y, slope), cotangent, y),)


def _batch_norm_leaky_relu(
    x: Array, weight: Array, bias: Array, given: Tree, *, slope: float, eps: float
) -> tuple[Tree, Tree]:
    shape = tuple(weight.shape)
    if given is None:
        count = math.prod(x.shape) // math.prod(shape)
        mean = total(lambda x: x, shape, x) / count
        variance = total(lambda x, mean: (x - mean) ** 2, shape, x, mean) / count
    else:
        count = None
        mean, variance = given

    def layers(x: Array, mean: Array, scale: Array, bias: Array) -> Array:
        z = (x - mean) * scale + bias
        return _leak(z, z, slope)

    y = overwrite(layers, x, mean, weight * (variance + eps) ** -0.5, bias)
    # Keeping only arguments and outputs makes the backward itself differentiable.
    residuals = y, weight, bias, variance, count, slope, eps
    return (y, None if count is None else (mean, variance)), residuals


def _batch_norm_backward(residuals: Tree, cotangent: Tree, needs: Tree) -> Tree:
    """With z the activation's input and h the normalised x, so z = weight * h + bias."""
    y, weight, bias, variance, count, slope, eps = residuals
    g, d_statistics = cotangent
    xp = xp_of(y)
    shape = tuple(weight.shape)
    deviation = xp.sqrt(variance + eps)
    scale = weight / deviation

    def d_z(g: Array, y: Array) -> Array:
        return _leak(xp.astype(g, bias.dtype, copy=False), y, slope)

    def direct(g: Array, y: Array, scale: Array) -> Array:
        return d_z(g, y) * scale

    def h(y: Array, reciprocal: Array, bias: Array) -> Array:
        z = _leak(xp.astype(y, bias.dtype, copy=False), y, 1 / slope)
        return (z - bias) * reciprocal

    if count is None and not any([needs[1], needs[2], *needs[3]]):  # A frozen layer.
        return overwrite(direct, g, y, scale), None, None, None
    inverse = (_reciprocal(weight, bias, y), bias)
    d_bias = total(d_z, shape, g, y)
    d_weight = total(lambda g, y, *a: d_z(g, y) * h(y, *a), shape, g, y, *inverse)
    d_mean, d_variance = -scale * d_bias, -scale * d_weight / (2 * deviation)
    if count is None:
        # The sums read the cotangent, so they must end before it is overwritten.
        scale = rules_of(y).after(scale, d_weight + d_bias)
        d_x = overwrite(direct, g, y, scale) if needs[0] else None
        return d_x, d_weight, d_bias, (d_mean, d_variance)

    def full(
        g: Array, y: Array, s: Array, shift: Array, tilt: Array, *a: Array
    ) -> Array:
        return direct(g, y, s) + shift + tilt * h(y, *a)

    shift = (d_mean + d_statistics[0]) / count
    tilt = (d_variance + d_statistics[1]) * 2 * deviation / count
    d_x = overwrite(full, g, y, scale, shift, tilt, *inverse) if needs[0] else None
    return d_x, d_weight, d_bias, None


def _reciprocal(weight: Array, bias: Array, y: Array) -> Array:
    """`1 / weight`, or NaN where `y` holds no trace of the input."""
    xp = xp_of(y)
    lost = xp.abs(weight) <= xp.abs(bias) * float(xp.finfo(y.dtype).eps)
    if rules_of(y).is_readable(lost) and xp.any(lost):
        channel = int(xp.nonzero(xp.reshape(lost, (-1,)))[0][0])
        raise ValueError(
            f"batch_norm_leaky_relu: the weight of channel {channel} is zero, or "
            "vanishes beside its bias, so the backward cannot recover the input. Keep "
            "it away from zero, for instance by passing `abs(weight) + 1e-3`."
        )
    return 1 / xp.where(lost, math.nan, weight)


_LEAKY_RELU = Rule(_leaky_relu, _leaky_relu_backward, overwrites=[0])
_BATCH_NORM = Rule(_batch_norm_leaky_relu, _batch_norm_backward, overwrites=[0])
