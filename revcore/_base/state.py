"""The state: one stream, or a tuple of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .backend import describe, framework_of, load
from .types import State


class Spec(NamedTuple):
    """What a stream looks like, without its data."""

    shape: tuple[int, ...]
    dtype: Any


def streams(state: State) -> tuple[Any, ...]:
    """The streams of `state`, as a tuple even if there is one."""
    return state if type(state) is tuple else (state,)


def each(fn: Callable[..., Any], state: State, *others: State) -> State:
    """`fn` applied stream by stream, in the structure of `state`."""
    if type(state) is tuple:
        return tuple(fn(*group) for group in zip(state, *others, strict=True))
    return fn(state, *others)


def put(state: State, index: int, stream: Any) -> State:
    """`state` with one stream replaced."""
    return (*state[:index], stream, *state[index + 1 :])


def spec_of(state: State) -> State:
    """A `Spec` in the place of each stream."""
    return each(lambda stream: Spec(tuple(stream.shape), stream.dtype), state)


def as_state(candidate: object) -> State:
    """A list or a named tuple of streams as a plain tuple."""
    return tuple(candidate) if isinstance(candidate, tuple | list) else candidate


def checked(candidate: object, origin: str, framework: str | None = None) -> State:
    """`candidate` as a state, if it is made of floating arrays of one framework.

    Args:
        candidate: What the user passed, or a step returned.
        origin: Where it came from, as the subject of a sentence.
        framework: The framework that it must belong to, if that is settled.
    """
    state = as_state(candidate)
    if not streams(state):
        raise ValueError(f"{origin} is empty. A state needs at least one stream.")
    for index, stream in enumerate(streams(state)):
        found = framework_of(stream)
        framework = framework or found
        if found is None:
            advice = (
                "A state is a torch.Tensor, a jax.Array or a flat tuple of them. "
                "Convert it with `torch.as_tensor` or `jax.numpy.asarray`."
            )
        elif found != framework:
            advice = (
                f"The other arrays belong to {framework}, and one call cannot mix "
                "frameworks. Convert them all to one."
            )
        elif not load(found).xp.isdtype(stream.dtype, "real floating"):
            advice = (
                "Streams must be real floating point. Embed or cast it first, or hand "
                "it to the branches with `functools.partial`."
            )
        else:
            continue
        place = f"has, as stream {index}," if type(state) is tuple else "is"
        raise TypeError(f"{origin} {place} {describe(stream)}. {advice}")
    return state
