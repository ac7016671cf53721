"""What `scan` and `while_loop` describe besides a `Repeat`. None of it is public."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, final

from .._base.callables import Transparent
from .._base.types import Function, State, Tree


class Loop(NamedTuple):
    """How a program's `Repeat` goes through its passes.

    Attributes:
        reverse: Whether from the last slice to the first.
        unroll: How many passes a compiled loop makes in each round.
        stops: Whether it ends as soon as the state's last stream, a boolean, is false.
        is_passing: Whether its body is a `Passing`, of which no step is to be inverted.
        is_call: Whether `scan` or `while_loop` made it.
    """

    reverse: bool = False
    unroll: int | bool = 1
    stops: bool = False
    is_passing: bool = False
    is_call: bool = False


class Passing(Protocol):
    """The body of such a `Repeat`, for a backend that runs its passes one by one."""

    @property
    def name(self) -> str:
        """What the user would call it."""

    def passes(self, call: Function) -> Function:
        """A function from a slice and a state to the next state and the pass's outputs.

        Each is a flat sequence of arrays. The user's code runs as `call(fn, *args)`.
        """


@final
@dataclass(frozen=True)
class Transition(Transparent):
    """A `Bijection` whose inverse is also given the side output, a tuple of arrays."""

    forward: Callable[[State], tuple[State, Tree]]
    inverse: Callable[[State, Tree], State]
