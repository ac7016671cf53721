"""Where in the state a block acts, and the user's arrays as it finds them there."""

import operator
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from .._base.arguments import natural
from .._base.backend import backend_of, describe, framework_of, frameworks_in, load
from .._base.state import streams_of
from .._base.types import Array, Function, State


@final
@dataclass(frozen=True)
class Site:
    """A block's name, for its errors, and its `axis` and `stream` options."""

    block: str
    axis: int
    stream: int | None

    def __post_init__(self) -> None:
        if isinstance(self.axis, bool) or not hasattr(self.axis, "__index__"):
            raise TypeError(
                f"{self.block}: `axis` must be one integer, but got {self.axis!r}."
            )
        if self.stream is not None:
            natural(self.block, "stream", self.stream)

    def pick(self, state: State) -> Array:
        """The one stream that the block acts on."""
        count = len(state) if isinstance(state, tuple | list) else None
        if self.stream is None and framework_of(state):
            return state
        if self.stream is None:
            raise ValueError(
                f"{self.block} acts on one array, but the state is {describe(state)}. "
                "Choose a stream with `stream=`, or `join` them first."
            )
        if count is None or self.stream >= count:
            raise ValueError(
                f"{self.block}: `stream` is {self.stream}, but the state is "
                f"{describe(state)}. Pass an index into a tuple, or none for one array."
            )
        return state[self.stream]

    def replace(self, state: State, x: Array) -> State:
        """`state`, with `x` for the stream that `pick` gives."""
        if self.stream is None:
            return x
        new = (x if i == self.stream else old for i, old in enumerate(state))
        return getattr(state, "_make", type(state))(new)

    def map(self, fn: Function, state: State) -> State:
        """`fn` applied to the chosen stream, or to all if none is."""
        if self.stream is None:
            return streams_of(load(next(frameworks_in(state))), state).map(fn).tree()
        return self.replace(state, fn(self.pick(state)))

    def axis_in(self, x: Array) -> int:
        """The channel axis of `x`, counted from the front."""
        if not -x.ndim <= self.axis < x.ndim:
            raise ValueError(
                f"{self.block}: `axis` is {self.axis}, but the stream is {describe(x)}. "
                "Pass the index of its channel axis."
            )
        return operator.index(self.axis % x.ndim)

    def per_channel(self, name: str, value: Any, x: Array, rank: int = 1) -> Array:
        """A user's vector or square matrix over the channels of `x`."""
        array = operand(self.block, name, value, x)
        want = (x.shape[self.axis_in(x)],) * rank
        if tuple(array.shape) != want:
            raise ValueError(
                f"{self.block}: `{name}` has shape {tuple(array.shape)}, but axis "
                f"{self.axis} of a stream of shape {tuple(x.shape)} needs {want}. "
                "Resize it, or pass the channel axis as `axis=`."
            )
        return array


def operand(block: str, name: str, value: Any, x: Array) -> Array:
    """`value` as an array that can meet `x`. Floats from the host take its dtype."""
    found, xp = framework_of(value), namespace_of(x)
    if found == framework_of(x):
        return value
    if found is None and hasattr(value, "__jax_array__"):  # A Flax variable.
        return operand(block, name, value.__jax_array__(), x)
    if found is None and isinstance(value, _HOST):
        # Under `jit`, a list may hold tracers, which NumPy would refuse with a reason.
        host = np.array(value)
        if host.dtype.kind in "iuf":
            dtype = x.dtype if host.dtype.kind == "f" else None
            return xp.asarray(host, dtype=dtype, device=device_of(x))
    raise TypeError(
        f"{block}: `{name}` is {describe(value)}, but the state belongs to "
        f"{framework_of(x)}. Pass one of its arrays, or plain numbers."
    )


_HOST = (np.ndarray, np.generic, int, float, list, tuple, range)


def known(value: Any) -> Any:
    """What `value` holds, in Python's numbers; `None` if it is only being traced."""
    if framework_of(value):
        return backend_of(value).known(value)
    if hasattr(value, "__jax_array__"):
        return known(value.__jax_array__())
    return np.asarray(value).tolist()


def require_permutation(block: str, order: Any) -> None:
    """Refuse an `order` that would lose or repeat a channel."""
    if order is not None and (items := known(order)) is None:
        return
    if (
        order is None
        or not isinstance(items, list)
        or any(type(item) is not int for item in items)
        or sorted(items) != list(range(len(items)))
    ):
        raise ValueError(
            f"{block}: `order` must hold each integer from 0 to n - 1 once, but got "
            f"{order!r}."
        )


def namespace_of(x: Array) -> Any:
    return backend_of(x).xp


def device_of(x: Array) -> Any:
    return backend_of(x).device_of(x)


def detach(x: Array) -> Array:
    return backend_of(x).detach(x)
