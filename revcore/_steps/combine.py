"""How a branch's value enters a stream."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import final

from .._base.arguments import require_callable
from .._base.backend import namespace_of
from .._base.callables import Transparent, name_of
from .._base.pickles import stored_as
from .._base.types import Array, Tree


@stored_as("revcore._combine")
@final
@dataclass(frozen=True, repr=False)
class Combine(Transparent):
    """An invertible way to merge a branch's value into a stream.

    Write the functions against the array API, and they serve every backend. Only
    `add` is reversed exactly; any other is inverted in floating point.

    Args:
        forward: `(x, value) -> y`, where `y` is shaped like `x`.
        inverse: `(y, value) -> x`.
        log_det: `(x, value) -> log |dy/dx|`, elementwise or already summed. Its leading
            axes are the batch axes, and `run` sums any others.

    Examples:
        >>> average = Combine(lambda x, v: (x + v) / 2, lambda y, v: 2 * y - v)
        >>> average.inverse(average.forward(3.0, 5.0), 5.0)
        3.0
    """

    forward: Callable[[Array, Tree], Array]
    inverse: Callable[[Array, Tree], Array]
    log_det: Callable[[Array, Tree], Array] | None = None

    def __post_init__(self) -> None:
        require_callable("Combine", forward=self.forward, inverse=self.inverse)
        if self.log_det is not None:
            require_callable("Combine", log_det=self.log_det)

    def __repr__(self) -> str:
        if self in (add, affine):
            return "add" if self == add else "affine"
        return f"Combine({name_of(self.forward)}, {name_of(self.inverse)})"


@stored_as("revcore._combine")
def _no_change_of_volume(x: Array, value: Array) -> Array:
    return namespace_of(x).zeros_like(x)


@stored_as("revcore._combine")
def _scale_and_shift(x: Array, value: tuple[Array, Array]) -> Array:
    log_scale, shift = value
    return x * namespace_of(x).exp(log_scale) + shift


@stored_as("revcore._combine")
def _unshift_and_unscale(y: Array, value: tuple[Array, Array]) -> Array:
    log_scale, shift = value
    return (y - shift) / namespace_of(y).exp(log_scale)


@stored_as("revcore._combine")
def _log_scale(x: Array, value: tuple[Array, Array]) -> Array:
    return namespace_of(x).broadcast_to(value[0], x.shape)


add = Combine(operator.add, operator.sub, _no_change_of_volume)
"""`x + value`, where the value is shaped like the stream. Reversed exactly."""

affine = Combine(_scale_and_shift, _unshift_and_unscale, _log_scale)
"""`x * exp(log_scale) + shift`, where the value is `(log_scale, shift)`."""
