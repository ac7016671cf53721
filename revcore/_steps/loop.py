"""What `scan` and `while_loop` describe besides a `Repeat`. None of it is public."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, final

from .._base.callables import Transparent
from .._base.types import State, Tree


class Loop(NamedTuple):
    """How a program's `Repeat` goes through its passes.

    Attributes:
        reverse: Whether from the last slice to the first.
        unroll: How many passes a compiled loop makes in each round.
        stops: Whether it ends as soon as the state's last stream, a boolean, is false.
    """

    reverse: bool = False
    unroll: int | bool = 1
    stops: bool = False


@final
@dataclass(frozen=True)
class Transition(Transparent):
    """A `Bijection` whose inverse is also given the side output, a tuple of arrays."""

    forward: Callable[[State], tuple[State, Tree]]
    inverse: Callable[[State, Tree], State]
